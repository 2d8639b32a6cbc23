package cpu

import (
	"slices"

	"github.com/shunt/shunt/internal/host"
	"github.com/shunt/shunt/ops"
)

// stateSequence is one sequence's part in a step, for an operation that keeps a state for it.
type stateSequence struct {
	lo, kept, hi int // it brings tokens lo to hi-1, and those from kept on are drafts
	slot         int
	fresh        bool

	snapshotEnd, snapshotSlot int // unless the first is 0, that slot gets the state of the tokens before it
}

func sequenceCount(b *ops.Batch) int { return host.Live(b.Decodes) + host.Live(b.Chunks) }

func newStateSequence(b *ops.Batch, i int) stateSequence {
	lo, hi := int(i32s(b.Starts)[i]), int(i32s(b.Starts)[i+1])
	s := stateSequence{lo: lo, kept: hi, hi: hi, slot: int(i32s(b.SequenceSlots)[i]), fresh: i32s(b.Positions)[lo] == 0}
	if b.Drafts.Present() {
		s.kept -= int(i32s(b.Drafts)[i])
	}
	if b.SnapshotPositions.Present() {
		if end := lo + int(i32s(b.SnapshotPositions)[i]-i32s(b.Positions)[lo]); lo < end && end <= hi {
			s.snapshotEnd, s.snapshotSlot = end, int(i32s(b.SnapshotSlots)[i])
		}
	}
	return s
}

// convolution is an ops.Convolution with its sizes. As a job it replaces the histories, and its units are sequences.
type convolution struct {
	ops.Convolution
	taps, channels, past int       // past is the rows of a history
	ones                 []float32 // with which SwiGLU is SiLU
}

// convolutionPiece is the number of channels whose sums stay in the first-level cache.
const convolutionPiece = 1024

func (b *Backend) convolution(op ops.Convolution) func() {
	c := &convolution{op, op.Weight.Dim(0), op.Weight.Dim(1), op.History.Dim(1), slices.Repeat([]float32{1}, convolutionPiece)}
	convolve := b.eachRow(op.Batch.Tokens, c.channels, c.convolve)
	return func() {
		convolve()
		b.pool.rows(c, sequenceCount(&c.Batch), c.channels)
	}
}

// input returns the channels of a token, which may come before the sequence's first. It is nil for zeros.
func (c *convolution) input(s stateSequence, t int) []uint16 {
	switch {
	case t >= s.lo:
		return rowOf(bf16s(c.In), t, c.In.Dim(1))[:c.channels]
	case s.fresh:
		return nil
	}
	return rowOf(bf16s(c.History), (s.slot+1)*c.past+t-s.lo, c.channels)
}

func (c *convolution) convolve(w *worker, t int) {
	next, _ := slices.BinarySearch(i32s(c.Batch.Starts)[:sequenceCount(&c.Batch)], int32(t+1))
	s := newStateSequence(&c.Batch, next-1)
	for first := 0; first < c.channels; first += convolutionPiece {
		n := min(convolutionPiece, c.channels-first)
		sum, x := w.a.take(n), w.b.take(n)
		clear(sum)
		if c.Bias.Present() {
			copy(sum, f32s(c.Bias)[first:])
		}
		for tap := range c.taps {
			if in := c.input(s, t-c.past+tap*c.Dilation()); in != nil {
				w.Widen(x, in[first:][:n])
				w.Multiply(x, f32s(c.Weight)[tap*c.channels+first:][:n])
				w.AddScaled(sum, x, 1)
			}
		}
		w.SwiGLU(sum, c.ones)
		w.Narrow(bf16s(c.Out)[t*c.channels+first:], sum)
	}
}

func (c *convolution) run(_ *worker, lo, hi int) {
	for sequence := lo; sequence < hi; sequence++ {
		s := newStateSequence(&c.Batch, sequence)
		if s.snapshotEnd > 0 { // first, since it may read the sequence's own history
			c.storeHistory(s, s.snapshotSlot, s.snapshotEnd)
		}
		c.storeHistory(s, s.slot, s.kept)
	}
}

// storeHistory gives a slot the inputs that come just before one of a sequence's tokens.
func (c *convolution) storeHistory(s stateSequence, slot, end int) {
	for i := range c.past {
		row := rowOf(bf16s(c.History), slot*c.past+i, c.channels)
		clear(row[copy(row, c.input(s, end-c.past+i)):])
	}
}
