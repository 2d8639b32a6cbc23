package cuda

// The choice of kernel and tile for a product. The figures come from measurements on an H100.

const (
	panelDepth    = 64 // channels
	panelRowBytes = 2 * panelDepth

	streamColumns = 16 // the rows of weights in a block of product_stream
)

// streamRows returns the most rows that go through product_stream at once.
func (t target) streamRows() int {
	if t.deterministic {
		return 0 // it splits the depth, and the tiled kernels do not
	}
	return 16
}

func (t target) streams(w workload) bool { return w.tileRows <= t.streamRows() }

// leastTileRows returns the shortest tile that holds some rows, or else the tallest.
func (t target) leastTileRows(rows int) int {
	switch least := max(ceilPow2(rows), 8); {
	case least <= t.streamRows():
		return least
	case t.hopper:
		return min(least, 128)
	default:
		return min(max(least, 64), 128)
	}
}

// expertTileRows leaves room for an expert that is twice as popular as the typical one, unless that costs a second
// warpgroup which would mostly idle. A more popular one takes another tile.
func (t target) expertTileRows(tokens, typical int) int {
	switch {
	case tokens <= 8:
		return t.leastTileRows(tokens)
	case typical > 48:
		return 128
	}
	return min(t.leastTileRows(max(min(tokens, 2*typical+8), 2*t.streamRows())), 64)
}

func (t target) denseWorkload(pr product, rows int) workload {
	// With many tiles for each multiprocessor, the copy engine reads faster than loads do.
	if t.hopper && pr.columnTiles(128) >= 4*t.multiprocessors {
		rows = max(rows, 2*t.streamRows())
	}
	cut := func(tileRows int) workload {
		return workload{tileRows: tileRows, mostTiles: ceilDiv(rows, tileRows), typicalTiles: ceilDiv(rows, tileRows)}
	}
	tall, short := pr, pr
	tall.workload, short.workload = cut(t.leastTileRows(rows)), cut(t.leastTileRows(min(rows, 64)))
	if t.cost(short, t.tileColumns(short)) < t.cost(tall, t.tileColumns(tall)) {
		return short.workload
	}
	return tall.workload
}

// cost estimates a product's time as the rows of operands that the busiest multiprocessor loads.
func (t target) cost(pr product, columns int) int {
	waves := ceilDiv(pr.typicalTiles*pr.columnTiles(columns), t.multiprocessors)
	return waves * (max(pr.tileRows, 32) + columns)
}

func (t target) tileColumns(pr product) int {
	widest := 128
	if t.hopper && pr.tileRows == 128 {
		widest = 256
	}
	best := 16
	for columns := 32; columns <= widest; columns *= 2 {
		if t.cost(pr, columns) < t.cost(pr, best) {
			best = columns
		}
	}
	return best
}

// tiling is the shape of a tiled product's pipeline.
type tiling struct {
	columns        int // rows of weights in a tile
	panels, stages int
	shared         int // bytes
}

func (t target) tiling(pr product) tiling {
	g := tiling{columns: t.tileColumns(pr), panels: 1, stages: 3}
	panel := (pr.tileRows + g.columns) * panelRowBytes
	if !t.hopper {
		g.shared = g.stages * panel
		return g
	}
	// Deeper stages cost fewer barriers, but there must be four to keep the memory busy.
	const room = 216 << 10
	for 2*g.panels*panel <= room/4 && g.panels < 4 && pr.depth() > g.panels*panelDepth {
		g.panels *= 2
	}
	g.stages = min(room/(g.panels*panel), 8)
	// A product always reads 64 rows, and the panels start at a multiple of 1,024 bytes.
	g.shared = g.stages*g.panels*panel + max(64*panelRowBytes-panel, 0) + 1024
	return g
}

// streamSplit returns the warps that share a block's depth, and the steps of 32 channels that each loads at once.
// It aims at enough warps to fill the card once.
func (t target) streamSplit(pr product) (warps, batch int) {
	steps, blocks := ceilDiv(pr.depth(), 32), pr.typicalTiles*pr.columnTiles(streamColumns)
	const fill = 24 // warps on a multiprocessor
	if batch = 8; pr.tileRows > 8 || blocks < 32 {
		batch = 4 // more rows take more registers, and few blocks need more warps
	}
	warps = max(min(fill*t.multiprocessors/blocks, ceilDiv(steps, batch), 16), 2)
	for warps > 2 && steps%(warps*batch) != 0 && steps%batch == 0 {
		warps--
	}
	return warps, batch
}
