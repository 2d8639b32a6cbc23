package conformance

import (
	"cmp"
	"fmt"
	"iter"
	"log/slog"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"time"

	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/ops"
)

// The stress test's shape. Its values are small integers, so that every sum is exact.
const (
	stressHidden, stressTopK, stressRows, stressExperts = 264, 4, 6, 24
	// A program is this many exchanges with nothing between them but stalls.
	programExchanges = 60
	// Progress is logged after every so many exchanges, which have 4,000 rounds.
	loggedExchanges = 25 * programExchanges
	stallRows       = 1024
	// Three exchanges stall before each of the 4 calls of two in low-latency mode, and twice in each round of the third.
	stressStalls = 2*4 + 2*stressRows
)

// Exchanges returns how long a stress test is to be: what $SHUNT_EXCHANGES says, or else its usual length. Three exchanges have
// eight rounds, so 37,500 have 100,000, or somewhat fewer if they are compact.
//
// It panics on a value that is no positive number: a short test must not pass for the long one that was asked for.
func Exchanges(usual int) int {
	asked := cmp.Or(os.Getenv("SHUNT_EXCHANGES"), strconv.Itoa(usual))
	n, err := strconv.Atoi(asked)
	if err != nil || n < 1 {
		panic(fmt.Sprintf("SHUNT_EXCHANGES is %q, and must be a positive number such as 37500", asked))
	}
	return n
}

// StressConfig returns the group that Stress needs, for NVLink domains of some sizes.
func StressConfig(domains ...int) ep.Config {
	c := shape{hidden: stressHidden, topK: stressTopK, experts: stressExperts, domains: domains}.inModes("", stressRows, 0)[0].Config
	c.RoundRows, c.RoundBuffers, c.Timeout = 1, 3, 20*time.Second
	return c
}

// StressConfigs returns StressConfig by the name "stress" and, for several domains, the same with compact rows.
func StressConfigs(domains ...int) iter.Seq2[string, ep.Config] {
	return func(yield func(string, ep.Config) bool) {
		if c := StressConfig(domains...); yield("stress", c) && len(domains) > 1 {
			c.Compact = true
			yield("compact stress", c)
		}
	}
}

// Stress runs one rank's part of at least the given exchanges, back to back, and checks every row. Both low-latency buffers
// are in flight at once, around a pipeline of throughput mode's rounds, and each rank stalls at random, so that the others get a whole
// call ahead. The experts return what they are given. In a long test, rank 0 logs its progress to slog's default.
func Stress(b ops.Backend, link ep.Link, ready Barrier, exchanges int) error {
	a := &ops.Arena{Backend: b}
	s := &stress{
		x: ep.NewExchange(a, link), random: rand.New(rand.NewPCG(uint64(link.Rank), 3)),
		counts: a.New(ops.I32, programExchanges, 1), stalls: a.New(ops.I32, stressStalls*programExchanges/3, 1),
		rows: a.New(ops.BF16, programExchanges, stressRows, stressHidden), out: a.New(ops.BF16, programExchanges, stressRows, stressHidden),
		ids: a.New(ops.I32, programExchanges, stressRows, stressTopK), weights: a.New(ops.F32, programExchanges, stressRows, stressTopK),
	}
	list, err := s.describe(a)
	var program ops.Program
	if err = cmp.Or(err, a.Err); err == nil {
		program, err = b.Record(list...)
	}
	if err = cmp.Or(err, ready()); err != nil {
		return err
	}
	for done := 0; done < exchanges; done += programExchanges {
		if err := s.run(a, program); err != nil {
			return fmt.Errorf("rank %d, after %d exchanges: %w", link.Rank, done, err)
		}
		if checked := done + programExchanges; link.Rank == 0 && checked%loggedExchanges == 0 {
			slog.Info("every row was right", "exchanges", checked, "compact", link.Config.Compact)
		}
	}
	return nil
}

type stress struct {
	x      *ep.Exchange
	random *rand.Rand
	// Each has a first axis for the exchanges of a program.
	counts, stalls, rows, ids, weights, out ops.Tensor
}

