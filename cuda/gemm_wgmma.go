package cuda

import (
	"github.com/shunt/shunt/cuda/internal/driver"
	"github.com/shunt/shunt/ops"
)

// wgmmaBlock is the shape of a block of kernels/gemm_wgmma.cuh.
type wgmmaBlock struct {
	columns, groups int // rows of weights, and multiplying warpgroups
	stages, panels  int // of the ring, and in a stage
	cluster         int
	boxRows         int // of the input, which TMA loads at once
	outBoxes        int // of each warp, through which TMA stores its results
	shared          int // bytes
}

func (t target) newWGMMABlock(g gemm) wgmmaBlock {
	const room, leastStages, mostStages, mostPanels = 227 << 10, 4, 8, 4
	const fixed = 16*mostStages + 128 + 16 // bytes of barriers, of the tile scheduler, and of padding
	b := wgmmaBlock{columns: t.tileColumns(g), groups: ceilDiv(g.tileRows, 64), panels: 1, cluster: 1}
	if b.boxRows = g.tileRows / b.groups; g.transposed {
		b.groups, b.boxRows = 2, transposedStep
	}
	// Two large tiles of a dense layer share their weights.
	if g.tileRows == mostTileRows && b.columns >= 128 && !g.grouped && g.mostTiles >= 8 {
		b.cluster = 2
	}
	// The widest of them store through TMA, if it can address their rows.
	if b.cluster == 2 && b.columns == 256 && g.outMap().rowBytes%16 == 0 {
		b.outBoxes = 2
	}
	outBytes := 4 * b.groups * b.outBoxes * outBoxRows * panelRowBytes

	panelBytes, scaleBytes := (g.tileRows+b.columns)*panelRowBytes, 0
	if g.fp8In() {
		scaleBytes = 4 * (g.tileRows + b.columns/min(g.weight.Band, g.outputs(b.columns)))
	}
	overrun := max(64*panelRowBytes-panelBytes, 0) // wgmma reads 64 rows even of a shorter last panel
	fit := (room - fixed - overrun - outBytes) / (panelBytes + scaleBytes)
	// Larger stages cost fewer barriers, but there must be enough of them to keep the memory busy.
	for 2*b.panels*leastStages <= fit && b.panels < mostPanels && g.inRowBytes() > b.panels*panelRowBytes {
		b.panels *= 2
	}
	b.stages = min(fit/b.panels, mostStages)
	b.shared = b.stages*b.panels*(panelBytes+scaleBytes) + fixed + overrun + outBytes
	return b
}

// shape returns the constants of kernels/gemm_wgmma.cuh.
func (b wgmmaBlock) shape(g gemm) constants {
	band := ops.ScaleBlock
	if g.fp8In() {
		band = g.weight.Band
	}
	return constants{
		"kTileColumns": b.columns, "kStages": b.stages, "kPanels": b.panels, "kCluster": b.cluster,
		"kSharedBytes": b.shared, "kFP8In": g.fp8In(), "kFP8Out": g.fp8Out, "kBand": band,
		"kTransposed": g.transposed, "kBoxRows": b.boxRows, "kOutBoxes": b.outBoxes, "kReadsOnce": g.grouped && g.tileRows < mostTileRows,
	}
}

func (p *planner) gemmWGMMA(g gemm) {
	b := p.newWGMMABlock(g)
	if g.transposed {
		p.addWGMMA(g, b, newKernel("gemm_wgmma_transposed", g.shape(), b.shape(g)))
		return
	}
	p.addWGMMA(g, b, newKernel("gemm_wgmma", g.shape(), b.shape(g)))
}

// addWGMMA launches gemm_wgmma or gemm_fp8, which differ in their inner loops alone.
func (p *planner) addWGMMA(g gemm, b wgmmaBlock, k kernel) {
	k.shared = b.shared
	weights := mapMatrix(g.weight.Tensor, b.columns)
	if g.mode == swiGLU || b.cluster == 2 {
		weights.boxRows /= 2
	}
	inputs, out := weights, weights // which stands in for a map that the kernel does not use
	if !g.gather {
		inputs = mapRows(g.args.in, g.inRows, g.inRowBytes(), g.inPitch, b.boxRows)
	}
	if b.outBoxes > 0 {
		out = g.outMap()
	}
	clusters := min(ceilDiv(g.mostTiles, b.cluster)*g.columnTiles(b.columns), p.multiprocessors/b.cluster)
	p.add(launch{
		kernel: k, blocks: clusters * b.cluster, threads: warpgroup * (b.groups + 1),
		args: []any{g.args, weights, inputs, out, g.outScales, p.scratch("tile claims", 4)},
	})
}

// outBoxRows is the height of the boxes in which kernels/gemm_store.cuh writes.
const outBoxRows = 16

func (g gemm) outMap() tensorMap {
	element, rowBytes := driver.HalfWords, 2*g.outputs(g.weightRows())
	if g.mode == storeF32 || g.mode == accumulate {
		element, rowBytes = driver.Floats, 4*g.weightRows()
	}
	return tensorMap{addr: g.args.out, element: element, rows: g.inRows, rowBytes: rowBytes, pitch: rowBytes, boxRows: outBoxRows}
}

// The tile of kernels/gemm_wgmma_transposed.cu, whose height is any multiple of a step.
const transposedRows, transposedStep, transposedColumns = 176, 16, 256

// transposedWorkload returns the workload of some experts in gemm_wgmma_transposed, and whether that should be no slower than another.
func (t target) transposedWorkload(op ops.Experts, other workload, rows, typical int) (_ workload, better bool) {
	if !t.wgmma || other.tileRows < mostTileRows || op.GateUp.Format != ops.Unquantized || op.Down.Format != ops.Unquantized {
		return other, false
	}
	slots, tiles := op.GateUp.Dim(0), ceilDiv(typical, transposedRows)
	work := workload{
		grouped: true, transposed: true, tileRows: transposedRows,
		mostTiles: min(rows, slots+rows/transposedRows), typicalTiles: slots * tiles,
	}
	even, gain := work, 0
	even.tileRows = ceilDiv(typical, tiles)
	for _, weight := range []ops.Matrix{op.GateUp, op.Down} {
		g := gemm{workload: other, weight: weight}
		gain += t.cost(g, t.tileColumns(g)) - t.cost(gemm{workload: even, weight: weight}, transposedColumns)
	}
	return work, gain >= 0
}
