package opstest

import (
	"iter"
	"math"
	"slices"

	vector "gonum.org/v1/gonum/floats"

	"github.com/shunt/shunt/ops"
)

// stateSequence is one sequence's part in a step. It brings tokens lo to hi-1, and those from kept on are drafts.
type stateSequence struct {
	lo, kept, hi, seqSlot int
	fresh                 bool

	snapshotEnd, snapshotSlot int
}

// slotsAfter returns those that get the state which follows a token.
func (s stateSequence) slotsAfter(token int) (seqSlots []int) {
	if token+1 == s.kept {
		seqSlots = append(seqSlots, s.seqSlot)
	}
	if token+1 == s.snapshotEnd {
		seqSlots = append(seqSlots, s.snapshotSlot)
	}
	return seqSlots
}

func stateSequences(b ops.Batch) iter.Seq[stateSequence] {
	return func(yield func(stateSequence) bool) {
		for i := range live(b.Decodes) + live(b.Chunks) {
			lo, hi := int(ints(b.Starts)[i]), int(ints(b.Starts)[i+1])
			s := stateSequence{lo: lo, kept: hi, hi: hi, seqSlot: int(ints(b.SequenceSlots)[i]), fresh: ints(b.Positions)[lo] == 0}
			if b.Drafts.Present() {
				s.kept -= int(ints(b.Drafts)[i])
			}
			if b.SnapshotPositions.Present() {
				s.snapshotEnd, s.snapshotSlot = lo+int(ints(b.SnapshotPositions)[i]-ints(b.Positions)[lo]), int(ints(b.SnapshotSlots)[i])
			}
			if !yield(s) {
				return
			}
		}
	}
}

// resume returns the state with which the sequence starts the step.
func (s stateSequence) resume(states ops.Tensor) []float64 {
	state := values(states.At(s.seqSlot))
	if s.fresh {
		clear(state)
	}
	return state
}

// estimateConvolution brings History, which is exact, up to date.
func estimateConvolution(op ops.Convolution) estimate {
	before, taps, channels := clone(op.History), floats(op.Weight), op.Weight.Dim(1)
	op.Out = temporary(ops.F32, live(op.Batch.Tokens), channels)
	consult(op)
	out := around(op.Out)
	for s := range stateSequences(op.Batch) {
		inputs := s.resume(before)
		for t := s.lo; t < s.hi; t++ {
			inputs = append(inputs, values(op.In.At(t).Slice(0, channels))...)
			e := out.row(t, channels)
			for c, v := range e.want {
				var sum float64
				if op.Bias.Present() {
					sum = element(op.Bias, c)
				}
				size := math.Abs(sum)
				for i := c; i < len(taps); i += channels {
					term := float64(taps[i]) * inputs[(t-s.lo+i/channels*op.Dilation())*channels+c]
					sum, size = sum+term, size+math.Abs(term)
				}
				e.slack[c] = steepest*size*float64(len(taps)/channels)*ulp + math.Abs(v)*sigmoidError(sum)
			}
		}
	}
	return out
}

// forgetting is how much of a state outlasts a step, exp(-exp(logSpeed) * length), where the length is a softplus.
type forgetting struct {
	length, decay           float64
	lengthError, decayError float64 // relative
}

func forget(logSpeed, step float64) forgetting {
	f := forgetting{length: softplus(step), lengthError: expError(min(step, 0))}
	exponent := math.Exp(logSpeed) * f.length
	f.decay, f.decayError = math.Exp(-exponent), expError(exponent)+exponent*(f.lengthError+expError(logSpeed))
	return f
}

