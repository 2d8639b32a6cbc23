package models

import (
	"bytes"
	"context"
	"fmt"
	"math"

	"github.com/shunt/shunt/ops"
	"github.com/shunt/shunt/weights"
)

// Random weights route evenly only if what is a token's own dominates the residual stream. So what tokens have in common,
// which is biases and the output of attention, is faint.
const (
	embeddingDeviation = 1
	defaultDeviation   = 0.02
	faintDeviation     = 0.002
)

// randomBytes gives, for each format, the bits to set and to draw so that values have a mean of zero and none is NaN;
// and the deviation of those values.
var randomBytes = map[ops.Format]struct {
	set, mask uint8
	deviation float32
}{
	ops.QuantFP8:   {0x40, 0x9f, 13.51}, // ±2 to ±30
	ops.QuantMXFP4: {0x00, 0xff, 2.926},
	ops.QuantNVFP4: {0x00, 0xff, 2.926},
	ops.QuantMXFP8: {0x50, 0x85, 10.70}, // ±8, 9, 12 and 13, which a power of two takes close to the usual deviation
	ops.QuantInt4:  {0x11, 0xee, 4.583}, // the odd numbers
	ops.QuantInt8:  {0x01, 0xfe, 73.9},
}

// randomFills returns the operations that fill a matrix or a vector. A quantised one then needs repacking.
func randomFills(m ops.Matrix, seed uint64, mean, deviation float32) []ops.Random {
	if m.Format == ops.Unquantized {
		return []ops.Random{{Seed: seed, Mean: mean, Deviation: deviation, Out: m.Tensor}}
	}
	if m.Format == ops.QuantBlocks { // any such bytes make small, finite scales
		return []ops.Random{{Seed: seed, Set: 0x04, Mask: 0x0b, Out: m.Tensor}}
	}
	values := randomBytes[m.Format]
	scales := ops.Random{Mean: deviation / values.deviation, Out: m.Scales}
	if m.Format == ops.QuantNVFP4 {
		const one = 0x38 // in e4m3
		scales.Out = m.RowScales
		return []ops.Random{{Seed: seed, Mask: values.mask, Out: m.Tensor}, {Set: one, Out: m.Scales}, scales}
	}
	if m.Scales.DType == ops.U8 {
		scales = ops.Random{Set: uint8(127 + math.Round(math.Log2(float64(scales.Mean)))), Out: m.Scales}
	}
	fills := []ops.Random{{Seed: seed, Set: values.set, Mask: values.mask, Out: m.Tensor}, scales}
	if m.Zeros.Present() {
		fills = append(fills, ops.Random{Set: 1 << (m.Format.Bits() - 1), Out: m.Zeros})
	}
	return fills
}

func (w *weight) randomFills(dst ops.Matrix, expert int) []ops.Random {
	place := w.parts[0].Skipped + w.firstColumn // tells the ranks' parts of a weight apart
	return randomFills(dst, ops.Hash(w.seed, uint64(place<<32+expert)), w.mean, w.deviation)
}

// Randomize fills the shard with random weights that route evenly. They are made where they will live, and
// are the same on every back end and for any placement, though not for attention groups of another size.
func (s *Shard) Randomize(ctx context.Context, b ops.Backend) error {
	for _, w := range s.weights {
		if table := w.standInTable(); table != nil {
			if err := b.Write(s.tensor(w), table); err != nil {
				return fmt.Errorf("making random weights: %w", err)
			}
			continue
		}
		var fills []ops.Op
		for dst, expert := range s.copies(w) {
			for _, fill := range w.randomFills(dst, expert) {
				fills = append(fills, fill)
			}
			if dst.Order.Present() {
				if err := b.Write(dst.Order, naturalOrder(w.columns)); err != nil {
					return fmt.Errorf("making random weights: %w", err)
				}
			}
		}
		if err := context.Cause(ctx); err != nil {
			return err
		}
		if err := ops.Run(b, append(fills, repacks(s.matrices[w])...)...); err != nil {
			return fmt.Errorf("making random weights: %w", err)
		}
	}
	return nil
}

// standInTable returns the integers of a weight that is a table, and otherwise nil.
func (w *weight) standInTable() []byte {
	switch {
	case w.experts > 0:
		return w.randomHashTable()
	case w.vocab > 0:
		firstTokens, _ := spreadColumns(make([]int64, w.rows()), w.vocab) // which are distinct, and in the vocabulary
		return firstTokens.Host
	}
	return nil
}

// fillRandomly gives one copy of a weight what Randomize would, and runs no program on the back end.
func (w *weight) fillRandomly(b ops.Backend, dst ops.Matrix, expert int) error {
	src := w.allocate(weights.Host)
	for _, fill := range w.randomFills(src, expert) {
		fillHost(fill)
	}
	if src.Order.Present() {
		copy(src.Order.Host, naturalOrder(w.columns))
	}
	return eachTensor(dst, src, func(dst, src ops.Tensor) error { return ops.Fill(b, dst, bytes.NewReader(src.Host)) })
}

// naturalOrder returns an ops.Matrix's Order that moves no channel.
func naturalOrder(columns int) []byte {
	order := make([]int32, columns)
	for i := range order {
		order[i] = int32(i)
	}
	return ops.Bytes(order)
}

// fillHost does what a back end would, for a tensor on Go's heap.
func fillHost(r ops.Random) {
	for i := range r.Out.Len() {
		x := r.Mean + float32(r.Deviation*ops.Noise(r.Seed, uint64(i))) // unfused, as on the CPU back end
		switch r.Out.DType {
		case ops.U8:
			r.Out.Host[i] = r.Set | r.Mask&uint8(ops.Hash(r.Seed, uint64(i)))
		case ops.BF16:
			ops.Elems[ops.BFloat16](r.Out.Host)[i] = ops.ToBF16(x)
		case ops.F16:
			ops.Elems[ops.Float16](r.Out.Host)[i] = ops.ToF16(x)
		default:
			ops.Elems[float32](r.Out.Host)[i] = x
		}
	}
}

// RandomExperts allocates all experts of one layer, quantised as the model's are, and returns the operations that fill them.
func (s Shape) RandomExperts(a *ops.Arena, seed uint64) (gateUp, down ops.Matrix, list []ops.Op) {
	random := func(p weights.Packing, rows, columns int) ops.Matrix {
		p.ActOrder = false // no operation could fill the order
		m := p.New(a.New, s.Experts, rows, columns)
		for _, fill := range randomFills(m, ops.Hash(seed, uint64(len(list))), 0, defaultDeviation) {
			list = append(list, fill)
		}
		list = append(list, repacks(m)...)
		return m
	}
	gateUp, down = random(s.gateUp, s.gateUpRows(), s.ExpertHidden), random(s.down, s.ExpertHidden, s.ExpertWidth)
	return gateUp, down, list
}
