package cpu

import "github.com/shunt/shunt/cpu/internal/kernel"

// packedRows is a block's inputs as the kernels read them: [depth blocks, tiles, a packed tile].
type packedRows struct {
	key  packKey
	data floats
}

// packKey names packed rows, so that a worker that stays with a block packs it once.
type packKey struct {
	serial      uint64
	block, from int
}

// pack returns inputs key.from to to-1 of rows, packed.
func (w *worker) pack(key packKey, rows []row, to int) []float32 {
	x := w.packed.data.take(len(rows) * w.PackedLen(to-key.from))
	if w.packed.key == key {
		return x
	}
	w.packed.key = key
	tile := x
	for from := key.from; from < to; from += depthBlock {
		depth := min(depthBlock, to-from)
		for first, n := range tiles(len(rows)) {
			for i, r := range rows[first : first+n] {
				w.Pack(tile, i, n, r.in[from:from+depth])
			}
			tile = tile[n*w.PackedLen(depth):]
		}
	}
	return x
}

// tiles yields the first row and the size of each tile. Sizes are even, since a small tile is slow.
func tiles(rows int) func(yield func(first, n int) bool) {
	return func(yield func(first, n int) bool) {
		for first, left := 0, ceilDiv(rows, kernel.TileRows); left > 0; left-- {
			n := ceilDiv(rows-first, left)
			if !yield(first, n) {
				return
			}
			first += n
		}
	}
}

// panel is a few weight rows, each of which gives a column of the output.
type panel struct {
	weight              []uint16
	stride, cols, depth int
	last                bool // the rows after it are not this worker's to prefetch
}

// multiply adds the product of packed rows and a panel to y, whose rows have room for a whole last tile.
func (w *worker) multiply(y []float32, yStride int, x []float32, rows int, p panel) {
	whole := p.cols &^ (kernel.TileCols - 1)
	if whole < p.cols {
		// The kernel would read past the last weight row, so it gets a copy with room to spare.
		edge := panel{weight: resize(&w.edge, kernel.TileCols*p.depth), stride: p.depth, cols: kernel.TileCols, depth: p.depth, last: true}
		for c := whole; c < p.cols; c++ {
			copy(rowOf(edge.weight, c-whole, p.depth), p.weight[c*p.stride:])
		}
		w.multiply(y[whole:], yStride, x, rows, edge)
	}
	if whole == 0 {
		return
	}
	passes := ceilDiv(rows, kernel.TileRows)
	for from := 0; from < p.depth; from += depthBlock {
		depth, pass := min(depthBlock, p.depth-from), 0
		for first, n := range tiles(rows) {
			w.ahead = p.prefetch(pass, passes)
			w.Product(y[first*yStride:], yStride, x, n, p.weight[from:], p.stride, whole, depth, &w.ahead)
			x = x[n*w.PackedLen(depth):]
			pass++
		}
	}
}

// prefetch spreads the fetching of the next panel over the passes that tiles make over this one, so that
// memory works all the while that the arithmetic does.
func (p *panel) prefetch(pass, passes int) (ahead kernel.Ahead) {
	if p.last {
		return ahead
	}
	for i := range ahead {
		if i*passes/len(ahead) == pass {
			ahead[i] = (p.cols + i) * p.stride * 2
		}
	}
	return ahead
}
