package cuda

import (
	"cmp"
	"math"

	"github.com/shunt/shunt/ops"
)

// rowThreads returns the threads of a block that moves a row, eight channels to a thread.
func rowThreads(width int) int { return min(32*ceilDiv(width, 8*32), 1024) }

type combineArgs struct {
	in, ids, weights, addend, first uint64
	scale                           float32
}

type normArgs struct {
	pick, weight, out uint64
	cast              fp8Rows
	eps               float32
}

// normFollows reports whether a norm reads just the rows that a combine has written.
func normFollows(c ops.Combine, n ops.Norm) bool {
	return normReads(c, n) && n.Rows.Live.Addr == c.Rows.Live.Addr
}

// normReads is normFollows for rows whose counts may differ.
func normReads(c ops.Combine, n ops.Norm) bool {
	return n.In.Addr == c.Out.Addr && !n.Pick.Present() && n.Rows.Max == c.Rows.Max && c.Multiprocessors == 0 && !c.First.Present()
}

// residual plans a combine, a norm, or both. The norm also casts its rows, if one of the operations that follow needs that.
// If a barrier comes before the combine, one block does it all, or without a norm a few.
func (p *planner) residual(before barrier, c *ops.Combine, n *ops.Norm, rest []ops.Op) {
	var rows ops.Count
	var stream ops.Tensor
	var combine combineArgs
	var norm normArgs
	shape := constants{
		"kTopK": 0, "kStore": c != nil && c.Out.DType == ops.BF16, "kAddend": c != nil && c.Addend.Present(),
		"kEager": c != nil && c.Rows.Max <= 32, "kNorm": n != nil, "kPick": n != nil && n.Pick.Present(),
		"kFilled": c != nil && c.First.Present(), "kCast": false, "kPortable": false,
	}
	most := math.MaxInt // blocks
	if c != nil {
		rows, stream, shape["kTopK"], most = c.Rows, c.Out, c.IDs.Dim(1), cmp.Or(c.Multiprocessors, most)
		combine = combineArgs{c.In.Addr, c.IDs.Addr, c.Weights.Addr, c.Addend.Addr, c.First.Addr, c.Scale}
	}
	if n != nil {
		rows, stream = n.Rows, n.In
		norm = normArgs{n.Pick.Addr, n.Weight.Addr, n.Out.Addr, fp8Rows{}, n.Eps}
		if cast, wanted := p.castAfter(*n, rest); wanted {
			norm.cast, shape["kCast"], shape["kPortable"] = cast.fp8Rows, true, p.portable
			p.cast.castOf, p.cast.count = cast, rows.Live.Addr
		}
	}
	splits, threads := 1, rowThreads(stream.Dim(1))
	if before.await != nil {
		most = 1
	}
	// One multiprocessor takes a microsecond to load the outputs of a wide row.
	if part := rowThreads(ceilDiv(stream.Dim(1), waitingBlocks)); before.await != nil && n == nil && part >= before.threads() {
		splits, threads = min(ceilDiv(stream.Dim(1), 8*part), waitingBlocks), part
	}
	barrierShape, barrierArgs := p.barrierArgs(before)
	p.add(launch{
		kernel: newKernel("residual", shape, barrierShape, constants{"kHidden": stream.Dim(1), "kThreads": threads, "kSplits": splits}),
		blocks: min(rows.Max, most), blockRows: splits, threads: threads, args: []any{rows.Live, stream, combine, norm, barrierArgs},
	})
}

func (p *planner) addNorm(op ops.AddNorm) {
	hidden := op.In.Dim(1)
	p.add(launch{
		kernel: newKernel("residual_add_norm", constants{"kHidden": hidden, "kGain": op.Gain.Present()}),
		blocks: op.Rows.Max, threads: rowThreads(hidden), args: []any{op.Rows.Live, op.In, op.Weight, op.Gain, op.Eps, op.Out},
	})
}
