package models

import (
	"cmp"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/ops"
)

// BorrowedExperts lets a GPU compute some of a CPU rank's experts, by copying them into its spare slots during a step.
type BorrowedExperts struct {
	spare   spareSlots
	staying map[*weight]ops.Matrix
	owner   *Shard
	pinned  map[*weight]ops.Matrix // the owner's experts, as the GPU addresses them
}

var errNotBorrowed = errors.New("an exchange borrows experts, and the step has no BorrowedExperts")

// Borrow pins the experts of a CPU rank's shard, which is quickest once they are loaded, for a shard that has SpareSlots.
func (s *Shard) Borrow(b ops.Backend, owner *Shard) (*BorrowedExperts, error) {
	if s.spare.count == 0 {
		return nil, errors.New("the shard has no spare slots for borrowed experts")
	}
	e := &BorrowedExperts{s.spare, s.staying, owner, map[*weight]ops.Matrix{}}
	for _, w := range owner.weights {
		m := owner.matrices[w]
		for _, t := range m.Tensors() {
			var err error
			if *t, err = ops.Pin(b, *t); err != nil {
				return nil, err
			}
		}
		e.pinned[w] = m
	}
	return e, nil
}

// fetch returns the operations that copy some of the owner's experts of a block, and where they put them.
func (e *BorrowedExperts) fetch(b *moe, picks ops.Tensor, stay bool) (list []ops.Op, copies map[*weight]ops.Matrix) {
	copies = map[*weight]ops.Matrix{}
	for _, w := range b.expertWeights {
		copies[w] = *e.spare.matrices[w]
		if stay {
			copies[w] = e.staying[w]
		}
		if in := e.pinned[w]; in.Format == ops.Unquantized {
			list = append(list, ops.Transfer{Picks: picks, In: in.Tensor, Out: copies[w].Tensor})
		} else {
			list = append(list, ops.TransferPanels{Picks: picks, In: in, Out: copies[w]})
		}
	}
	return list, copies
}

// Measure times the GPU's copies and the CPU's experts side by side, since they compete for host memory.
func (e *BorrowedExperts) Measure(gpu, cpu ops.Backend) (ops.Costs, error) {
	const manyRows, beyondCaches = 128, 512 << 20
	m, owner := e.owner.model, e.owner
	held, rows := len(owner.exchanges[0].Held()), min(manyRows, owner.exchanges[0].MostReceived())
	chosen := min(m.TopK, held)
	blocks := m.moes[:min(len(m.moes), 1+int(beyondCaches/(m.Bytes().Expert*int64(chosen))))]

	onGPU, onCPU := &ops.Arena{Backend: gpu}, &ops.Arena{Backend: cpu}
	picks, live := onGPU.New(ops.I32, e.spare.count), onCPU.New(ops.I32, 1)
	work := ep.Received{
		Counts: live, MaxRows: rows, Tokens: rows, Inbox: ops.Inbox{Rows: onCPU.New(ops.BF16, 1, rows, m.ExpertHidden), IDs: onCPU.New(ops.I32, 1, rows, chosen)},
		Out: []ops.Tensor{onCPU.New(ops.BF16, rows, chosen, m.ExpertHidden)},
	}
	onGPU.Fill(picks, ops.Bytes(slotsFrom(held-e.spare.count, e.spare.count)))
	onCPU.Fill(work.IDs, ops.Bytes(slices.Repeat(slotsFrom(0, chosen), rows)))
	gemms := owner.newPass(Step{Touched: onCPU.New(ops.I32, 1)}, owner.batch)
	if err := cmp.Or(onGPU.Err, onCPU.Err); err != nil {
		return ops.Costs{}, err
	}
	var copies []ops.Op
	for _, block := range blocks {
		list, _ := e.fetch(block, picks, false)
		copies = append(copies, list...)
		gemms.add(block.experts(gemms)(work)...)
	}
	copier, copierErr := gpu.Record(copies...)
	multiplier, multiplierErr := cpu.Record(gemms.list...)
	if err := cmp.Or(copierErr, multiplierErr); err != nil {
		return ops.Costs{}, err
	}

	var copying, computing [2]time.Duration // of one expert, with one row and with many
	for i, n := range []int32{1, int32(rows)} {
		if err := cpu.Write(live, ops.Bytes([]int32{n})); err != nil {
			return ops.Costs{}, err
		}
		times, err := timeTogether(multiplier.Run, func() error { return cmp.Or(copier.Run(), gpu.Read(make([]byte, 4), picks)()) })
		if err != nil {
			return ops.Costs{}, err
		}
		computing[i], copying[i] = times[0]/time.Duration(len(blocks)*chosen), max(times[1]/time.Duration(len(blocks)*e.spare.count), 1)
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
				}
				times = append(times, time.Since(began))
				if len(times) == enough {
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
