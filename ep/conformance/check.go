package conformance

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/ops"
)

// Barrier returns when every rank has called it. A check calls it once, between recording and running.
type Barrier func() error

// Check runs one rank's part of a case, on a link made for its Config. Rows must arrive bit for bit, and sums lie within
// their rounding of float64's.
func (c Case) Check(b ops.Backend, link ep.Link, ready Barrier) error {
	k := newChecker(c, b, link)
	if err := cmp.Or(k.record(), ready()); err != nil {
		return err
	}
	for k.run = range 4 {
		if k.exchange(); k.err != nil {
			return fmt.Errorf("rank %d, run %d: %w", k.rank, k.run, k.err)
		}
	}
	return nil
}

// checker keeps its first error, after which its methods do nothing of use.
type checker struct {
	Case
	rank    int
	backend ops.Backend
	arena   *ops.Arena
	x       *ep.Exchange
	err     error

	tokens ep.Tokens
	counts ep.Counts
	// Even runs write outputs in place and add to a residual stream. Odd ones replay their routing with other rows, return
	// grouped outputs, and store BF16.
	sums           [2]ep.Sum
	replayed, outs ops.Tensor
	groups         ep.Groups
	layout         ops.Program
	rounds         []round
	pipelines      [2]ops.Program // only where Pipeline makes rounds of its own. Their experts return what they are given

	run      int
	batches  []batch // by rank
	copies   [][]int // the ranks of each expert
	domainOf []int   // by rank
	load     []uint64
}

type round struct {
	first             int
	received          ep.Received
	dispatch, combine [2]ops.Program
}

const (
	alignment = 4
	scale     = 0.75
)

func newChecker(c Case, b ops.Backend, link ep.Link) *checker {
	a, hidden, p := &ops.Arena{Backend: b}, c.Config.Hidden, c.Config.Placement
	k := &checker{
		Case: c, rank: link.Rank, backend: b, arena: a, x: ep.NewExchange(a, link),
		tokens: ep.Tokens{
			Rows: ops.Count{Live: a.New(ops.I32, 1), Max: c.Rows}, Hidden: a.New(ops.BF16, c.Rows, hidden),
			IDs: a.New(ops.I32, c.Rows, c.Config.TopK), Weights: a.New(ops.F32, c.Rows, c.Config.TopK),
		},
		sums: [2]ep.Sum{
			{Scale: scale, Out: a.New(ops.F32, c.Rows, hidden)},
			{Scale: scale, Out: a.New(ops.BF16, c.Rows, hidden), Addend: a.New(ops.BF16, c.Rows, hidden)},
		},
		replayed: a.New(ops.BF16, c.Rows, hidden), copies: make([][]int, p.Experts()), load: make([]uint64, p.Experts()),
	}
	k.counts = k.x.NewCounts(a)
	for rank := range p.Ranks() {
		k.domainOf = append(k.domainOf, c.Config.DomainOf(rank).Index)
		for _, expert := range p.Held(rank) {
			k.copies[expert] = append(k.copies[expert], rank)
		}
	}
	return k
}

func (k *checker) compact() bool {
	return k.Config.Compact && len(k.Config.Domains) > 1 && k.Rows > k.Config.LowLatencyRows
}