// verifyStateSpaceScan follows, for each element of a state, the sum of its terms' magnitudes and a bound on its error.
func (r *rig) verifyStateSpaceScan(op ops.StateSpaceScan) {
	tokens, heads, keyDim, valueDim := live(op.Batch.Tokens), op.State.Dim(1), op.State.Dim(2), op.State.Dim(3)
	exact := op
	exact.State, exact.Out = clone(op.State), temporary(ops.F32, tokens, heads*valueDim)
	consult(exact)
	out, in := around(exact.Out), magnitudes(op.In)
	for s := range stateSequences(op.Batch) {
		state := absolute(s.resume(op.State))
		for h := range heads {
			sizes, errors, group := row(state, h, keyDim*valueDim), make([]float64, keyDim*valueDim), h/(heads/op.Groups)
			for t := s.lo; t < s.hi; t++ {
				x, bc := row(row(in, t, op.In.Dim(1)), h, valueDim), row(in, t, op.In.Dim(1))[heads*valueDim:]
				f, slack := forget(element(op.DecayLog, h), element(op.Steps, t*heads+h)), out.row(t*heads+h, valueDim).slack
				for i := range sizes {
					kept, written := f.decay*sizes[i], bc[group*keyDim+i/valueDim]*f.length*x[i%valueDim]
					sizes[i], errors[i] = kept+written, f.decay*errors[i]+kept*(f.decayError+2*ulp)+written*(f.lengthError+3*ulp)
					slack[i%valueDim] += bc[(op.Groups+group)*keyDim+i/valueDim] * (errors[i] + sizes[i]*sumError(keyDim))
				}
				vector.AddScaled(slack, math.Abs(element(op.Skip, h))*ulp, x)
				for _, seqSlot := range s.slotsAfter(t) {
					r.expect(op.State.At(seqSlot).At(h), estimate{values(exact.State.At(seqSlot).At(h)), errors})
				}
			}
		}
	}
	r.expect(op.Out.Slice(0, tokens), out)
}

func (r *rig) verifyDeltaScan(op ops.DeltaScan) {
	tokens, heads, keyDim, valueDim := live(op.Batch.Tokens), op.State.Dim(1), op.State.Dim(2), op.State.Dim(3)
	exact := op
	exact.State, exact.Out = clone(op.State), temporary(ops.F32, tokens, heads*valueDim)
	consult(exact)
	out, in := around(exact.Out), around(op.In)
	for s := range stateSequences(op.Batch) {
		state := s.resume(op.State)
		for h := range heads {
			m := memory{row(state, h, keyDim*valueDim), make([]float64, valueDim)}
			for t := s.lo; t < s.hi; t++ {
				x := in.row(t, op.In.Dim(1))
				m.forgetRows(element(op.DecayLog, h), float64(op.DecayFloor), row(floats(op.Steps), t*heads+h, keyDim))
				m.write(x.row(heads+h, keyDim), x.from(2*heads*keyDim).row(h, valueDim), element(op.Rates, t*heads+h), 0)
				for _, seqSlot := range s.slotsAfter(t) {
					r.expect(op.State.At(seqSlot).At(h), estimate{values(exact.State.At(seqSlot).At(h)), slices.Repeat(m.errors, keyDim)})
				}
				copy(out.row(t*heads+h, valueDim).slack, m.answer(x.row(h, keyDim)).slack)
			}
		}
	}
	r.expect(op.Out.Slice(0, tokens), out)
	r.adopt(op.Steps.Slice(0, tokens))
}

// forgetRows gives each row of the state a decay of its own.
func (m memory) forgetRows(logSpeed, floor float64, steps []float32) {
	_, lengths := m.recall(make([]float64, len(steps)))
	var slowest, worst float64
	for i, step := range steps {
		f := forget(logSpeed, float64(step))
		if x := math.Exp(logSpeed) * float64(step); floor != 0 {
			exponent := floor * sigmoid(x)
			f.decay, f.decayError = math.Exp(exponent), expError(exponent)-exponent*(sigmoidError(x)+sigmoid(-x)*math.Abs(x)*expError(logSpeed))
		}
		slowest, worst = max(slowest, f.decay), max(worst, f.decay*f.decayError)
		vector.Scale(f.decay, row(m.state, i, len(m.errors)))
	}
	vector.Scale(slowest, m.errors)
	vector.AddScaled(m.errors, worst, lengths)
}

func (r *rig) verifyGatedNorm(op ops.GatedNorm) {
	out, width := op.Out.Slice(0, live(op.Rows)), op.Out.Dim(1)
	op.Out = temporary(ops.F32, out.Shape...)
	consult(op)
	e := around(op.Out)
	gateError := func(i int) float64 {
		if !op.Gates.Present() {
			return 0
		}
		return sigmoidError(max(element(op.Gates, (i/width+1)*op.Gates.Dim(1)-width+i%width), -100))
	}
	for first := 0; first < len(e.want); first += op.Run {
		var worst float64 // a gate that comes first also moves the norm's factor
		for i := first; i < first+op.Run && op.GateFirst; i++ {
			worst = max(worst, gateError(i))
		}
		for i := first; i < first+op.Run; i++ {
			e.slack[i] = math.Abs(e.want[i]) * (normError(op.Run) + gateError(i) + worst)
		}
	}
	r.expect(out, e)
}
