package kernel

import (
	"math"
	"runtime"
	"slices"
	"testing"

	"github.com/shunt/shunt/ops"
)

var formats = []ops.Format{ops.QuantFP8, ops.QuantMXFP4, ops.QuantInt4, ops.QuantInt8}

func (s source) bytes(n int) []byte {
	b := make([]byte, n)
	for i := range b {
		b[i] = byte(s.Uint32())
	}
	return b
}

// panels returns count panels with a gap between them, as strong as any weights can be in the first.
func (s source) panels(format ops.Format, count, kDim, group int, zeros bool) *Panels {
	size := PanelRows * kDim * format.Bits() / 8
	p := &Panels{Format: format, K: kDim, Group: group, Count: count, Stride: size + lineBytes}
	p.Values, p.Scales = s.bytes(count*p.Stride), s.floats((kDim+group-1)/group*count*PanelRows)
	strongest := map[ops.Format]byte{ops.QuantFP8: 0x7e, ops.QuantMXFP4: 0x77, ops.QuantInt4: 0xff, ops.QuantInt8: 0x80}
	copy(p.Values, slices.Repeat([]byte{strongest[format]}, PanelRows*BlockK*format.Bits()/8))
	for i := 0; zeros && i < len(p.Scales); i++ {
		p.Zeros = append(p.Zeros, s.Uint32N(17))
	}
	return p
}

func multiplyPanels(s *Set, in []float32, p *Panels) []float32 {
	rows := len(in) / p.K
	x, y := make([]float32, rows*s.StagedLen(p.Format, p.K)), make([]float32, p.Count*rows*PanelRows+1)
	for r := range rows {
		s.Stage(x, r, rows, slices.Clone(in[r*p.K:][:p.K]), p.Format)
	}
	s.Panels(y, x, rows, p)
	return y
}

func largest(x []float32) float64 { return max(abs(slices.Max(x)), abs(slices.Min(x))) }

func TestPanelsMatchTheirTwins(t *testing.T) {
	eachSet(t, func(t *testing.T, s *Set, random source) {
		for _, format := range formats {
			for _, c := range []struct{ rows, count, kDim, group int }{{1, 1, 32, 32}, {2, 4, 96, 32}, {7, 3, 320, 128}, {35, 2, 128, 64}} {
				p, in := random.panels(format, c.count, c.kDim, c.group, format == ops.QuantInt4 && c.group > 32), random.floats(c.rows*c.kDim)
				for i, f := range in { // which some sets round to BF16
					in[i] = ops.ToBF16(f).Float32()
				}
				copy(in, slices.Repeat([]float32{-3}, BlockK)) // the largest sums that a block can give
				got, twin := multiplyPanels(s, in, p), multiplyPanels(portable, in, p)
				size := largest(twin)
				for i := range got {
					if !near(got[i], twin[i], 4*ulp*size) {
						t.Fatalf("%v, %+v: y[%d] = %v, the twin's %v", format, c, i, got[i], twin[i])
					}
				}
				for r := range c.rows {
					for i, alone := range multiplyPanels(s, in[r*c.kDim:][:c.kDim], p)[:c.count*PanelRows] {
						if got[(i/PanelRows*c.rows+r)*PanelRows+i%PanelRows] != alone {
							t.Fatalf("%v, %+v: row %d gives other bits alone", format, c, r)
						}
					}
				}
			}
		}
	})
}

func TestPanelsKeepZerosAndFaults(t *testing.T) {
	eachSet(t, func(t *testing.T, s *Set, random source) {
		for _, format := range formats {
			p, in := random.panels(format, 1, BlockK, BlockK, false), make([]float32, 4*BlockK)
			in[BlockK+5], in[2*BlockK+9], in[3*BlockK+31] = 1e-44, nan, -inf
			for i, y := range multiplyPanels(s, in, p)[:4*PanelRows] {
				if small, finite := abs(y) < 1e-30, abs(y) < math.MaxFloat32; i < 2*PanelRows && !small || i >= 2*PanelRows && finite {
					t.Fatalf("%v: row %d gives %v", format, i/PanelRows, y)
				}
			}
		}
	})
}

