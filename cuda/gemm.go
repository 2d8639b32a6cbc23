package cuda

import "github.com/shunt/shunt/ops"

// epilogue is what a GEMM does with its sums: kMode in kernels/gemm.cuh.
type epilogue int

const (
	storeBF16 epilogue = iota
	storeF32
	accumulate
	swiGLU
)

// gemm is a matrix multiplication, dense or grouped by expert.
type gemm struct {
	workload
	args                  gemmArgs
	weight                ops.Matrix
	mode                  epilogue
	activation            ops.Activation
	capped                bool // by args.limit
	bias, gather, scatter bool
	rowGates, clampOnly   bool
	inRows, inPitch       int // the most rows, and the bytes from one to the next

	ordered uint64 // room for the input rows in the weights' Order

	// For FP8 rows: the kernel casts its own input, or its output for the next GEMM.
	castsItself, fp8Out bool
	outScales           uint64
}

// workload is how a GEMM's rows divide into tiles.
type workload struct {
	grouped                 bool
	tileRows                int
	mostTiles, typicalTiles int  // the grid must hold the most, and the tiling is chosen for the typical
	transposed              bool // for gemm_wgmma_transposed
}

// gemmArgs is Gemm in kernels/gemm.cuh.
type gemmArgs struct {
	in, weight, bias, out, count, tiles, gather, scatter uint64
	rowGates, scales, zeros, inScales                    uint64
	scale, limit                                         float32
	rowScales                                            uint64
}

func (g gemm) k() int          { return g.weight.K() }
func (g gemm) weightRows() int { return g.weight.Rows() }
func (g gemm) fp8In() bool     { return g.weight.CastsRows() }

func (g gemm) inRowBytes() int {
	if g.fp8In() {
		return g.k()
	}
	return 2 * g.k()
}

// outputs returns the output columns that come from some rows of weights.
func (g gemm) outputs(weightRows int) int {
	if g.mode == swiGLU {
		return weightRows / 2
	}
	return weightRows
}

func (g gemm) columnTiles(tileColumns int) int { return ceilDiv(g.weightRows(), tileColumns) }

// rowsFirst reports whether blocks that run together should share weights, rather than input rows.
func (g gemm) rowsFirst() bool { return !g.grouped && g.weightRows() > g.mostTiles*g.tileRows }

func (p *planner) linear(op ops.Linear) {
	if op.Rows.Max == 0 {
		return
	}
	g := p.linearGEMM(op)
	if p.takesGEMV(op) {
		p.gemv(nil, g)
		return
	}
	if g.fp8In() {
		p.castLinearInput(&g, op)
	}
	p.gemm(g)
}

func (t target) linearGEMM(op ops.Linear) gemm {
	g := gemm{
		weight: op.Weight, bias: op.Bias.Present(), rowGates: op.Gate.Present(), inRows: op.Rows.Max, inPitch: 2 * op.Weight.K(),
		args: gemmArgs{in: op.In.Addr, bias: op.Bias.Addr, out: op.Out.Addr, count: op.Rows.Live.Addr, rowGates: op.Gate.Addr, scale: op.Scale},
	}
	g.activation, g.ordered = op.Activation, op.Scratch.Addr
	if op.Cap != 0 {
		g.capped, g.args.limit = true, op.Cap
	}
	switch {
	case op.Mode == ops.SwiGLU:
		g.mode, g.args.limit, g.clampOnly = swiGLU, op.Limit, op.ClampOnly
	case op.Mode == ops.Accumulate:
		g.mode = accumulate
	case op.Out.DType == ops.F32:
		g.mode = storeF32
	}
	g.workload = t.tilingFor(g.weight).denseWorkload(g, op.Rows.Max)
	return g
}

// shape returns the constants of kernels/gemm.cuh.
func (g gemm) shape() constants {
	return constants{
		"kK": g.k(), "kN": g.outputs(g.weightRows()), "kMode": g.mode, "kBias": g.bias,
		"kTileRows": g.tileRows, "kGrouped": g.grouped, "kGather": g.gather, "kScatter": g.scatter,
		"kRowGates": g.rowGates, "kLimited": g.args.limit != 0, "kClampOnly": g.clampOnly,
		"kActivation": int(g.activation), "kCapped": g.capped,
	}
}

func (g gemm) argsWithWeights() gemmArgs {
	args, m := g.args, g.weight
	args.weight, args.scales, args.zeros, args.rowScales = m.Addr, m.Scales.Addr, m.Zeros.Addr, m.RowScales.Addr
	return args
}

// gemm chooses a kernel by the weights' format, the rows and the architecture.
func (p *planner) gemm(g gemm) {
	g.args = g.argsWithWeights()
	if g.weight.Order.Present() {
		p.orderInputs(&g)
	}
	quantised, fewRows := g.weight.Format != ops.Unquantized, p.streams(g.workload)
	switch {
	case g.weight.Format == ops.QuantBlocks:
		p.blockGEMM(g)
	case p.takesW4A16(g):
		p.quantGEMMW4A16(g)
	case g.fp8In() && fewRows:
		p.fp8GEMMStream(g)
	case g.fp8In():
		p.tiledFP8GEMM(p, g)
	case quantised && (fewRows || fourBits(g.weight) && p.wgmma):
		p.quantGEMMStream(g)
	case quantised:
		p.tiledQuantGEMM(p, g)
	case fewRows:
		p.gemmStream(g)
	default:
		p.tiledGEMM(p, g)
	}
}

func (p *planner) gemmStream(g gemm) {
	warps, batch := p.streamSplit(g)
	tiles, revisits := p.streamedTiles(g.workload)
	p.add(launch{
		kernel: newKernel("gemm_stream", g.shape(), revisits, constants{"kWarps": warps, "kBatch": batch}),
		blocks: g.columnTiles(streamColumns), blockRows: tiles, threads: 32 * warps, args: []any{g.args},
	})
}
