package cpu

import (
	"github.com/shunt/shunt/cpu/internal/kernel"
	"github.com/shunt/shunt/ops"
)

// streams is the number of places from which a thread reads weights at a time. A core fetches a few long streams
// ahead by itself, and much faster than it does one, with or without prefetch instructions.
const streams = kernel.TileCols

// panel returns a part of the panel that starts at a row of a slot. If too few rows are left for one, it is made
// in the worker's memory, and lasts until the next call.
func (w *worker) panel(p *part, slot, row int) []byte {
	data, size := p.from(slot, row), kernel.PanelRows*p.rowSize
	if row+kernel.PanelRows <= p.rows {
		return data[:size]
	}
	loose := resize(&w.loose, 2*size)
	clear(loose[copy(loose, data[:(p.rows-row)*p.rowSize]):size])
	p.repack(loose[size:], loose[:size])
	return loose[size:]
}

// panels returns count panels of a run, the first from one of its rows and each of the others gap rows after the last.
// They last until the next call.
func (w *worker) panels(m *matrix, r *run, slot, row, count, gap int) kernel.Panels {
	p := kernel.Panels{Format: m.encoding(), Type: r.kind, K: r.kDim, Group: m.Group, Count: count, Stride: gap * r.values.rowSize}
	if m.Format != ops.QuantBlocks {
		w.widenScales(&p, m, slot, row, gap)
	}
	p.Values = w.panel(&r.values, slot, row)[:(count-1)*p.Stride+kernel.PanelRows*r.values.rowSize]
	return p
}

// product is a block's GEMM with rows lo to hi-1 of a run, each of which gives a column of y.
type product struct {
	y       []float32
	yStride int
	key     packKey
	block
	m      *matrix
	run    *run
	lo, hi int
}

// put stores the sums of one input with the run's rows from one on, as far as those are wanted.
func (p *product) put(input, row int, sums []float32) {
	from, to := max(row, p.lo), min(row+len(sums), p.hi)
	copy(p.y[input*p.yStride+from-p.lo:], sums[from-row:to-row])
}

// putPanel does that for every input's sums with a panel, [inputs, kernel.PanelRows].
func (p *product) putPanel(row int, sums []float32) {
	const n = kernel.PanelRows
	for i := range p.rows {
		if row < p.lo || row+n > p.hi {
			p.put(i, row, rowOf(sums, i, n))
			continue
		}
		whole := [n]float32(sums[i*n:]) // moved with no call
		*(*[n]float32)(p.y[i*p.yStride+row-p.lo:]) = whole
	}
}

// multiplyQuantized sets y to the GEMM of a block and weight rows lo to hi-1, on the matrix unit if it is to expand them.
func (w *worker) multiplyQuantized(y []float32, yStride int, key packKey, b block, m *matrix, lo, hi int, expand bool) {
	for i := range m.runs {
		r := &m.runs[i]
		from, to := max(lo, r.first), min(hi, r.first+r.values.rows)
		if from >= to {
			continue
		}
		switch p := (product{y[from-lo:], yStride, key, b, m, r, from - r.first, to - r.first}); {
		case r.values.repack == nil:
			w.multiplyFloats(&p)
		case expand:
			w.multiplyExpanded(&p)
		default:
			w.multiplyPanels(&p)
		}
	}
	if m.RowScales.Present() {
		for i := range b.rows {
			w.Multiply(y[i*yStride:], rowOf(f32s(m.RowScales), b.slot, m.rows)[lo:hi])
		}
	}
}

// multiplyPanels computes a product with the vector kernels.
func (w *worker) multiplyPanels(p *product) {
	const n = kernel.PanelRows
	rows := len(p.rows)
	x := w.stage(p.key, p.block, p.m)[rows*w.StagedLen(p.m.encoding(), p.run.channel):]
	multiply := func(row, count, gap int) {
		panels, sums := w.panels(p.m, p.run, p.slot, row, count, gap), w.b.take(count*rows*n)
		clear(sums)
		w.Panels(sums, x, rows, &panels)
		for ; len(sums) > 0; row, sums = row+gap, sums[rows*n:] {
			p.putPanel(row, sums[:rows*n])
		}
	}
	first, end := p.lo/n*n, min(roundUp(p.hi, n), p.run.values.rows/n*n)
	if p.m.Format == ops.QuantBlocks {
		// Blocks of 256 channels are so long that taking turns among streams halves the speed on Zen 4. So there is one.
		most := ceilDiv(blockRows, rows) // panels whose sums stay in the first-level cache
		for row := first; row < end; row += most * n {
			multiply(row, min(most, (end-row)/n), n)
		}
	} else {
		gap := roundUp(ceilDiv(end-first, streams), n)
		for row := first; row < first+gap; row += n {
			multiply(row, ceilDiv(end-row, gap), gap)
		}
	}
	if end < p.hi {
		multiply(end, 1, 0)
	}
}

// widenScales gives panels their scales and zeros.
func (w *worker) widenScales(p *kernel.Panels, m *matrix, slot, row, gap int) {
	size := m.groups * kernel.PanelRows
	p.Scales = w.c.take(p.Count * size)
	if m.Zeros.Present() {
		p.Zeros = resize(&w.zeros, p.Count*size)
	}
	for i := range p.Count {
		dst, row := rowOf(p.Scales, i, size), row+i*gap
		switch dtype := m.Scales.DType; {
		case m.Format == ops.QuantNVFP4:
			w.widenFP8(dst, w.panel(&m.scales, slot, row))
		case dtype == ops.F32:
			m.spreadScales(dst, slot, row)
		case dtype == ops.F16:
			w.WidenHalves(dst, ops.Elems[uint16](w.panel(&m.scales, slot, row)))
		case dtype == ops.BF16:
			w.Widen(dst, ops.Elems[uint16](w.panel(&m.scales, slot, row)))
		default:
			const exponentShift = 23 // the byte e stands for 2^(e-127), which as a float32 is [ 0 | e | 23 zeros ]
			w.WidenBytes(ops.Elems[uint32](ops.Bytes(dst)), w.panel(&m.scales, slot, row), exponentShift)
		}
		if p.Zeros != nil {
			w.WidenBytes(rowOf(p.Zeros, i, size), w.panel(&m.zeros, slot, row), 0)
		}
	}
}

// spreadScales gives each row of an FP8 panel the scales of its band.
func (m *matrix) spreadScales(dst []float32, slot, row int) {
	bands := ceilDiv(m.rows, m.Band)
	for r := range kernel.PanelRows {
		for g, scale := range rowOf(f32s(m.Scales), slot*bands+min((row+r)/m.Band, bands-1), m.groups) {
			dst[g*kernel.PanelRows+r] = scale
		}
	}
}
