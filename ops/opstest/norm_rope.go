package opstest

import (
	"slices"

	"github.com/shunt/shunt/ops"
)

func normRoPECases() (cases []testCase) {
	rotation := func(r *rig, dims int, trailing bool) ops.Rotation {
		return ops.Rotation{Table: r.ropeTable(dims), Trailing: trailing, Interleaved: trailing}
	}
	cache := func(r *rig, op *ops.NormRoPE, fp8 bool) ops.Tensor {
		return r.entries("Cache", fp8, op.Batch.Tokens.Max, 1, op.Heads*op.HeadDim).Tensor
	}
	for _, c := range []struct {
		name       string
		heads, dim int
		complete   func(*rig, *ops.NormRoPE)
	}{
		{"layer_norm_cached", 1, 128, func(r *rig, op *ops.NormRoPE) {
			op.Norm, op.Weight, op.Bias, op.RoPE = ops.LayerNorm, r.gains("Weight", 128), r.gains("Bias", 128), rotation(r, 64, false)
			op.Cache = cache(r, op, false)
		}},
		{"unweighted_in_place", 3, 512, func(r *rig, op *ops.NormRoPE) { op.Norm, op.RoPE = ops.RMSNorm, rotation(r, 64, true) }},
		{"inverse_in_groups", 6, 48, func(r *rig, op *ops.NormRoPE) {
			op.RoPE, op.Out = rotation(r, 16, true), r.alloc("Out", ops.BF16, 3, op.In.Dim(0), 2*48)
			op.RoPE.Inverse = true
		}},
		{"only_rotated_in_place", 5, 32, func(r *rig, op *ops.NormRoPE) { op.RoPE = rotation(r, 12, false) }},
		{"only_cached_fp8", 2, 32, func(r *rig, op *ops.NormRoPE) { op.Cache = cache(r, op, true) }},
	} {
		cases = append(cases, forMaxima("NormRoPE/"+c.name, []int{2, 16}, func(r *rig, most int) {
			op := ops.NormRoPE{
				Batch: r.pagedBatch(r.count(most), capacity(most), false), In: r.alloc("In", ops.BF16, capacity(most), 24+c.heads*c.dim),
				First: 8, Heads: c.heads, HeadDim: c.dim, Eps: 1e-3,
			}
			c.complete(r, &op)
			testNormRoPE(r, op)
		})...)
	}
	return cases
}

func testNormRoPE(r *rig, op ops.NormRoPE) {
	most, p := op.Batch.Tokens.Max, r.record(op)
	for i, run := range r.entrySteps(most, longestContext, false) {
		r.placePages(ops.Attention{Keys: temporary(ops.BF16, cachePages(most))}, run.sequences)
		describe(op.Batch, run, 0)
		r.activations(op.In, replay{run.tokens(), i == 0})
		r.check(run, p)
	}
}

// nearHead sets the slack of a normalised and rotated head, whose errors go by its largest channel.
func nearHead(e estimate, relative float64) estimate {
	slack := slices.Max(absolute(e.want)) * (relative + 2*normError(len(e.want)))
	for i := range e.slack {
		e.slack[i] = slack
	}
	return e
}

func (r *rig) verifyNormRoPE(op ops.NormRoPE) {
	tokens, dim := live(op.Batch.Tokens), op.HeadDim
	exact := op
	exact.Cache, exact.Out = ops.Tensor{}, temporary(ops.F32, op.Heads, tokens, dim)
	consult(exact)
	for t := range tokens {
		for h := range op.Heads {
			e := nearHead(around(exact.Out.At(h).At(t)), 0)
			switch {
			case op.Cache.Present():
				slot := int(ints(op.Batch.SlotMapping)[t])
				r.expectCached(op.Cache.At(slot/ops.PageSize).At(slot%ops.PageSize).Slice(h*dim, (h+1)*dim), e.rounded())
			case op.Out.Present():
				heads := op.Heads / op.Out.Dim(0)
				r.expect(op.Out.At(h/heads).At(t).Slice(h%heads*dim, (h%heads+1)*dim), e)
			default:
				r.expect(op.In.At(t).Slice(op.First+h*dim, op.First+(h+1)*dim), e)
			}
		}
	}
}