// checkExpansion holds each half of the paired operand to some weights, [PanelRows, K], and the other to what it had.
func checkExpansion(t *testing.T, s *Set, p *Panels, weights []float32) {
	t.Helper()
	const before = 0x3f80
	for half := range 2 {
		paired := slices.Repeat([]uint32{before<<16 | before}, PairedLen(MatrixSide, p.K))
		s.Expand(paired, half, p)
		for i, got := range ops.Elems[uint16](ops.Bytes(paired)) {
			row, k, want := i/2%MatrixSide, i/2/MatrixSide*2+i%2, float(before)
			if row/PanelRows == half {
				want = ops.ToBF16(weights[row%PanelRows*p.K+k]).Float32()
			}
			if float(got) != want {
				t.Fatalf("%v %v, half %d: weight %d of row %d is %v, want %v", p.Format, p.Type, half, k, row, float(got), want)
			}
		}
	}
}

func TestPanelsExpandExactly(t *testing.T) {
	eachSet(t, func(t *testing.T, s *Set, random source) {
		const kDim, group = 192, 64
		for _, format := range formats {
			if s.expand[format] == nil {
				continue
			}
			p := random.panels(format, 1, kDim, group, format == ops.QuantInt4)
			rows := ops.Tensor{DType: ops.U8, Shape: []int{PanelRows, kDim * format.Bits() / 8}}
			rows.Host = random.bytes(rows.Len())
			for i, code := range rows.Host {
				if format == ops.QuantFP8 && code&0x7f == 0x7f { // NaN
					rows.Host[i]--
				}
			}
			Repack(p.Values, rows.Host, format)
			m := ops.Matrix{Tensor: rows, Format: format, Band: 1, Group: group}
			m.Scales = ops.Tensor{DType: ops.F32, Shape: []int{PanelRows, kDim / group}, Host: make([]byte, 4*len(p.Scales))}
			if p.Zeros != nil {
				m.Zeros = ops.Tensor{DType: ops.U8, Shape: m.Scales.Shape, Host: make([]byte, len(p.Scales))}
			}
			for i, scale := range p.Scales {
				at := i%PanelRows*(kDim/group) + i/PanelRows
				p.Scales[i] = ops.ToF16(scale).Float32()
				ops.Elems[float32](m.Scales.Host)[at] = p.Scales[i]
				if p.Zeros != nil {
					m.Zeros.Host[at] = byte(p.Zeros[i])
				}
			}
			weights := make([]float32, PanelRows*kDim)
			for row := range PanelRows {
				m.Row(weights[row*kDim:][:kDim], row)
			}
			checkExpansion(t, s, p, weights)
		}
	})
}

func TestQuantizeMatchesItsTwin(t *testing.T) {
	eachSet(t, func(t *testing.T, s *Set, random source) {
		const blocks, stride = 50, quantizedLen + 1
		src, got, twin := random.floats(blocks*BlockK), make([]float32, blocks*stride), make([]float32, blocks*stride)
		copy(src, []float32{-127, 0.5, 1.5, -2.5, 126.5})
		s.quantize(got, stride, src)
		quantizeGo(twin, stride, src)
		if !slices.Equal(ops.Bytes(got), ops.Bytes(twin)) || !slices.Equal(asQuantized(got).values[:5], []int8{-127, 0, 2, -2, 126}) {
			t.Errorf("the first block is %v, the twin's %v", asQuantized(got), asQuantized(twin))
		}
	})
}

func TestEveryScaleWidens(t *testing.T) {
	eachSet(t, func(t *testing.T, s *Set, random source) {
		halves, floats := make([]uint16, 1<<16), make([]float32, 1<<16)
		for i := range halves {
			halves[i] = uint16(i)
		}
		s.WidenHalves(floats, halves)
		for i, got := range floats {
			if want := ops.Float16(i).Float32(); !near(got, want, 0) {
				t.Fatalf("%#04x widens to %v, want %v", i, got, want)
			}
		}
		bytes, words := random.bytes(64*PanelRows), make([]uint32, 64*PanelRows)
		s.WidenBytes(words, bytes, 23)
		for i, got := range words {
			if got != uint32(bytes[i])<<23 {
				t.Fatalf("%#02x widens to %#08x", bytes[i], got)
			}
		}
	})
}

