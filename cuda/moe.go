package cuda

import (
	"slices"

	"github.com/shunt/shunt/ops"
)

type routeArgs struct {
	logits, bias, gains, ids, weights, load uint64
	table, tokens, last                     uint64
	tokenStride                             int32
}

// routing returns the constants and the arguments of kernels/moe_route.cuh.
func routing(op ops.Route) (constants, routeArgs) {
	return constants{
			"kExperts": op.Logits.Dim(1), "kTopK": op.IDs.Dim(1), "kSigmoid": op.Sigmoid, "kNormalize": op.Normalize,
			"kGroups": max(op.Groups, 1), "kTopGroups": op.TopGroups, "kScoreBias": op.Bias.Present(), "kLoad": op.Load.Present(),
			"kGains": op.Gains.Present(), "kSoftplus": op.Softplus, "kHash": op.Hash.Table.Present(),
		}, routeArgs{
			op.Logits.Addr, op.Bias.Addr, op.Gains.Addr, op.IDs.Addr, op.Weights.Addr, op.Load.Addr,
			op.Hash.Table.Addr, op.Hash.Tokens.Addr + uint64(4*op.Hash.First), op.Hash.Last.Addr, int32(op.Hash.Stride),
		}
}

func (p *planner) route(op ops.Route) {
	const warps = 4
	shape, args := routing(op)
	p.add(launch{kernel: newKernel("moe_route", shape), blocks: ceilDiv(op.Rows.Max, warps), threads: 32 * warps, args: []any{op.Rows.Live, args}})
}

// expertsFollow reports whether a route feeds experts directly, with few enough rows for one block to do both.
func expertsFollow(r ops.Route, e ops.Experts) bool {
	return len(e.Out) == 1 && e.Slots.Addr == r.IDs.Addr && e.Counts.Addr == r.Rows.Live.Addr &&
		e.GateUp.Dim(0) == r.Logits.Dim(1) && e.MaxRows == r.Rows.Max && e.MaxRows <= 32
}

type groupArgs struct{ tileCount, tiles, gather, scatter, touched uint64 }

type castArgs struct{ in, out, scales uint64 }

// expertGEMMs returns the two GEMMs of some experts, given what they have in common.
func expertGEMMs(op ops.Experts, both gemm) (up, down gemm) {
	both.args.scale = 1
	up, down = both, both
	up.weight, up.bias, up.activation, up.clampOnly = op.GateUp, op.GateUpBias.Present(), op.Activation, op.ClampOnly
	up.args.in, up.args.inScales, up.args.out = op.In.Addr, op.InScales.Addr, op.Scratch.Addr
	up.args.bias, up.args.limit, up.inPitch = op.GateUpBias.Addr, op.Limit, up.inRowBytes()
	if op.Activation.Mode() == ops.SwiGLU {
		up.mode = swiGLU
	}
	down.weight, down.bias, down.inPitch = op.Down, op.DownBias.Present(), 2*op.Down.K()
	down.args.in, down.args.bias = op.Scratch.Addr, op.DownBias.Addr
	return up, down
}

// experts plans the sort of the choices by expert, after a barrier or their routing if those are given, and
// two grouped GEMMs: gate and up, then down.
func (p *planner) experts(before barrier, route *ops.Route, op ops.Experts) {
	sources, slots, topK, hidden := len(op.Out), op.GateUp.Dim(0), op.Slots.Dim(2), op.In.Dim(2)
	tokens := sources * op.MaxRows
	if tokens == 0 {
		return
	}
	rows := tokens * min(topK, slots)
	typical := ceilDiv(tokens*topK, op.Total) // rows of one expert
	rowsFor := func(m ops.Matrix) int { return p.tilingFor(m).expertTileRows(tokens, typical) }
	tileRows := max(rowsFor(op.GateUp), rowsFor(op.Down), p.tallerW4A16(op, typical))
	work := workload{
		tileRows: tileRows, grouped: true,
		mostTiles:    min(rows, slots+rows/tileRows),
		typicalTiles: min(ceilDiv(tokens*topK*slots, op.Total), slots*ceilDiv(typical, tileRows)),
	}

	tileStep := tileRows
	if transposed, better := p.transposedWorkload(op, work, rows, typical); better {
		work, tileRows, tileStep = transposed, transposed.tileRows, transposedStep
	}

	groups := groupArgs{
		tileCount: p.scratch("tile count", 4), tiles: p.scratch("tiles", 16*work.mostTiles),
		gather: p.scratch("gather", 4*rows), scatter: p.scratch("scatter", 8*rows), touched: op.Touched.Addr,
	}
	sort := launch{blocks: min(ceilPow2(rows/2048), 32), threads: min(32*ceilDiv(tokens*topK, 32), 1024)}
	router := ops.Route{Logits: ops.Tensor{Shape: []int{0, slots}}, IDs: ops.Tensor{Shape: []int{0, topK}}}
	if route != nil {
		router, sort.threads = *route, 32*tokens
	}

	up, down := expertGEMMs(op, gemm{
		workload: work, inRows: rows, ordered: op.Ordered.Addr,
		args: gemmArgs{count: groups.tileCount, tiles: groups.tiles, gather: groups.gather, scatter: groups.scatter},
	})
	up.gather, down.scatter = true, true

	// FP8 weights need FP8 rows. If the dispatch has not quantised them, further blocks of the sort do.
	var cast castArgs
	casts := up.fp8In() && op.In.DType == ops.BF16
	if casts {
		capacity := sources * op.In.Dim(1)
		cast = castArgs{op.In.Addr, p.scratch("cast rows", capacity*hidden), p.scratch("cast scales", 4*capacity*ops.ScaleBlocks(hidden))}
		up.args.in, up.args.inScales = cast.out, cast.scales
		wanted := ceilDiv(op.MaxRows*hidden, 8*sort.threads)
		sort.blockRows = 1 + ceilDiv(min(wanted, 2*p.multiprocessors), sort.blocks)
	}
	if sort.blocks > 1 || casts {
		p.barrier(before)
		before = barrier{}
	}
	sort.threads = max(sort.threads, 32*ceilDiv(before.threads(), 32))
	barrierShape, barrierArgs := p.barrierArgs(before)
	choice, routeArgs := routing(router)
	sort.kernel = newKernel("moe_group", choice, barrierShape, constants{
		"kSources": sources, "kCapacity": op.In.Dim(1), "kSlots": slots, "kHidden": hidden, "kTileRows": tileRows, "kTileStep": tileStep,
		"kLone": op.Lone != nil, "kRoute": route != nil, "kCast": casts, "kPortable": p.portable,
	})
	sort.args = []any{op.Counts, op.Slots, routeArgs, cast, groups, slices.Concat(op.Out, op.Lone), barrierArgs}
	p.add(sort)
	if down.fp8In() {
		p.castActivations(up, &down)
	} else {
		p.gemm(up)
	}
	p.gemm(down)
}