func (k *checker) record() error {
	handles, err := k.x.Begin(k.tokens)
	if err != nil {
		return err
	}
	k.groups = handles[0].NewGroups(k.arena, alignment)
	k.outs = k.arena.New(ops.BF16, k.groups.Rows.Shape...)
	k.err = k.arena.Err
	record := func(lists ...[]ops.Op) (p ops.Program) {
		if k.err == nil {
			p, k.err = k.backend.Record(slices.Concat(lists...)...)
		}
		return p
	}
	k.layout = record([]ops.Op{k.x.Layout(k.tokens, k.counts)})
	for i, h := range handles {
		again, err := h.Replay(k.replayed)
		if err != nil {
			return err
		}
		r := round{first: i * k.Config.RoundRows, received: h.Received()}
		for parity, h := range []*ep.Handle{h, again} {
			r.dispatch[parity] = record(h.SendDispatch(), h.ReceiveDispatch(), h.Sort(k.groups), h.Pack(k.groups))
		}
		r.combine[0] = record(h.SendCombine(), h.ReceiveCombine(k.sums[0]))
		r.combine[1] = record(again.SendGrouped(k.groups, k.outs), again.ReceiveCombine(k.sums[1]))
		k.rounds = append(k.rounds, r)
	}
	if k.compact() && k.Config.Precision == ep.BF16 {
		echo := func(h *ep.Handle) []ops.Op {
			return slices.Concat(h.Sort(k.groups), h.Pack(k.groups), h.SendGrouped(k.groups, k.groups.Rows))
		}
		for parity, sum := range k.sums {
			k.pipelines[parity] = record(ep.Pipeline(handles, echo, sum))
		}
	}
	return k.err
}

func (k *checker) exchange() {
	k.batches = nil
	for rank := range k.Config.Placement.Ranks() {
		k.batches = append(k.batches, k.batchOf(k.run, rank))
	}
	own, parity := k.batches[k.rank], k.run%2
	write(k, k.tokens.Rows.Live, []int32{int32(own.count)})
	write(k, [2]ops.Tensor{k.tokens.Hidden, k.replayed}[parity], own.rows)
	write(k, k.tokens.IDs, own.ids)
	write(k, k.tokens.Weights, own.weights)
	k.resetSums()

	for _, r := range k.rounds {
		k.start(r.dispatch[parity])
		choices := k.checkReceived(r)
		for i, c := range k.checkGroups(r, choices) {
			out := k.outs.At(i)
			if c == nil {
				continue
			} else if parity == 0 && c.lone && r.received.Lone != nil {
				out = r.received.Lone[c.origin].At(c.row).At(c.k)
			} else if parity == 0 {
				out = r.received.Out[c.origin].At(c.row).At(c.k)
			}
			write(k, out, k.output(k.run, c.origin, c.token, c.expert))
		}
		k.start(r.combine[parity])
	}
	k.checkSums(k.sums[parity].Out, func(token, expert int) []ops.BFloat16 { return k.output(k.run, k.rank, token, expert) })
	exchanges := 1
	if pipeline := k.pipelines[parity]; pipeline != nil {
		write(k, k.tokens.Hidden, own.rows)
		k.resetSums()
		k.start(pipeline)
		k.checkSums(k.sums[parity].Out, func(token, _ int) []ops.BFloat16 { return own.rows[token*k.Config.Hidden:][:k.Config.Hidden] })
		exchanges++
	}
	k.start(k.layout)
	k.checkCounts(exchanges)
}

func (k *checker) resetSums() {
	write(k, k.sums[0].Out, slices.Repeat([]float32{before}, k.sums[0].Out.Len()))
	write(k, k.sums[1].Out, slices.Repeat([]ops.BFloat16{ops.ToBF16(untouched)}, k.sums[1].Out.Len()))
	write(k, k.sums[1].Addend, slices.Repeat([]ops.BFloat16{ops.ToBF16(before)}, k.sums[1].Out.Len()))
}

func (k *checker) start(p ops.Program) {
	if k.Delay > 0 {
		time.Sleep(rand.N(k.Delay))
	}
	if k.err == nil {
		k.err = p.Run()
	}
}

func write[T any](k *checker, dst ops.Tensor, values []T) {
	if k.err == nil {
		k.err = k.backend.Write(dst, ops.Bytes(values))
	}
}

func read[T any](k *checker, src ops.Tensor) []T {
	values, err := ops.Download[T](k.backend, src)
	k.err = cmp.Or(k.err, err)
	return values
}

func expect[T comparable](k *checker, got, want []T, what string, args ...any) {
	for i := range want {
		if k.err == nil && got[i] != want[i] {
			k.err = fmt.Errorf("%s: entry %d is %v, and should be %v", fmt.Sprintf(what, args...), i, got[i], want[i])
		}
	}
}
