package cuda

import "github.com/shunt/shunt/ops"

// normRoPEArgs is NormRope in kernels/norm_rope.cuh.
type normRoPEArgs struct {
	weight, bias, ropeTable uint64
	eps                     float32
}

// headLanes returns the lanes that take a head.
func headLanes(dim int) int { return min(ceilPow2(dim/8), 32) }

// headSteps returns the constants and the arguments of kernels/norm_rope.cuh.
func headSteps(op ops.NormRoPE) (constants, normRoPEArgs) {
	rotaryDim := 0
	if op.RoPE.Table.Present() {
		rotaryDim = op.RoPE.Table.Dim(1)
	}
	return constants{
		"kDim": op.HeadDim, "kLanes": headLanes(op.HeadDim), "kNorm": int(op.Norm), "kWeight": op.Weight.Present(), "kBias": op.Bias.Present(),
		"kRotaryDim": rotaryDim, "kTrailing": op.RoPE.Trailing, "kInterleaved": op.RoPE.Interleaved, "kInverse": op.RoPE.Inverse,
	}, normRoPEArgs{op.Weight.Addr, op.Bias.Addr, op.RoPE.Table.Addr, op.Eps}
}

func (p *planner) normRoPE(op ops.NormRoPE) {
	const threads = 256
	out, groupHeads, capacity := op.Cache, 0, 0
	if op.Out.Present() {
		out, groupHeads, capacity = op.Out, op.Heads/op.Out.Dim(0), op.Out.Dim(1)
	}
	shape, steps := headSteps(op)
	p.add(launch{
		kernel: newKernel("norm_rope", shape, p.cacheShape(op.Cache, op.Heads, op.Heads, 0), constants{
			"kInWidth": op.In.Dim(1), "kCached": op.Cache.Present(), "kGroupHeads": groupHeads, "kThreads": threads,
		}),
		blocks: ceilDiv(op.Batch.Tokens.Max*op.Heads*headLanes(op.HeadDim), threads), threads: threads,
		args: []any{newBatchArgs(op.Batch), steps, op.In.Addr + uint64(2*op.First), out, int32(capacity)},
	})
}