func (s *stress) describe(a *ops.Arena) (list []ops.Op, err error) {
	// Counting rows that nobody needs is a stall whose length lies in a tensor.
	idle, idleCounts, stalls := a.New(ops.I32, stallRows, stressTopK), s.x.NewCounts(a), 0
	stalled := func(lists ...[]ops.Op) []ops.Op {
		stall := s.x.Layout(ep.Tokens{Rows: ops.Count{Live: s.stalls.At(stalls), Max: stallRows}, IDs: idle}, idleCounts)
		stalls++
		return append([]ops.Op{stall}, slices.Concat(lists...)...)
	}
	groups := map[int]ep.Groups{} // by the rows of the mode
	serve := func(h *ep.Handle) []ops.Op {
		rows := h.Received().IDs.Dim(1)
		g, ok := groups[rows]
		if !ok {
			g = h.NewGroups(a, 1)
			groups[rows] = g
		}
		return stalled(h.Sort(g), h.Pack(g), h.SendGrouped(g, g.Rows))
	}
	tokens := func(i int) ep.Tokens {
		return ep.Tokens{Rows: ops.Count{Live: s.counts.At(i), Max: stressRows}, Hidden: s.rows.At(i), IDs: s.ids.At(i), Weights: s.weights.At(i)}
	}
	sum := func(i int) ep.Sum { return ep.Sum{Scale: 1, Out: s.out.At(i)} }
	for first := 0; first < programExchanges; first += 3 {
		var handles [2]*ep.Handle
		for i := range handles {
			if handles[i], err = s.x.LowLatency(i, tokens(first+i)); err != nil {
				return nil, err
			}
			list = append(list, stalled(handles[i].SendDispatch())...)
		}
		for _, h := range handles {
			list = slices.Concat(list, stalled(h.ReceiveDispatch()), serve(h))
		}
		rounds, err := s.x.Throughput(tokens(first + 2))
		if err != nil {
			return nil, err
		}
		list = append(list, ep.Pipeline(rounds, func(h *ep.Handle) []ops.Op { return append(serve(h), stalled()...) }, sum(first+2))...)
		for i, h := range handles {
			list = append(list, stalled(h.ReceiveCombine(sum(first+i)))...)
		}
	}
	return list, nil
}

func (s *stress) run(a *ops.Arena, program ops.Program) error {
	counts, stalls := make([]int32, programExchanges), make([]int32, s.stalls.Len())
	rows, ids, weights := make([]ops.BFloat16, s.rows.Len()), make([]int32, s.ids.Len()), make([]float32, s.weights.Len())
	for i := range counts {
		counts[i] = s.random.Int32N(stressRows + 1)
	}
	for i := range stalls {
		stalls[i] = s.random.Int32N(stallRows) * (s.random.Int32N(16) / 15)
	}
	for i := range rows {
		rows[i] = ops.ToBF16(float32(s.random.IntN(17) - 8))
	}
	factors := make([]float32, programExchanges*stressRows)
	for row := range factors {
		chosen := 1 + row/stressRows%stressTopK // so some exchanges have several tokens in a compact round
		for k, expert := range s.random.Perm(stressExperts)[:stressTopK] {
			ids[row*stressTopK+k], weights[row*stressTopK+k] = ops.NoExpert, float32(1+s.random.IntN(7))
			if k < chosen {
				ids[row*stressTopK+k] = int32(expert)
				factors[row] += weights[row*stressTopK+k]
			}
		}
	}
	a.Fill(s.counts, ops.Bytes(counts))
	a.Fill(s.stalls, ops.Bytes(stalls))
	a.Fill(s.rows, ops.Bytes(rows))
	a.Fill(s.ids, ops.Bytes(ids))
	a.Fill(s.weights, ops.Bytes(weights))
	if err := cmp.Or(a.Err, program.Run()); err != nil {
		return err
	}
	out, err := ops.Download[ops.BFloat16](a.Backend, s.out)
	if err != nil {
		return err
	}
	for i, got := range out {
		row := i / stressHidden
		if want := factors[row] * rows[i].Float32(); row%stressRows < int(counts[row/stressRows]) && got.Float32() != want {
			return fmt.Errorf("exchange %d, token %d, channel %d: got %g, want %g", row/stressRows, row%stressRows, i%stressHidden, got.Float32(), want)
		}
	}
	return nil
}
