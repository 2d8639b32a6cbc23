package cuda

import "github.com/shunt/shunt/ops"

// streamsArgs is HyperConnection in kernels/streams.cuh.
type streamsArgs struct {
	rows, in, streams, gains, mixes uint64
	weight, scale, bias, norm       uint64
	sums, logits, out               uint64
	cast                            fp8Rows
	eps, normEps                    float32
}

// hyperConnection also casts its normalised rows, if one of the operations that follow needs that.
func (p *planner) hyperConnection(op ops.HyperConnection, rest []ops.Op) {
	const sliceWarps, tileTokens, residentBlocks = 8, 8, 2 // of streams_expand
	streams, hidden, logits := op.Streams.Dim(1), op.Streams.Dim(2), op.LogitCount()
	shape := constants{"kStreams": streams, "kHidden": hidden, "kLogits": logits, "kSliceWarps": sliceWarps}
	args := streamsArgs{
		op.Rows.Live.Addr, op.In.Addr, op.Streams.Addr, op.Gains.Addr, op.Mixes.Addr, op.Weight.Addr, op.Scale.Addr, op.Bias.Addr, op.Norm.Addr,
		op.Scratch.Addr, op.Logits.Addr, op.Out.Addr, fp8Rows{}, op.Eps, op.NormEps,
	}
	if op.Rows.Max == 0 {
		return
	}

	slices := ceilDiv(hidden, 32*sliceWarps)
	expand := newKernel("streams_expand", shape, constants{"kMixed": op.In.Present()})
	expand.shared = 2 * 8 * ceilDiv(logits, 8) * streams * 32 * sliceWarps
	p.add(launch{
		kernel: expand, blocks: slices, blockRows: min(ceilDiv(op.Rows.Max, tileTokens), max(residentBlocks*p.multiprocessors/slices, 1)),
		threads: 32 * sliceWarps, args: []any{args},
	})

	threads, mixingBlocks := rowThreads(hidden), 0
	own := constants{"kThreads": threads, "kIterations": op.Iterations, "kNorm": op.Norm.Present(), "kCast": false, "kPortable": false}
	if cast, wanted := p.castAfter(ops.Norm{Rows: op.Rows, Out: op.Out}, rest); wanted {
		args.cast, own["kCast"], own["kPortable"] = cast.fp8Rows, true, p.portable
		p.cast.castOf, p.cast.count = cast, op.Rows.Live.Addr
	}
	if logits > 0 {
		mixingBlocks = ceilDiv(op.Rows.Max, threads/32)
	}
	p.add(launch{kernel: newKernel("streams_collapse", shape, own), blocks: mixingBlocks + op.Rows.Max, threads: threads, args: []any{args, int32(mixingBlocks)}})
}
