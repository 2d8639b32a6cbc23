package cuda

import (
	"maps"

	"github.com/shunt/shunt/ops"
)

// GEMMs of one row, as in decoding one sequence. A launch then costs as much as megabytes of weights, so they take in
// their small neighbours: a norm, the routing, and the experts' weighted sum.

const gemvWarps = 16 // the most in a block

// slabShare returns the slabs of 16 rows that each multiprocessor gets of some equal matrices.
func (t target) slabShare(m ops.Matrix, matrices int) int {
	return ceilDiv(matrices*ceilDiv(m.Rows(), streamColumns), t.multiprocessors)
}

// gemvChannels returns the channels of some input rows in shared memory.
func gemvChannels(m ops.Matrix, inputRows int) int {
	const padding = 256
	return inputRows * padding * ceilDiv(m.K(), padding)
}

// readsGEMV reports whether a block of kernels/gemv.cuh can multiply a matrix with some input rows.
func (t target) readsGEMV(m ops.Matrix, inputRows int) bool {
	const mostK, mostChannels = 8192, 20 << 10 // a row passes through registers, and all lie in shared memory
	fits := m.K() <= mostK && gemvChannels(m, inputRows) <= mostChannels
	return fits && (!t.deterministic || t.ordersGEMV(m)) && m.Format != ops.QuantBlocks && !m.Order.Present()
}

// takesGEMV reports whether a Linear goes to gemv, which has one block on each multiprocessor.
func (t target) takesGEMV(op ops.Linear) bool {
	return op.Rows.Max == 1 && t.readsGEMV(op.Weight, 1) && t.slabShare(op.Weight, 1) <= gemvWarps/2
}

// gemvNormalises reports whether gemv can do a norm for the Linear after it. Every block reads the whole stream, so none may write it.
func (t target) gemvNormalises(n ops.Norm, l ops.Linear) bool {
	feeds := l.In.Addr == n.Out.Addr && sameRows(l.Rows, n.Rows) && !n.Pick.Present()
	return feeds && t.takesGEMV(l) && l.Out.Addr != n.In.Addr
}

// expertsTakeGEMV reports whether experts that follow their route go to gemv_up and gemv_down. All blocks of each must
// run at once, since a later one would route while nothing is loaded.
func (t target) expertsTakeGEMV(op ops.Experts) bool {
	topK := op.Slots.Dim(2)
	fits := topK <= gemvWarps && t.slabShare(op.GateUp, topK) <= gemvWarps && t.slabShare(op.Down, 1) <= 2
	return op.MaxRows == 1 && op.In.DType == ops.BF16 && op.Lone == nil && fits && t.readsGEMV(op.GateUp, 1) && t.readsGEMV(op.Down, topK)
}

// dequantises reports whether weights become BF16 in registers. Their GEMM of one row waits for arithmetic as much as for memory.
func (g gemm) dequantises() bool { return g.weight.Format != ops.Unquantized && !g.fp8In() }

// gemvSteps returns the steps of kernels/gemv_formats.cuh in a row of weights.
func (g gemm) gemvSteps() int {
	stepBytes := 128
	if g.dequantises() {
		stepBytes = 64
	}
	return ceilDiv(g.k()*g.weight.Format.Bits(), 8*stepBytes)
}

// gemvBlock is the shape of a block of kernels/gemv.cuh.
type gemvBlock struct {
	slabs, splits, batch, resident int
	stages, panels                 int // of kernels/gemv_ordered.cuh
	shared, carveout               int // as in kernel
}

// gemvShape returns the constants of kernels/gemv.cuh.
func (t target) gemvShape(g gemm, b gemvBlock) constants {
	shape := constants{
		"kSlabs": b.slabs, "kSplits": b.splits, "kBatch": b.batch, "kResident": b.resident, "kFP8In": g.fp8In(), "kPortable": t.portable,
		"kOrdered": t.deterministic, "kStages": b.stages, "kPanels": b.panels,
	}
	maps.Copy(shape, g.shape())
	maps.Copy(shape, g.quantShape())
	return shape
}

func (b gemvBlock) launch(k kernel, blocks, blockRows int, args ...any) launch {
	k.shared, k.carveout = b.shared, b.carveout
	return launch{kernel: k, blocks: blocks, blockRows: blockRows, threads: 32 * b.slabs * b.splits, args: args}
}