func onMatrix(s *Set, in, w []uint16, kDim int) []float32 {
	rows, cols := len(in)/kDim, len(w)/kDim
	x, y := slices.Repeat([]uint32{math.MaxUint32}, PairedLen(rows, kDim)), make([]float32, rows*(cols+1))
	for r := range rows {
		Pair(x, r, rows, in[r*kDim:][:kDim])
	}
	ahead := Prefetch(w, 1)
	s.Matrix(y, cols+1, x, rows, w, cols, kDim, &ahead)
	return y
}

func eachMatrix(t *testing.T, test func(t *testing.T, s *Set, random source)) {
	eachSet(t, func(t *testing.T, s *Set, random source) {
		if s == portable {
			s = MatrixTwin()
		}
		if s.matrix != nil {
			test(t, s, random)
		}
	})
}

func TestMatrix(t *testing.T) {
	eachMatrix(t, func(t *testing.T, s *Set, random source) {
		const kDim = 96
		for _, rows := range []int{1, 3, 16, 17, MatrixSide} {
			for _, cols := range []int{1, 16, 19, MatrixSide} {
				x, w := random.halves(rows*kDim), random.halves(cols*kDim)
				got, twin := onMatrix(s, x, w, kDim), onMatrix(MatrixTwin(), x, w, kDim)
				for i := range got {
					r, c := i/(cols+1), i%(cols+1)
					var exact, size float64
					for k := 0; k < kDim && c < cols; k++ {
						term := float64(float(x[r*kDim+k])) * float64(float(w[c*kDim+k]))
						exact, size = exact+term, size+math.Abs(term)
					}
					if !near(got[i], float32(exact), 2*ulp*size) || !near(got[i], twin[i], 2*ulp*size) {
						t.Fatalf("%d by %d: y[%d, %d] = %v, the twin's %v, exactly %v", rows, cols, r, c, got[i], twin[i], exact)
					}
					if c < cols && got[i] != onMatrix(s, x[r*kDim:][:kDim], w[c*kDim:][:kDim], kDim)[0] {
						t.Fatalf("%d by %d: y[%d, %d] has other bits alone", rows, cols, r, c)
					}
				}
			}
		}
	})
}

// Tiles has the operands of Matrix the other way round, so it must give the same sums.
func TestTilesTransposeMatrix(t *testing.T) {
	eachMatrix(t, func(t *testing.T, s *Set, random source) {
		const kDim, stride = 96, 128
		w, paired := random.halves(MatrixSide*kDim), make([]uint32, PairedLen(MatrixSide, kDim))
		for c := range MatrixSide {
			Pair(paired, c, MatrixSide, w[c*kDim:][:kDim])
		}
		for _, rows := range []int{1, 16, 19, MatrixSide} {
			x, sums := random.halves(rows*stride), new(Square)
			s.Tiles(sums, x, rows, stride, paired, kDim)
			for r := range rows {
				if want := onMatrix(s, x[r*stride:][:kDim], w, kDim)[:MatrixSide]; !slices.Equal(sums[r][:], want) {
					t.Fatalf("row %d of %d is %v, want %v", r, rows, sums[r], want)
				}
			}
		}
	})
}

// A collection signals every running thread, and moves stacks.
func TestMatrixOutlastsSignals(t *testing.T) {
	eachMatrix(t, func(t *testing.T, s *Set, random source) {
		const kDim = 1024
		x, w := random.halves(2*kDim), random.halves(MatrixSide*kDim)
		want, done := onMatrix(s, x, w, kDim), make(chan struct{})
		go func() {
			for range 30 {
				runtime.GC()
			}
			close(done)
		}()
		for running := true; running; runtime.Gosched() {
			select {
			case <-done:
				running = false
			default:
			}
			if got := onMatrix(s, x, w, kDim); !slices.Equal(got, want) {
				t.Fatalf("got %v, and before that %v", got, want)
			}
		}
	})
}
