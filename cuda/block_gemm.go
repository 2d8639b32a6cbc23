package cuda

import (
	"errors"
	"maps"
	"slices"

	"github.com/shunt/shunt/ops"
)

// GEMMs of weights in GGML's blocks, which every card runs on mma.sync. See kernels/block_gemm.cuh.

const (
	blockStepK  = 128 // the channels that a warp decodes at once
	superBlockK = 256

	blockStreamRows = 32 // the most in a tile of block_gemm_stream
	blockTileWarps  = 4  // of block_gemm_mma
)

// blockRun is consecutive rows of one type.
type blockRun struct {
	ops.BlockRun
	start, rowBytes int // the first is within a slot
}

// blockK returns the weights in a block, as the kernels count them.
func (r blockRun) blockK() int { return max(r.Type.Weights(), 32) }

// pitch returns the bytes of a row's stage in shared memory. An odd number of units spreads the rows over the banks.
func (r blockRun) pitch(stageK int) int { return 16 * (ceilDiv(r.Type.Size(stageK), 16) + 1 | 1) }

func (r blockRun) shape(prefix string, stageK int) constants {
	return constants{
		prefix + "Type": int(r.Type), prefix + "BlockK": r.blockK(), prefix + "BlockBytes": r.Type.Size(r.blockK()),
		prefix + "Start": r.start, prefix + "RowBytes": r.rowBytes, prefix + "Pitch": r.pitch(stageK),
	}
}

// blockRuns returns the runs of some rows of a matrix. It joins neighbours of one type.
func blockRuns(b ops.Blocks, first, end int) (runs []blockRun) {
	runStart := 0
	for _, run := range b.Runs {
		from, to := max(runStart, first), min(runStart+run.Rows, end)
		switch runStart += run.Rows; {
		case from >= to:
		case len(runs) > 0 && runs[len(runs)-1].Type == run.Type:
			runs[len(runs)-1].Rows += to - from
		default:
			_, start, rowBytes := b.Find(from)
			runs = append(runs, blockRun{ops.BlockRun{Type: run.Type, Rows: to - from}, start, rowBytes})
		}
	}
	return runs
}

// blockPart is the output columns that one launch computes, with the weights of each lane's two rows.
type blockPart struct {
	gemm
	firstColumn  int
	upper, lower blockRun
}

func (b blockPart) skip(r blockRun) int { return b.weight.Blocks.FirstColumn % r.Type.Weights() }

// slabs returns the part's number of them, and slabBytes the size of one's stage.
func (b blockPart) slabs() int { return ceilDiv(b.upper.Rows, b.outputs(streamColumns)) }
func (b blockPart) slabBytes(stageK int) int {
	return 8 * (b.upper.pitch(stageK) + b.lower.pitch(stageK))
}

// blockShape returns the constants that kernels/block_gemm.cuh adds to those of shape.
func (b blockPart) blockShape(stageK int) constants {
	shape := constants{"kFirstColumn": b.firstColumn, "kColumns": b.upper.Rows, "kSlotBytes": 0, "kSkip": b.skip(b.upper), "kStageK": stageK}
	if b.grouped {
		shape["kSlotBytes"] = b.weightRows() * b.weight.Dim(-1)
	}
	maps.Copy(shape, b.upper.shape("kUpper", stageK))
	maps.Copy(shape, b.lower.shape("kLower", stageK))
	return shape
}

// tilingFor returns the target by which to cut the rows for some weights. The kernels of blocks take short tiles on every card.
func (t target) tilingFor(m ops.Matrix) target {
	if m.Format == ops.QuantBlocks {
		t.leastTileRows = 8
	}
	return t
}

// blockGEMM plans a launch for each run of rows, or one for gates with their ups.
func (p *planner) blockGEMM(g gemm) {
	outputs, firstColumn := g.outputs(g.weightRows()), 0
	runs, ups := blockRuns(g.weight.Blocks, 0, outputs), blockRuns(g.weight.Blocks, outputs, g.weightRows())
	for _, run := range runs {
		part := blockPart{g, firstColumn, run, run}
		if g.mode == swiGLU {
			if part.lower = ups[0]; len(slices.Concat(runs, ups)) > 2 || part.skip(part.lower) != part.skip(run) {
				p.arena.Err = errors.New("in GGML's blocks, a SwiGLU's gates need one type, its ups one type, and both the same place in a block")
				return
			}
		}
		if p.streamsBlocks(part) {
			p.blockGEMMStream(part)
		} else {
			p.blockGEMMMMA(part)
		}
		firstColumn += run.Rows
	}
}

// streamsBlocks reports whether to split K: for a few rows, or if a dense layer's tiles would leave half the card idle.
func (t target) streamsBlocks(b blockPart) bool {
	fewTiles := !b.grouped && 2*b.typicalTiles*ceilDiv(b.slabs(), blockTileWarps) < t.multiprocessors
	return !t.deterministic && (b.tileRows <= blockStreamRows || fewTiles)
}

// blockGEMMStream aims at enough warps to fill the card once.
func (p *planner) blockGEMMStream(b blockPart) {
	if b.tileRows > blockStreamRows {
		tiles := ceilDiv(b.inRows, blockStreamRows)
		b.workload = workload{tileRows: blockStreamRows, mostTiles: tiles, typicalTiles: tiles}
	}
	const fill, mostWarps, deepestRing = 24, 8, 2 // the first is warps on a multiprocessor
	stages, slabBytes := ceilDiv(b.skip(b.upper)+b.k(), superBlockK), b.slabBytes(superBlockK)
	sumBytes := 4 * b.tileRows * (streamColumns + 4)
	most := min(max(fill*p.multiprocessors/max(b.typicalTiles*b.slabs(), 1), 2), mostWarps, leastSharedMemory/(deepestRing*slabBytes+sumBytes))
	rounds := ceilDiv(stages, most)
	warps, ring := ceilDiv(stages, rounds), min(rounds, deepestRing)
	k := newKernel("block_gemm_stream", b.shape(), b.blockShape(superBlockK), constants{"kWarps": warps, "kRing": ring})
	k.shared = warps * ring * slabBytes
	p.add(launch{kernel: k, blocks: b.slabs(), blockRows: b.mostTiles, threads: 32 * warps, args: []any{b.args}})
}

// blockGEMMMMA gives a warp two slabs, which halves its reading of inputs, if those fit and still fill the card.
func (p *planner) blockGEMMMMA(b blockPart) {
	const warps = blockTileWarps
	stageK := max(b.upper.blockK(), b.lower.blockK(), blockStepK)
	shared := func(slabs int) int { return 2*b.tileRows*2*blockStepK + warps*slabs*b.slabBytes(stageK) }
	slabs := 2
	if rowTable := 12 * b.tileRows; shared(slabs)+rowTable > leastSharedMemory || b.typicalTiles*ceilDiv(b.slabs(), warps*slabs) < p.multiprocessors {
		slabs = 1
	}
	k := newKernel("block_gemm_mma", b.shape(), b.blockShape(stageK), constants{"kSlabs": slabs})
	k.shared = shared(slabs)
	p.add(launch{kernel: k, blocks: ceilDiv(b.slabs(), warps*slabs), blockRows: b.mostTiles, threads: 32 * warps, args: []any{b.args}})
}
