package cpu

import (
	"fmt"
	"math"

	"github.com/shunt/shunt/cpu/internal/kernel"
	"github.com/shunt/shunt/ops"
)

// recurrence is the job that takes sequences through their states. Its units are a sequence and a head.
type recurrence struct {
	batch  ops.Batch
	states ops.Tensor // F32 [sequence slots, heads, keyDim, valueDim]
	step   func(w *worker, state []float32, token, head int)
}

// recur takes a step that updates one head's state by one token, and that does not use w.c.
func (b *Backend) recur(batch ops.Batch, states ops.Tensor, step func(w *worker, state []float32, token, head int)) (func(), error) {
	if (states.Dim(2)|states.Dim(3))%kernel.MaxLanes != 0 {
		return nil, fmt.Errorf("a head's state is %d by %d, and both must be multiples of 16", states.Dim(2), states.Dim(3))
	}
	r := &recurrence{batch, states, step}
	return func() { b.pool.deal(r, sequenceCount(&r.batch)*states.Dim(1)) }, nil
}

func (r *recurrence) run(w *worker, lo, hi int) {
	heads := r.states.Dim(1)
	for unit := lo; unit < hi; unit++ {
		// Chunks come last in the batch, and long work should start first.
		s, head := newStateSequence(&r.batch, sequenceCount(&r.batch)-1-unit/heads), unit%heads
		state := rowOf(f32s(r.states), s.slot*heads+head, r.states.Dim(2)*r.states.Dim(3))
		if s.fresh {
			clear(state)
		}
		for t := s.lo; t < s.hi; t++ {
			if t == s.kept {
				state = append(w.c.take(len(state))[:0], state...) // drafts work on a copy
			}
			r.step(w, state, t, head)
			if t+1 == s.snapshotEnd {
				copy(rowOf(f32s(r.states), s.snapshotSlot*heads+head, len(state)), state)
			}
		}
	}
}

func (b *Backend) stateSpaceScan(op ops.StateSpaceScan) (func(), error) {
	heads, keyDim, valueDim := op.State.Dim(1), op.State.Dim(2), op.State.Dim(3)
	return b.recur(op.Batch, op.State, func(w *worker, state []float32, t, head int) {
		in, group := rowOf(bf16s(op.In), t, op.In.Dim(1)), head/(heads/op.Groups)
		keys, x, y := w.a.take(2*keyDim), w.b.take(valueDim), rowOf(f32s(op.Out), t*heads+head, valueDim)
		query, key, delta := keys[:keyDim], keys[keyDim:], softplus(float64(f32s(op.Steps)[t*heads+head]))
		w.Widen(x, rowOf(in, head, valueDim))
		w.Widen(key, rowOf(in[heads*valueDim:], group, keyDim))
		w.Widen(query, rowOf(in[heads*valueDim:], op.Groups+group, keyDim))
		w.Scale(key, float32(delta))
		w.Learn(y, state, decay(f32s(op.DecayLog)[head], delta), key, x, query)
		w.AddScaled(y, x, f32s(op.Skip)[head])
	})
}

func (b *Backend) deltaScan(op ops.DeltaScan) (func(), error) {
	heads, keyDim, valueDim := op.State.Dim(1), op.State.Dim(2), op.State.Dim(3)
	return b.recur(op.Batch, op.State, func(w *worker, state []float32, t, head int) {
		speed := math.Exp(float64(f32s(op.DecayLog)[head]))
		for i, step := range rowOf(f32s(op.Steps), t*heads+head, keyDim) {
			var exponent float64
			if op.DecayFloor == 0 {
				exponent = -speed * softplus(float64(step))
			} else {
				exponent = float64(op.DecayFloor) / (1 + math.Exp(-speed*float64(step)))
			}
			w.Scale(rowOf(state, i, valueDim), float32(math.Exp(exponent)))
		}
		in := rowOf(bf16s(op.In), t, op.In.Dim(1))
		token := deltaToken{
			query: rowOf(in, head, keyDim), key: rowOf(in, heads+head, keyDim), value: rowOf(in[2*heads*keyDim:], head, valueDim),
			decay: 1, rate: f32s(op.Rates)[t*heads+head],
		}
		w.deltaRule(rowOf(f32s(op.Out), t*heads+head, valueDim), state, token)
	})
}

// deltaToken is what a token brings to one head of a delta rule.
type deltaToken struct {
	query, key, value []uint16
	decay             float32 // how much of the state it keeps
	rate              float32 // whose sigmoid is how strongly it writes
}

// deltaRule updates a state, and sets y to its answer to the query. It uses w.a.
func (w *worker) deltaRule(y, state []float32, t deltaToken) {
	keyDim := len(t.key)
	room := w.a.take(2*keyDim + len(y))
	query, key, change := room[:keyDim], room[keyDim:2*keyDim], room[2*keyDim:]
	w.direction(query, t.query, float64(keyDim))
	w.direction(key, t.key, 1)
	w.Widen(change, t.value)
	w.Recall(y, state, key)
	w.AddScaled(change, y, -t.decay)
	w.Scale(change, float32(1/(1+math.Exp(-float64(t.rate)))))
	w.Learn(y, state, t.decay, key, change, query)
}

// direction widens src, and scales it to the length 1/sqrt(n).
func (w *worker) direction(dst []float32, src []uint16, n float64) {
	w.Widen(dst, src)
	w.Scale(dst, float32(1/math.Sqrt((float64(w.SumSquares(dst))+1e-6)*n)))
}

func softplus(x float64) float64 { return max(x, 0) + math.Log1p(math.Exp(-math.Abs(x))) }

// decay returns how much of a state outlasts a step of some length.
func decay(logSpeed float32, length float64) float32 {
	return float32(math.Exp(-math.Exp(float64(logSpeed)) * length))
}

func (b *Backend) gatedNorm(op ops.GatedNorm) func() {
	width, weight := op.In.Dim(1), f32s(op.Weight)
	return b.eachRow(op.Rows, width, func(w *worker, t int) {
		x, gates := w.a.take(width), w.b.take(width)
		copy(x, rowOf(f32s(op.In), t, width))
		if op.Gates.Present() {
			w.Widen(gates, rowOf(bf16s(op.Gates), t, op.Gates.Dim(1))[op.Gates.Dim(1)-width:])
		}
		if op.GateFirst {
			w.SwiGLU(gates, x)
			x = gates
		}
		for first := 0; first < width; first += op.Run {
			w.normalize(x[first:][:op.Run], weight[first%len(weight):][:op.Run], op.Eps)
		}
		if op.Gates.Present() && !op.GateFirst {
			shares := w.c.take(width)
			w.sigmoid(shares, gates)
			w.Multiply(x, shares)
		}
		w.Narrow(rowOf(bf16s(op.Out), t, width), x)
	})
}