// newGEMVBlock returns the shape of so many blocks, with so many slabs and input rows. The figures were measured on an H200.
func (t target) newGEMVBlock(g gemm, blocks, slabs, inputRows int) gemvBlock {
	if t.deterministic {
		return t.orderedGEMVBlock(g, blocks, slabs, inputRows)
	}
	residentWarps := 32 // at 64 registers a thread
	if g.fp8In() {
		residentWarps = 24 // its mma needs more
	}
	neighbours := ceilDiv(blocks, t.multiprocessors)
	most := floorPow2(min(residentWarps/neighbours, gemvWarps) / slabs)
	splits := ceilDiv(g.gemvSteps(), ceilDiv(g.gemvSteps(), most))

	// A block that has a multiprocessor to itself fills its registers with weights. One that dequantises gains more if it
	// leaves room for the next kernel.
	batch, resident := 4, residentWarps/(slabs*splits)
	switch {
	case g.dequantises():
	case neighbours == 1:
		resident = 1
	default:
		batch = 2
	}
	if steps := ceilDiv(g.gemvSteps(), splits); steps > batch && resident*slabs*splits >= gemvWarps {
		batch = min(batch, 3) // loading while it multiplies takes more registers
	}
	return gemvBlock{slabs: slabs, splits: splits, batch: batch, resident: resident, carveout: t.carveout}
}

type inputNormArgs struct {
	stream, weight, out uint64
	eps                 float32
}

// gemv plans a dense layer, after a norm if one is given.
func (p *planner) gemv(n *ops.Norm, g gemm) {
	var norm inputNormArgs
	if n != nil {
		norm = inputNormArgs{n.In.Addr, n.Weight.Addr, n.Out.Addr, n.Eps}
	}
	slabs := p.slabShare(g.weight, 1)
	blocks := g.columnTiles(slabs * streamColumns)
	b := p.newGEMVBlock(g, blocks, slabs, 1)
	p.add(b.launch(newKernel("gemv", p.gemvShape(g, b), constants{"kNorm": n != nil}), blocks, 0, g.argsWithWeights(), norm))
}

// expertGEMVs plans a route and its experts, and their combine if it comes next in the rest. It returns what is left.
func (p *planner) expertGEMVs(route ops.Route, op ops.Experts, rest []ops.Op) []ops.Op {
	// A shared expert comes between the experts and their combine. It can go first, and leave those two together.
	for linear, ok := first[ops.Linear](rest); ok && commutes(linear, route, op); linear, ok = first[ops.Linear](rest) {
		p.linear(linear)
		p.cast.castOf, rest = castOf{}, rest[1:]
	}
	c, combines := first[ops.Combine](rest)
	if combines = combines && combinesInPlace(route, op, c); combines {
		rest = rest[1:]
	}

	topK := op.Slots.Dim(2)
	choice, routeArgs := routing(route)
	up, down := expertGEMMs(op, gemm{workload: workload{tileRows: 1}, args: gemmArgs{count: op.Counts.Addr}})
	down.args.out = op.Out[0].Addr

	// gemv_up can load no weight ahead. With several blocks on a multiprocessor, some multiply while others still load.
	slabs := ceilDiv(p.slabShare(op.GateUp, topK), 2)
	if up.dequantises() {
		slabs = ceilPow2(ceilDiv(slabs, 3))
	} else if p.deterministic {
		slabs = ceilDiv(p.slabShare(op.GateUp, topK), 3)
	}
	blocks := up.columnTiles(slabs * streamColumns)
	b := p.newGEMVBlock(up, topK*blocks, slabs, 1)
	p.add(b.launch(newKernel("gemv_up", choice, p.gemvShape(up, b)), blocks, topK, up.argsWithWeights(), routeArgs))

	blocks = down.columnTiles(streamColumns)
	b = p.newGEMVBlock(down, blocks, topK, topK)
	k := newKernel("gemv_down", choice, p.gemvShape(down, b), constants{"kCombine": combines})
	p.add(b.launch(k, blocks, 0, down.argsWithWeights(), routeArgs, op.Touched, c.Out, c.Scale))
	return rest
}

// combinesInPlace reports whether a combine adds just what some routed experts have written to a residual stream.
func combinesInPlace(r ops.Route, e ops.Experts, c ops.Combine) bool {
	return c.In.Addr == e.Out[0].Addr && c.IDs.Addr == r.IDs.Addr && c.Weights.Addr == r.Weights.Addr &&
		c.Rows.Live.Addr == r.Rows.Live.Addr && c.Out.DType == ops.F32
}

// commutes reports whether a Linear may change places with a route and its experts.
func commutes(l ops.Linear, r ops.Route, e ops.Experts) bool {
	linearReads, linearWrites := []ops.Tensor{l.In, l.Gate}, []ops.Tensor{l.Out, l.Scratch}
	reads, writes := []ops.Tensor{r.Logits, e.In}, []ops.Tensor{r.IDs, r.Weights, e.Scratch, e.Out[0]}
	return !overlap(linearWrites, reads) && !overlap(linearWrites, writes) && !overlap(linearReads, writes)
}

func overlap(some, others []ops.Tensor) bool {
	for _, a := range some {
		for _, b := range others {
			if a.Present() && b.Present() && a.Addr < b.Addr+uint64(b.Size()) && b.Addr < a.Addr+uint64(a.Size()) {
				return true
			}
		}
	}
	return false
}
