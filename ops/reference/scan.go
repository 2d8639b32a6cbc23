package reference

import (
	"math"
	"slices"

	"gonum.org/v1/gonum/floats"

	"github.com/shunt/shunt/internal/host"
	"github.com/shunt/shunt/ops"
)

// scan returns the results of a step that updates one head's state by one token, for all tokens and heads.
func scan(b ops.Batch, states ops.Tensor, step func(token, head int, state matrix) []float64) matrix {
	heads, keyDim := states.Dim(1), states.Dim(2)
	out := matrix{cols: heads * states.Dim(3)}
	for _, s := range sequences(b, 0) {
		state, stores := s.resume(states), s.stores()
		for t := s.lo; t < s.hi; t++ {
			for h := range heads {
				out.data = append(out.data, step(t, h, state.slice(h*keyDim, (h+1)*keyDim))...)
			}
			for slot, end := range stores {
				if t+1 == end {
					store(states.At(slot), state.data)
				}
			}
		}
	}
	return out
}

func stateSpaceScan(op ops.StateSpaceScan) {
	heads, keyDim, valueDim := op.State.Dim(1), op.State.Dim(2), op.State.Dim(3)
	in, steps, decayLog, skip := load(op.In), load(op.Steps), load(op.DecayLog).data, load(op.Skip).data
	store(op.Out, scan(op.Batch, op.State, func(t, h int, state matrix) []float64 {
		x, bc, group := matrix{valueDim, in.row(t)}.row(h), matrix{keyDim, in.row(t)[heads*valueDim:]}, h/(heads/op.Groups)
		delta := softplus(steps.row(t)[h])
		floats.Scale(math.Exp(-math.Exp(decayLog[h])*delta), state.data)
		for i, b := range bc.row(group) {
			floats.AddScaled(state.row(i), b*delta, x)
		}
		y := recall(state, bc.row(op.Groups+group))
		return floats.AddScaledTo(y, y, skip[h], x)
	}).data)
}

func deltaScan(op ops.DeltaScan) {
	heads, keyDim, valueDim := op.State.Dim(1), op.State.Dim(2), op.State.Dim(3)
	in, steps, rates, decayLog := load(op.In), load(op.Steps), load(op.Rates), load(op.DecayLog).data
	store(op.Out, scan(op.Batch, op.State, func(t, h int, state matrix) []float64 {
		for i, step := range steps.row(t)[h*keyDim:][:keyDim] {
			exponent := -math.Exp(decayLog[h]) * softplus(step)
			if op.DecayFloor != 0 {
				exponent = float64(op.DecayFloor) * sigmoid(math.Exp(decayLog[h])*step)
			}
			floats.Scale(math.Exp(exponent), state.row(i))
		}
		qk, v := matrix{keyDim, in.row(t)}, matrix{valueDim, in.row(t)[2*heads*keyDim:]}
		return learn(state, qk.row(h), qk.row(heads+h), v.row(h), sigmoid(rates.row(t)[h]))
	}).data)
}

// learn is the delta rule: it moves what a state recalls for a key towards a value, and then answers a query. It scales both.
func learn(state matrix, query, key, value []float64, strength float64) []float64 {
	query, key = unit(query), unit(key)
	floats.Scale(1/math.Sqrt(float64(len(query))), query)
	surprise := recall(state, key)
	floats.SubTo(surprise, value, surprise)
	for i, k := range key {
		floats.AddScaled(state.row(i), k*strength, surprise)
	}
	return recall(state, query)
}

// recall returns stateᵀ · key.
func recall(state matrix, key []float64) []float64 {
	value := make([]float64, state.cols)
	for i, k := range key {
		floats.AddScaled(value, k, state.row(i))
	}
	return value
}

func unit(x []float64) []float64 {
	return floats.ScaleTo(make([]float64, len(x)), 1/math.Sqrt(floats.Dot(x, x)+1e-6), x)
}

func softplus(x float64) float64 { return max(x, 0) + math.Log1p(math.Exp(-math.Abs(x))) }

func gatedNorm(op ops.GatedNorm) {
	rows := host.Live(op.Rows)
	if rows == 0 {
		return
	}
	x := load(op.In.Slice(0, rows))
	var gates []float64
	if op.Gates.Present() {
		gates = load(op.Gates.Slice(0, rows)).columns(op.Gates.Dim(1)-x.cols, op.Gates.Dim(1)).data
	}
	if op.GateFirst {
		for i, z := range gates {
			x.data[i] *= z * sigmoid(z)
		}
	}
	x = normalizeRuns(x, op.Run, op.Eps)
	floats.Mul(x.data, slices.Repeat(load(op.Weight).data, len(x.data)/op.Weight.Len()))
	if !op.GateFirst {
		for i, z := range gates {
			x.data[i] *= sigmoid(z)
		}
	}
	store(op.Out, x.data)
}
