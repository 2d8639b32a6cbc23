package cuda

import "github.com/shunt/shunt/ops"

// The launchers of kernels that take each row by itself.

// rowThreads returns the threads of a block that moves a row, eight channels to a thread.
func rowThreads(width int) int { return min(32*ceilDiv(width, 8*32), 512) }

func (p *planner) embed(op ops.Embed) {
	hidden := op.Table.Dim(1)
	p.add(launch{
		kernel: newKernel("embed", constants{"kHidden": hidden}), blocks: op.Rows.Max, threads: rowThreads(hidden),
		args: []any{op.Rows.Live, op.Tokens, op.Last, op.Table, op.Scale, op.Out},
	})
}

func (p *planner) random(op ops.Random) {
	const threads = 256
	p.add(launch{
		kernel: newKernel("random", constants{"kF32": op.Out.DType == ops.F32}),
		blocks: min(ceilDiv(op.Out.Len(), threads), 8*p.multiprocessors), threads: threads,
		args: []any{op.Seed, op.Mean, op.Deviation, op.Out, uint64(op.Out.Len())}, exclusive: true,
	})
}

type combineArgs struct {
	in, ids, weights uint64
	scale            float32
}

type normArgs struct {
	pick, weight, out uint64
	eps               float32
}

// normFollows reports whether a norm reads just the rows that a combine has written.
func normFollows(c ops.Combine, n ops.Norm) bool {
	return n.In.Addr == c.Out.Addr && !n.Pick.Present() && n.Rows.Live.Addr == c.Rows.Live.Addr && n.Rows.Max == c.Rows.Max
}

// residual plans a combine, a norm, or both.
func (p *planner) residual(c *ops.Combine, n *ops.Norm) {
	var rows ops.Count
	var stream ops.Tensor
	var combine combineArgs
	var norm normArgs
	shape := constants{"kTopK": 0, "kNorm": n != nil, "kPick": n != nil && n.Pick.Present()}
	if c != nil {
		rows, stream, shape["kTopK"] = c.Rows, c.Out, c.IDs.Dim(1)
		combine = combineArgs{c.In.Addr, c.IDs.Addr, c.Weights.Addr, c.Scale}
	}
	if n != nil {
		rows, stream = n.Rows, n.In
		norm = normArgs{n.Pick.Addr, n.Weight.Addr, n.Out.Addr, n.Eps}
	}
	threads := rowThreads(stream.Dim(1))
	p.add(launch{
		kernel: newKernel("residual", shape, constants{"kHidden": stream.Dim(1), "kThreads": threads}),
		blocks: rows.Max, threads: threads, args: []any{rows.Live, stream, combine, norm},
	})
}

func (p *planner) sample(op ops.Sample) {
	p.add(launch{
		kernel: newKernel("sample", constants{
			"kVocab": op.Logits.Dim(1), "kMaxTop": ops.MaxTopLogprobs, "kDrawSize": ops.DrawSize, "kDrawnSize": ops.DrawnSize,
		}),
		blocks: op.Rows.Max, threads: 1024,
		args: []any{op.Rows.Live, op.Logits, op.Draws, op.Bias, op.Seen, op.Masks, op.Last, op.Out},
	})
}
