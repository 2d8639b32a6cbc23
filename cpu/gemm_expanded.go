package cpu

import (
	"github.com/shunt/shunt/cpu/internal/kernel"
	"github.com/shunt/shunt/ops"
)

// fewIntegerRows is fewRows for weights that vectors multiply as integers, in a third of the instructions. Up to about so many
// rows, that takes fewer than expanding the weights does.
const fewIntegerRows = kernel.MatrixSide - 1

// expands reports whether so many rows meet quantised weights on a matrix unit (AMX), for which those are expanded to BF16.
// One row cannot afford that, so a deterministic GEMM never does it.
func (p *gemm) expands(rows int) bool {
	m, few := p.weight, fewRows
	if kernel.IsInteger(m.Format) {
		few = fewIntegerRows
	}
	if m.Format == ops.QuantInt8 && m.Zeros.Present() { // which Expand does not take
		return false
	}
	return m.Format != ops.Unquantized && rows > few && !p.deterministic && p.kernels.HasMatrix(m.stagedK)
}

// multiplyExpanded computes a product on the matrix unit, two panels at a time.
func (w *worker) multiplyExpanded(p *product) {
	const n, side = kernel.PanelRows, kernel.MatrixSide
	x, stride := w.stageDense(p.key, p.block, p.m)
	paired := ops.Elems[uint32](ops.Bytes(w.expanded.take(kernel.PairedLen(side, p.run.kDim))))
	sums := &ops.Elems[kernel.Square](ops.Bytes(w.b.take(side * side)))[0]
	for row := p.lo / n * n; row < p.hi; row += side {
		for half := 0; half < side/n && row+half*n < p.hi; half++ {
			panel := w.panels(p.m, p.run, p.slot, row+half*n, 1, 0)
			w.Expand(paired, half, &panel)
		}
		for first := 0; first < len(p.rows); first += side {
			rows := min(side, len(p.rows)-first)
			w.Tiles(sums, x[first*stride+p.run.channel:], rows, stride, paired, p.run.kDim)
			for i := range rows {
				p.put(first+i, row, sums[i][:])
			}
		}
	}
}
