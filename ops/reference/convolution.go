package reference

import (
	"slices"

	"github.com/shunt/shunt/ops"
)

// convolution returns its results too, for all tokens and before they are rounded.
func convolution(op ops.Convolution) matrix {
	taps := load(op.Weight)
	out := matrix{cols: taps.cols}
	for _, s := range sequences(op.Batch, 0) {
		inputs := s.resume(op.History)
		inputs.data = append(inputs.data, load(op.In.Slice(s.lo, s.hi)).columns(0, taps.cols).data...)
		for slot, end := range s.stores() {
			store(op.History.At(slot), inputs.slice(end-s.lo, end-s.lo+op.History.Dim(1)).data)
		}
		y := evaluate(func(g *graph) node {
			sum := g.filled(s.hi-s.lo, taps.cols, 0)
			for tap := range taps.rows() {
				first := tap * op.Dilation()
				sum = add(sum, mul(g.input(inputs.slice(first, first+s.hi-s.lo).columns(0, taps.cols)), g.everyRow(sum, taps.slice(tap, tap+1))))
			}
			if op.Bias.Present() {
				sum = add(sum, g.everyRow(sum, load(op.Bias)))
			}
			return sum
		})
		for _, v := range y.data {
			out.data = append(out.data, v*sigmoid(v))
		}
	}
	store(op.Out, out.data)
	return out
}

func (s sequence) slot() int { return int(ints(s.batch.SequenceSlots)[s.index]) }

// stores returns the slots that get a state of the sequence, each with the end of the tokens that this state has.
func (s sequence) stores() map[int]int {
	b, ends := s.batch, map[int]int{s.slot(): s.hi}
	if b.Drafts.Present() {
		ends[s.slot()] -= int(ints(b.Drafts)[s.index])
	}
	if b.SnapshotPositions.Present() {
		if last := slices.Index(ints(b.Positions)[s.lo:s.hi], ints(b.SnapshotPositions)[s.index]-1); last >= 0 {
			ends[int(ints(b.SnapshotSlots)[s.index])] = s.lo + last + 1
		}
	}
	return ends
}

// resume returns the sequence's entry in a tensor that has one for each slot, or zeros if the sequence is new.
func (s sequence) resume(states ops.Tensor) matrix {
	state := load(states.At(s.slot()))
	if ints(s.batch.Positions)[s.lo] == 0 {
		clear(state.data)
	}
	return state
}
