package models

import (
	"cmp"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/ops"
)

// CanBorrow reports whether one back end can use a copy of another's experts. Packed ones are arranged for their own.
func (m *Model) CanBorrow() bool {
	return !slices.ContainsFunc(m.weights, func(w *weight) bool { return w.experts != nil && w.packing.Format != ops.Plain })
}

// loan is the spare slots into which a shard copies its host's experts.
type loan struct {
	slots  int
	spare  map[*weight]*staged
	lender *Shard
	pinned map[*weight]ops.Tensor
}

// ExpectLoans allocates the slots of ep.HostConfig.SpareSlots.
func (s *Shard) ExpectLoans(a *ops.Arena, slots int) {
	s.loan = loan{slots: slots, spare: s.model.spareLayer(a, slots)}
	if rows := s.exchanges[0].MostReceived() * min(s.model.TopK, slots); rows > s.expertScratch.Dim(0) {
		s.expertScratch = a.New(ops.BF16, rows, s.model.ExpertWidth)
	}
}

// BorrowFrom follows ExpectLoans, and comes before Forward. It pins the host's experts, which is quickest once they are loaded.
func (s *Shard) BorrowFrom(b ops.Backend, host *Shard) (err error) {
	s.loan.lender, s.loan.pinned = host, map[*weight]ops.Tensor{}
	for _, w := range host.model.weights {
		if s.loan.pinned[w], err = ops.Pin(b, host.tensor(w)); err != nil {
			return err
		}
	}
	return nil
}

// fetch returns the operations that copy some of the host's experts of a block, and where they put them.
func (l loan) fetch(b *sparseMLP, picks ops.Tensor) (list []ops.Op, copies map[*weight]ops.Matrix) {
	copies = map[*weight]ops.Matrix{}
	for _, w := range b.expertWeights {
		copies[w] = l.spare[w].Matrix
		list = append(list, ops.Transfer{Picks: picks, In: l.pinned[w], Out: copies[w].Tensor})
	}
	return list, copies
}

// MeasureLoans follows BorrowFrom. It times copies and the host's experts side by side, since they compete for its memory.
func (s *Shard) MeasureLoans(b, host ops.Backend) (ops.Costs, error) {
	const manyRows, beyondCaches = 128, 512 << 20
	m, lender := s.model, s.loan.lender
	held, rows := len(lender.exchanges[0].Held()), min(manyRows, lender.exchanges[0].MostReceived())
	chosen := min(m.TopK, held)
	blocks := m.sparse[:min(len(m.sparse), 1+int(beyondCaches/(m.Bytes().Expert*int64(chosen))))]

	near, far := &ops.Arena{Backend: b}, &ops.Arena{Backend: host}
	picks, live := near.New(ops.I32, s.loan.slots), far.New(ops.I32, 1)
	work := ep.Received{
		Counts: live, MaxRows: rows, Inbox: ops.Inbox{Rows: far.New(ops.BF16, 1, rows, m.Hidden), IDs: far.New(ops.I32, 1, rows, chosen)},
		Out: []ops.Tensor{far.New(ops.BF16, rows, chosen, m.Hidden)},
	}
	near.Fill(picks, ops.Bytes(slotsFrom(held-s.loan.slots, s.loan.slots)))
	far.Fill(work.IDs, ops.Bytes(slices.Repeat(slotsFrom(0, chosen), rows)))
	copies, products := &pass{}, &pass{Shard: lender, Step: Step{Touched: far.New(ops.I32, 1)}}
	if err := cmp.Or(near.Err, far.Err); err != nil {
		return ops.Costs{}, err
	}
	for _, block := range blocks {
		list, _ := s.loan.fetch(block, picks)
		copies.add(list...)
		products.add(products.experts(block)(work)...)
	}
	copier, copierErr := b.Record(copies.list...)
	multiplier, multiplierErr := host.Record(products.list...)
	if err := cmp.Or(copierErr, multiplierErr); err != nil {
		return ops.Costs{}, err
	}

	var copying, computing [2]time.Duration // of one expert, with one row and with many
	for i, n := range []int32{1, int32(rows)} {
		if err := host.Write(live, ops.Bytes([]int32{n})); err != nil {
			return ops.Costs{}, err
		}
		times, err := timeTogether(multiplier.Run, func() error { return cmp.Or(copier.Run(), b.Read(make([]byte, 4), picks)()) })
		if err != nil {
			return ops.Costs{}, err
		}
		computing[i], copying[i] = times[0]/time.Duration(len(blocks)*chosen), max(times[1]/time.Duration(len(blocks)*s.loan.slots), 1)
	}
	// Copies run faster beside many rows. Costs has one time for them, so the rows count for that much more.
	many := time.Duration(float64(computing[1]) * float64(copying[0]) / float64(copying[1]))
	return ops.Costs{Copy: copying[0], Read: computing[0], Row: max(many-computing[0], 0) / time.Duration(rows)}, nil
}

func slotsFrom(first, n int) (slots []int32) {
	for i := range n {
		slots = append(slots, int32(first+i))
	}
	return slots
}

// timeTogether repeats jobs side by side until each has run a few times, and returns their median times.
func timeTogether(jobs ...func() error) ([]time.Duration, error) {
	const enough = 3
	var group errgroup.Group
	var satisfied atomic.Int32
	medians := make([]time.Duration, len(jobs))
	for i, job := range jobs {
		group.Go(func() error {
			var times []time.Duration
			for len(times) == 0 || int(satisfied.Load()) < len(jobs) {
				began := time.Now()
				if err := job(); err != nil {
					satisfied.Add(int32(len(jobs)))
					return err
				} else if times = append(times, time.Since(began)); len(times) == enough {
					satisfied.Add(1)
				}
			}
			slices.Sort(times)
			medians[i] = times[len(times)/2]
			return nil
		})
	}
	return medians, group.Wait()
}
