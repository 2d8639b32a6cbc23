package cuda

import "github.com/shunt/shunt/ops"

// The choice of kernel and tile for a GEMM. The figures come from measurements on an H100.

const (
	// A panel is a tile's rows over 64 channels of K, in shared memory. See kernels/mma.cuh.
	panelK         = 64
	panelRowBytes  = 2 * panelK
	panelAlignment = 1024 // bytes, for wgmma and TMA

	warpgroup = 128 // threads

	mostTileRows  = 128
	streamColumns = 16 // the rows of weights in a block of gemm_stream
)

// streamRows returns the most rows that go through gemm_stream at once.
func (t target) streamRows() int {
	if t.deterministic {
		return 0 // it splits K, and the tiled kernels do not
	}
	return 16
}

func (t target) streams(w workload) bool { return w.tileRows <= t.streamRows() }

// streamedTiles returns the tiles that a grid has rows of blocks for, and the constants of kernels/gemm_stream.cuh.
func (t target) streamedTiles(w workload) (int, constants) {
	tiles := w.mostTiles
	if t.streams(w) {
		tiles = min(tiles, w.typicalTiles)
	}
	return tiles, constants{"kRevisits": tiles < w.mostTiles}
}

// tileRowsFor returns the shortest tile that holds some rows, or else the tallest.
func (t target) tileRowsFor(rows int) int {
	height := max(ceilPow2(rows), 8)
	if height <= t.streamRows() {
		return height
	}
	return min(max(height, t.leastTileRows), mostTileRows)
}

// expertTileRows takes the rows that a typical expert gets. It leaves room for an expert that is twice as popular, unless
// that costs a second warpgroup which would mostly idle. A more popular one takes another tile.
func (t target) expertTileRows(tokens, typical int) int {
	switch {
	case tokens <= 8:
		return t.tileRowsFor(tokens)
	case typical > 48:
		return mostTileRows
	}
	return min(t.tileRowsFor(max(min(tokens, 2*typical+8), 2*t.streamRows())), 64)
}

// denseWorkload cuts a dense layer's rows into tall or short tiles, whichever should be faster.
func (t target) denseWorkload(g gemm, rows int) workload {
	// With many tiles for each multiprocessor, TMA reads the weights faster than gemm_stream does, even for one row.
	if t.wgmma && g.weight.Format != ops.QuantBlocks && g.columnTiles(128) >= 4*t.multiprocessors {
		rows = max(rows, 2*t.streamRows())
	}
	cut := func(tileRows int) workload {
		return workload{tileRows: tileRows, mostTiles: ceilDiv(rows, tileRows), typicalTiles: ceilDiv(rows, tileRows)}
	}
	if t.tooNarrow(g, rows) {
		return cut(t.streamRows())
	}
	tall, short := g, g
	tall.workload, short.workload = cut(t.tileRowsFor(rows)), cut(t.tileRowsFor(min(rows, 64)))
	if t.cost(short, t.tileColumns(short)) < t.cost(tall, t.tileColumns(tall)) {
		return short.workload
	}
	return tall.workload
}

// tooNarrow reports whether a kernel on wgmma would leave most multiprocessors idle, while each of the others goes through all of K.
// It is then faster to take a few rows through gemm_stream or quant_gemm_stream, which split K, in several tiles.
func (t target) tooNarrow(g gemm, rows int) bool {
	m := g.weight
	if !t.wgmma || t.deterministic || rows <= t.streamRows() || m.Format == ops.QuantBlocks || g.fp8In() {
		return false
	}
	if m.Format == ops.Unquantized { // such as a router
		blocks := ceilDiv(rows, t.streamRows()) * g.columnTiles(streamColumns)
		return rows <= mostTileRows && g.k() >= 1024 && 2*blocks <= t.multiprocessors
	}
	mostRows := 64
	if fourBits(m) {
		mostRows = 32
	}
	return rows <= mostRows && 4*g.columnTiles(64) <= t.multiprocessors
}

// cost estimates a GEMM's time as the rows of operands that the busiest multiprocessor loads.
func (t target) cost(g gemm, columns int) int {
	waves := ceilDiv(g.typicalTiles*g.columnTiles(columns), t.multiprocessors)
	return waves * (max(g.tileRows, 32) + columns)
}

// tileColumns returns the rows of weights in a tile.
func (t target) tileColumns(g gemm) int {
	if g.fp8Out {
		return 2 * ops.ScaleBlock
	} else if g.transposed {
		return transposedColumns
	}
	widest := 128
	if g.tileRows == mostTileRows {
		widest = t.widestTile
	}
	best := 16
	for columns := 32; columns <= widest; columns *= 2 {
		if t.cost(g, columns) < t.cost(g, best) {
			best = columns
		}
	}
	if t.takesMiddleTiles(g) && t.cost(g, middleColumns) < t.cost(g, best) {
		return middleColumns
	}
	return best
}

// middleColumns is a further width of gemm_wgmma's tiles, for a matrix so narrow that a ragged last tile wastes much of the time.
const middleColumns = 160

func (t target) takesMiddleTiles(g gemm) bool {
	plain := g.weight.Format == ops.Unquantized && !g.grouped && g.mode != swiGLU
	return t.wgmma && plain && g.tileRows == mostTileRows && g.weightRows() <= 4*middleColumns
}

// streamSplit returns the warps that share a block's K, and the steps of 32 channels that each loads at once.
// It aims at enough warps to fill the card once.
func (t target) streamSplit(g gemm) (warps, batch int) {
	steps, blocks := ceilDiv(g.k(), 32), g.typicalTiles*g.columnTiles(streamColumns)
	const fill = 24 // warps on a multiprocessor
	batch = 8
	if g.tileRows > 8 || blocks < 32 {
		batch = 4 // more rows take more registers, and few blocks need more warps
	}
	warps = max(min(fill*t.multiprocessors/blocks, ceilDiv(steps, batch), 16), 2)
	for warps > 2 && steps%(warps*batch) != 0 && steps%batch == 0 {
		warps--
	}
	return warps, batch
}
