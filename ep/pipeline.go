package ep

import (
	"slices"

	"github.com/shunt/shunt/ops"
)

// PipelinedRounds is the Config.RoundBuffers that a wire needs: one for a round on its way out, one for that with the experts, and one
// for a round on its way back.
const PipelinedRounds = 3

// Pipeline returns the operations of all the rounds that Begin or Throughput gave. serve returns a round's experts, and then its
// SendCombine or SendGrouped. Other work may be given to run while the first tokens travel.
//
// With three buffers, the wire carries the next round's tokens and the last round's outputs while the experts work:
//
//	rank   send 0 1 2 | experts 0 | experts 1 | sum 0, send 3 | experts 2 | sum 1, send 4 | experts 3 | ...
//	wire      tokens 0, 1, 2      | outputs 0 | outputs 1, tokens 3       | outputs 2, tokens 4       | ...
//
// With Config.Compact it makes fewer and longer rounds of the same tokens, and a handle that serve is given may stand for several.
func Pipeline(rounds []*Handle, serve func(*Handle) []ops.Op, s Sum, meanwhile ...ops.Op) []ops.Op {
	calls, buffers := describe(rounds, serve, s)
	return slices.Concat(stages(calls, buffers, min(buffers-1, 1), meanwhile)...)
}

// round is the calls of one round, in the parts between which those of others may lie.
type round struct{ send, serve, sum []ops.Op }

// describe returns the calls of an exchange's rounds, and the number of buffers that they take in turn.
func describe(handles []*Handle, serve func(*Handle) []ops.Op, s Sum) (rounds []round, buffers int) {
	calls := func(h *Handle) round {
		return round{h.SendDispatch(), append(h.ReceiveDispatch(), serve(h)...), h.ReceiveCombine(s)}
	}
	if handles[0].compact != nil {
		return filledRounds(handles, calls)
	}
	for _, h := range handles {
		rounds = append(rounds, calls(h))
	}
	return rounds, buffersOf(handles)
}

// buffersOf returns the number of buffers that some rounds take in turn.
func buffersOf(rounds []*Handle) int {
	if again := slices.IndexFunc(rounds[1:], func(h *Handle) bool { return h.channel == rounds[0].channel }); again >= 0 {
		return again + 1
	}
	return len(rounds)
}

// stages orders the calls of some rounds, in lists that each end with rows on their way: one for the first dispatches, one for
// each round's experts, and then one with the last sums. The experts serve lag more rounds, which must be fewer than the
// buffers, before a round's outputs are awaited.
func stages(rounds []round, buffers, lag int, meanwhile []ops.Op) [][]ops.Op {
	// finish adds up a round's outputs, which frees its buffer for a later round.
	finish := func(i int) []ops.Op {
		switch {
		case i < 0:
			return nil
		case i+buffers < len(rounds):
			return slices.Concat(rounds[i].sum, rounds[i+buffers].send)
		}
		return rounds[i].sum
	}
	var opening, closing []ops.Op
	for _, r := range rounds[:buffers] {
		opening = append(opening, r.send...)
	}
	all := [][]ops.Op{append(opening, meanwhile...)}
	for i, r := range rounds {
		all = append(all, slices.Concat(finish(i-lag-1), r.serve))
	}
	for i := len(rounds) - lag - 1; i < len(rounds); i++ {
		closing = append(closing, finish(i)...)
	}
	return append(all, closing)
}
