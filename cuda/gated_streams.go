package cuda

import "github.com/shunt/shunt/ops"

// logitsFollow reports whether a Linear does no more than project the rows that a blend reads, and leaves, to a few logits.
func logitsFollow(b ops.Blend, l ops.Linear) bool {
	plain := l.Mode == ops.Store && l.Activation == ops.SiLU && l.Cap == 0 && !l.Bias.Present() && !l.Gate.Present() && l.Out.DType == ops.F32
	return plain && l.Weight.Format == ops.Unquantized && l.Weight.Rows() <= ops.MaxStreams &&
		sameRows(b.Rows, l.Rows) && l.In.Addr == b.In.Addr && l.Weight.K() == b.In.Dim(1) && b.Out.Addr != b.In.Addr
}

// blend plans the next operation too, if it can, and returns how many it took.
func (p *planner) blend(op ops.Blend, next ops.Op) (taken int) {
	width := op.Out.Dim(1)
	threads := min(rowThreads(width), 512)
	shape := constants{"kParts": op.In.Dim(1) / width, "kWidth": width, "kGatesWidth": op.Gates.Dim(1), "kThreads": threads, "kLogits": 0}
	logits, ok := next.(ops.Linear)
	if taken = 1; ok && logitsFollow(op, logits) {
		taken, shape["kLogits"] = 2, logits.Weight.Rows()
	}
	p.add(launch{
		kernel: newKernel("gated_streams_blend", shape), blocks: op.Rows.Max, threads: threads,
		args: []any{op.Rows.Live, op.In, op.Gates, op.Out, logits.Weight.Tensor, logits.Scale, logits.Out},
	})
	return taken
}

// normsFollow reports whether a norm does no more than normalise each stream that an Inject has written, with weights of its own.
func normsFollow(i ops.Inject, n ops.GatedNorm) bool {
	streams, hidden := i.Streams.Dim(1), i.Streams.Dim(2)
	return sameRows(i.Rows, n.Rows) && n.In.Addr == i.Streams.Addr && n.In.Dim(1) == streams*hidden &&
		n.Run == hidden && n.Weight.Len() == streams*hidden && !n.Gates.Present()
}

// inject is as blend.
func (p *planner) inject(op ops.Inject, next ops.Op) (taken int) {
	hidden := op.Streams.Dim(2)
	threads := min(rowThreads(2*hidden), 512)
	shape := constants{"kStreams": op.Streams.Dim(1), "kHidden": hidden, "kThreads": threads, "kReplace": op.Replace, "kLogitsWidth": 0, "kNorm": false}
	if op.Logits.Present() {
		shape["kLogitsWidth"] = op.Logits.Dim(1)
	}
	norm, ok := next.(ops.GatedNorm)
	if taken = 1; ok && normsFollow(op, norm) {
		taken, shape["kNorm"] = 2, true
	}
	p.add(launch{
		kernel: newKernel("gated_streams_inject", shape), blocks: op.Rows.Max, threads: threads,
		args: []any{op.Rows.Live, op.In, op.Logits, op.Streams, norm.Weight, norm.Eps, norm.Out},
	})
	return taken
}
