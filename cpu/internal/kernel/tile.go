package kernel

// Ahead tells Product what to prefetch: while it reads the first of TileCols weight rows, the memory this
// many bytes further on. The addresses need not be valid.
type Ahead [TileCols]int

// PackedLen returns the floats that one row of the given depth takes in a packed tile.
func (s *Set) PackedLen(depth int) int {
	step := 2 * s.lanes
	return (depth + step - 1) &^ (step - 1)
}

// Pack makes src one of the rows of a tile for Product.
//
// A vector of BF16 weights becomes two of float32 by a shift and a mask, which part the even elements from
// the odd. The tile matches that: [steps, rows, 2, lanes], the evens of a step before its odds, zero-padded.
func (s *Set) Pack(tile []float32, row, rows int, src []uint16) {
	step := 2 * s.lanes
	whole := len(src) &^ (step - 1)
	dst := tile[row*step : rows*s.PackedLen(len(src))]
	s.pack(dst, rows*step, src[:whole])
	if whole < len(src) {
		last := dst[whole*rows:][:step]
		clear(last)
		packStep(last, src[whole:])
	}
}

// Product adds to y[r, c] the dot product of row r of a packed tile x and row c of w.
// The depth is a multiple of 8, and cols a positive multiple of TileCols. Strides count elements.
func (s *Set) Product(y []float32, yStride int, x []float32, rows int, w []uint16, wStride, cols, depth int, ahead *Ahead) {
	_, _, _ = y[(rows-1)*yStride+cols-1], x[rows*s.PackedLen(depth)-1], w[(cols-1)*wStride+depth-1]
	s.product[rows-1](y, yStride, x, w, wStride, cols, depth, ahead)
}

// Blend adds p[r, j] * v[j] to y[r] for each j below count, in order.
// The rows of y and v are dense and have a multiple of MaxLanes channels; count is positive.
func (s *Set) Blend(y []float32, rows, channels int, p []float32, pStride int, v []uint16, count int) {
	_, _, _ = y[rows*channels-1], p[(rows-1)*pStride+count-1], v[count*channels-1]
	s.blend[rows-1](y, channels, p, pStride, v, count)
}
