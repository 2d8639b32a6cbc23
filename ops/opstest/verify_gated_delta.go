package opstest

import (
	"math"
	"slices"

	vector "gonum.org/v1/gonum/floats"

	"github.com/shunt/shunt/ops"
)

func (r *rig) verifyGatedDelta(op ops.GatedDeltaRule) {
	b, tokens, channels := op.Batch, live(op.Batch.Tokens), op.Conv.Dim(1)
	heads, keyDim, valueDim := op.State.Dim(1), op.State.Dim(2), op.State.Dim(3)
	exact := op
	exact.History, exact.State = clone(op.History), clone(op.State)
	exact.Scratch, exact.Out = temporary(ops.F32, tokens, channels), temporary(ops.F32, tokens, heads*valueDim)
	consult(exact)
	mixed, out, gains := estimateConvolution(op.Convolution()).rounded(), around(exact.Out), values(op.Norm)

	for s := range stateSequences(b) {
		state := s.resume(op.State)
		for h := range heads {
			m, keyHead := memory{row(state, h, keyDim*valueDim), make([]float64, valueDim)}, h/(heads/op.KeyHeads)
			for t := s.lo; t < s.hi; t++ {
				x := mixed.row(t, channels)
				m.learn(op, t, h, x.row(op.KeyHeads+keyHead, keyDim), x.from(2*op.KeyHeads*keyDim).row(h, valueDim))
				for _, seqSlot := range s.slotsAfter(t) {
					r.expect(op.State.At(seqSlot).At(h), estimate{values(exact.State.At(seqSlot).At(h)), slices.Repeat(m.errors, keyDim)})
				}
				z := values(op.In.At(t).Slice(channels+h*valueDim, channels+(h+1)*valueDim))
				boundGatedNorm(out.row(t*heads+h, valueDim), m.answer(x.row(keyHead, keyDim)), gains, z, float64(op.Eps), op.SigmoidGate)
			}
		}
	}
	if op.StateOnly {
		r.adopt(op.Out.Slice(0, tokens))
	} else {
		r.expect(op.Out.Slice(0, tokens), out)
	}
	r.adopt(op.Scratch)
	for t := live(b.Decodes); t < tokens; t++ {
		r.adopt(op.In.At(t).Slice(0, channels))
	}
}

// memory is one head's state, [keyDim, valueDim], and for each of its columns a bound on the length of its error. Bounds on
// single elements would grow with every token; lengths do not, since no token's update stretches a column.
type memory struct{ state, errors []float64 }

// direction returns a query or a key scaled as in step 2, and a bound on the length of its error and of a product's with it.
func direction(x estimate) (unit []float64, slack float64) {
	n, inverse := len(x.want), 1/math.Sqrt(vector.Dot(x.want, x.want)+1e-6)
	return vector.ScaleTo(make([]float64, n), inverse, x.want), vector.Norm(x.slack, 2)*inverse + normError(n) + sumError(n)
}

// recall returns stateᵀ · key, and the length of each column.
func (m memory) recall(key []float64) (value, lengths []float64) {
	value, lengths = make([]float64, len(m.errors)), make([]float64, len(m.errors))
	for i, k := range key {
		for j, v := range row(m.state, i, len(value)) {
			value[j] += k * v
			lengths[j] += v * v
		}
	}
	for j, v := range lengths {
		lengths[j] = math.Sqrt(v)
	}
	return value, lengths
}

// learn does step 3.
func (m memory) learn(op ops.GatedDeltaRule, token, head int, k, value estimate) {
	rates, speed := op.Rates.At(token), math.Exp(element(op.DecayLog, head))
	b, a := element(rates, head), element(rates, op.State.Dim(1)+head)+element(op.DecayBias, head)
	length := softplus(a)
	decay := math.Exp(-speed * length)
	// A softplus may be the logarithm of 1 + exp(a), whose error does not shrink with it.
	decayError := expError(0) + speed*(4*ulp+length*(expError(element(op.DecayLog, head))+expError(min(a, 0))))

	vector.Scale(decay, m.state)
	vector.Scale(decay, m.errors)
	m.write(k, value, b, decayError)
}

// write moves what the state recalls for a key towards a value. It takes the relative error of the decay before it.
func (m memory) write(k, value estimate, b, decayError float64) {
	strength := sigmoid(b)
	key, keySlack := direction(k)
	change, lengths := m.recall(key)
	for j, v := range value.want {
		change[j] = strength * (v - change[j])
		m.errors[j] += strength*value.slack[j] +
			lengths[j]*(decayError+strength*keySlack) + math.Abs(change[j])*(keySlack+sigmoidError(b))
	}
	for i, k := range key {
		vector.AddScaled(row(m.state, i, len(change)), k, change)
	}
}

// answer returns what step 4 normalises.
func (m memory) answer(q estimate) estimate {
	query, querySlack := direction(q)
	value, slack := m.recall(query)
	vector.Scale(querySlack, slack)
	vector.Add(slack, m.errors)
	scale := 1 / math.Sqrt(float64(len(query)))
	return estimate{vector.ScaleTo(value, scale, value), vector.ScaleTo(slack, scale, slack)}
}

// boundGatedNorm sets the slack of step 4's result.
func boundGatedNorm(out, in estimate, gains, z []float64, eps float64, sigmoidGate bool) {
	n := float64(len(gains))
	root := math.Sqrt(vector.Dot(in.want, in.want)/n + eps)
	relative := math.Sqrt(vector.Dot(in.slack, in.slack)/n)/root + normError(len(gains))
	for j, v := range out.want {
		gate := sigmoid(z[j])
		if !sigmoidGate {
			gate *= math.Abs(z[j])
		}
		out.slack[j] = in.slack[j]/root*gains[j]*gate + math.Abs(v)*(relative+sigmoidError(z[j]))
	}
}
