package opstest

import (
	"math"

	"github.com/shunt/shunt/ops"
	"github.com/shunt/shunt/ops/reference"
)

// consult runs an operation on the reference.
func consult(op ops.Op) { must(ops.Run(reference.New(), op)) }

// verify checks an operation's outputs, given its inputs in the mirrors, and puts them in the mirrors.
func (r *rig) verify(op ops.Op) {
	switch op := op.(type) {
	case ops.Norm:
		r.verifyNorm(op)
	case ops.Linear:
		r.verifyLinear(op)
	case ops.Repack:
		r.verifyRepack(op)
	case ops.Random:
		r.verifyRandom(op)
	case ops.Attention:
		r.verifyAttention(op)
	case ops.NormRoPE:
		r.verifyNormRoPE(op)
	case ops.Indexer:
		r.verifyIndexer(op)
	case ops.SparseAttention:
		r.verifySparseAttention(op)
	case ops.Compress:
		r.verifyCompress(op)
	case ops.HyperConnection:
		r.verifyHyperConnection(op)
	case ops.MLA:
		r.verifyMLA(op)
	case ops.GatedDeltaRule:
		r.verifyGatedDelta(op)
	case ops.Convolution:
		r.expect(op.Out.Slice(0, live(op.Batch.Tokens)), estimateConvolution(op))
	case ops.StateSpaceScan:
		r.verifyStateSpaceScan(op)
	case ops.DeltaScan:
		r.verifyDeltaScan(op)
	case ops.GatedNorm:
		r.verifyGatedNorm(op)
	case ops.SoftplusGate:
		r.verifySoftplusGate(op)
	case ops.Blend:
		r.verifyBlend(op)
	case ops.Inject:
		r.verifyInject(op)
	case ops.NGramMatch:
		r.verifyNGramMatch(op)
	case ops.NGramAdd:
		r.verifyNGramAdd(op)
	case ops.AddNorm:
		r.verifyAddNorm(op)
	case ops.Route:
		r.verifyRoute(op)
	case ops.Experts:
		r.verifyExperts(op)
	case ops.Combine:
		r.verifyCombine(op)
	case ops.Sample:
		r.verifySample(op)
	case ops.Squares:
		r.verifySquares(op)
	case ops.Rescale:
		r.verifyRescale(op)
	default: // The embeddings, copies of rows, the exchange, borrowed experts, drafts and the collectives are exact.
		consult(op)
	}
}

func (r *rig) verifyNorm(op ops.Norm) {
	out := op.Out.Slice(0, live(op.Rows))
	op.Out = temporary(ops.F32, out.Shape...)
	consult(op)
	e := around(op.Out)
	for i, v := range e.want {
		e.slack[i] = math.Abs(v) * normError(out.Dim(1))
	}
	r.expect(out, e)
}

func (r *rig) verifyAddNorm(op ops.AddNorm) {
	out, gain := op.Out.Slice(0, live(op.Rows)), 1.0
	if op.Gain.Present() {
		gain = math.Abs(element(op.Gain, 0))
	}
	slack := normalized(op.In.Slice(0, live(op.Rows)), op.Weight, op.Eps).slack
	op.Out = clone(out)
	consult(op) // which leaves the zeros in In
	e := around(op.Out)
	for i, v := range e.want {
		e.slack[i] = gain*slack[i] + math.Abs(v)*ulp
	}
	r.expect(out, e)
}

func (r *rig) verifyRandom(op ops.Random) {
	out := op.Out
	if out.DType == ops.U8 {
		consult(op)
		return
	}
	op.Out = temporary(ops.F32, out.Shape...)
	consult(op)
	e := around(op.Out)
	for i, v := range e.want {
		e.slack[i] = math.Abs(v-float64(op.Mean)) * ulp
	}
	r.expect(out, e)
}

func (r *rig) verifyCombine(op ops.Combine) {
	rows, topK, hidden := live(op.Rows), op.IDs.Dim(1), op.Out.Dim(1)
	out := op.Out.Slice(0, rows)
	op.Out = clone(out)
	slack := magnitudes(out)
	consult(op)
	for i, id := range ints(op.IDs.Slice(0, rows)) {
		if id == ops.NoExpert {
			continue
		}
		weight, sizes := math.Abs(element(op.Weights, i)*float64(op.Scale)), row(slack, i/topK, hidden)
		for c, v := range magnitudes(op.In.At(i / topK).At(i % topK)) {
			sizes[c] += weight * v
		}
	}
	for i := range slack {
		slack[i] *= float64(topK+2) * ulp
	}
	r.expect(out, estimate{values(op.Out), slack})
}
