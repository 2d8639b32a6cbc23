package cpu

import (
	"fmt"

	"github.com/shunt/shunt/cpu/internal/kernel"
	"github.com/shunt/shunt/ops"
)

// findRuns describes a matrix of GGML's blocks. Its inputs are padded to the largest of those, which the others divide.
func (m *matrix) findRuns() error {
	largest, first := 1, 0
	for _, r := range m.Blocks.Runs {
		largest = max(largest, r.Type.Weights())
	}
	m.lead = m.Blocks.FirstColumn % largest
	m.stagedK = roundUp(m.lead+m.kDim, largest)
	slotSize := m.rows * m.Dim(-1)
	for _, r := range m.Blocks.Runs {
		if r.Rows == 0 {
			continue
		}
		kind, offset, rowSize := m.Blocks.Find(first)
		if offset+r.Rows*rowSize > slotSize {
			return fmt.Errorf("weights are %v: that is too small for the blocks %+v", m.Tensor, m.Blocks)
		}
		values, block := part{m.Host[min(offset, len(m.Host)):], slotSize, r.Rows, rowSize, nil}, kind.Weights()
		if block > 1 {
			values.repack = func(dst, src []byte) { kernel.RepackBlocks(dst, src, kind) }
		}
		m.runs = append(m.runs, run{values, kind, first, m.lead / block * block, rowSize / kind.Size(block) * block})
		first += r.Rows
	}
	if first != m.rows {
		return fmt.Errorf("weights are %v: their runs of blocks have %d rows", m.Tensor, first)
	}
	return nil
}

// multiplyFloats computes the product of a run of floats, which a file may have stacked with quantised ones. It copies
// a panel at a time, as BF16.
func (w *worker) multiplyFloats(p *product) {
	kDim, kind := p.m.kDim, p.run.kind
	x, decoded, sums := w.pack(p.key, p.rows, kDim), resize(&w.decoded, panelCols*kDim), w.expanded.take(len(p.rows)*panelCols)
	for row := p.lo; row < p.hi; row += panelCols {
		cols := min(panelCols, p.hi-row)
		if src := p.run.values.from(p.slot, row); kind == ops.BlockBF16 {
			copy(ops.Bytes(decoded[:cols*kDim]), src)
		} else {
			wide := w.c.take(cols * kDim)
			kind.Decode(wide, src)
			w.Narrow(decoded, wide)
		}
		w.multiplyBF16(sums, panelCols, x, len(p.rows), panel{decoded, cols, kDim}, nil)
		for i := range p.rows {
			p.put(i, row, rowOf(sums, i, panelCols))
		}
	}
}
