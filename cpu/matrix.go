package cpu

import (
	"errors"
	"fmt"
	"slices"

	"github.com/shunt/shunt/cpu/internal/kernel"
	"github.com/shunt/shunt/ops"
)

// matrix is an ops.Matrix whose shape the kernels can take.
//
// Once a quantised one is repacked, it lies in the panels that ops.PanelRows describes.
type matrix struct {
	ops.Matrix
	rows, kDim, groups int
	runs               []run
	scales, zeros      part

	// Inputs are staged after so many zeros, and padded to stagedK, since a rank's columns may start and end within GGML's blocks.
	lead, stagedK int
}

// run is consecutive rows of a quantised matrix that one kernel reads. Only GGML's blocks have more than one.
type run struct {
	values        part
	kind          ops.BlockType
	first         int // of the matrix's rows
	channel, kDim int // the first of the staged channels that it meets, and their number
}

// part is one of a quantised matrix's tensors, or a run's bytes of it.
type part struct {
	data                    []byte
	slotSize, rows, rowSize int
	repack                  func(dst, src []byte) // nil if it is not in panels
}

// from returns the bytes from a row of a slot on.
func (p *part) from(slot, row int) []byte { return p.data[slot*p.slotSize+row*p.rowSize:] }

func newMatrix(from ops.Matrix) (*matrix, error) {
	m := &matrix{Matrix: from, rows: from.Rows(), kDim: from.K(), stagedK: from.K()}
	if m.Format == ops.Unquantized || m.Format == ops.QuantBlocks {
		if m.Format == ops.Unquantized && m.DType != ops.BF16 || m.kDim%8 != 0 {
			return nil, fmt.Errorf("weights are %v: a GEMM needs bf16 and a K that is a multiple of 8", m.Tensor)
		}
		if m.Format == ops.QuantBlocks {
			return m, m.findRuns()
		}
		return m, nil
	}
	if err := m.checkQuantized(); err != nil {
		return nil, fmt.Errorf("%v weights are %v, with scales %v for blocks of %d by %d: %w", m.Format, m.Tensor, m.Scales, m.Band, m.Group, err)
	}
	partOf := func(t ops.Tensor, repack func(dst, src []byte)) part {
		rowSize := t.Dim(-1) * t.DType.Size()
		return part{t.Host, m.rows * rowSize, m.rows, rowSize, repack}
	}
	interleaved := func(t ops.Tensor) part {
		return partOf(t, func(dst, src []byte) { kernel.Interleave(dst, src, t.DType.Size()) })
	}
	m.groups = ceilDiv(m.kDim, m.Group)
	m.runs = []run{{values: partOf(m.Tensor, func(dst, src []byte) { kernel.Repack(dst, src, m.Format) }), kDim: m.kDim}}
	if m.Format != ops.QuantFP8 {
		m.scales = interleaved(m.Scales)
	}
	if m.Zeros.Present() {
		m.zeros = interleaved(m.Zeros)
	}
	return m, nil
}

var scaleTypes = map[ops.Format][]ops.DType{
	ops.QuantFP8: {ops.F32}, ops.QuantMXFP4: {ops.U8}, ops.QuantInt4: {ops.F16, ops.BF16}, ops.QuantInt8: {ops.F16, ops.BF16},
	ops.QuantNVFP4: {ops.U8}, ops.QuantMXFP8: {ops.U8},
}

func (m *matrix) checkQuantized() error {
	switch nvfp4 := m.Format == ops.QuantNVFP4; {
	case nvfp4 && (m.Group != ops.NVFP4Group || m.RowScales.Size() != 4*m.slots()*m.rows):
		return errors.New("the group must be 16, and each row needs an F32 scale too")
	case m.Group <= 0 || m.Group%kernel.BlockK != 0 && !nvfp4 || m.kDim%kernel.BlockK != 0:
		return errors.New("the group and K must be multiples of 32")
	case m.Band <= 0 || m.Band > 1 && m.Format != ops.QuantFP8:
		return errors.New("each row needs its own scales")
	case !slices.Contains(scaleTypes[m.Format], m.Scales.DType):
		return fmt.Errorf("the scales must be one of %v", scaleTypes[m.Format])
	case m.Scales.Len() != m.slots()*ceilDiv(m.rows, m.Band)*ceilDiv(m.kDim, m.Group):
		return errors.New("each block needs one scale")
	case m.Order.Present() && (!kernel.IsInteger(m.Format) || m.Order.Size() != 4*m.slots()*m.kDim):
		return errors.New("only integers have an order, an I32 for each column")
	case m.Zeros.Present() && (!kernel.IsInteger(m.Format) || m.Zeros.Size() != m.Scales.Len()):
		return errors.New("only integers have zeros, a byte for each scale")
	}
	return nil
}

// encoding returns the format whose kernels read the matrix's values.
func (m *matrix) encoding() ops.Format {
	switch m.Format {
	case ops.QuantNVFP4:
		return ops.QuantMXFP4
	case ops.QuantMXFP8:
		return ops.QuantFP8
	}
	return m.Format
}

func (m *matrix) slots() int { return m.Len() / (m.rows * m.Dim(-1)) }

func (b *Backend) repack(op ops.Repack) (func(), error) {
	m, err := newMatrix(op.Matrix)
	if err != nil {
		return nil, err
	}
	parts := []part{m.scales, m.zeros}
	for _, r := range m.runs {
		parts = append(parts, r.values)
	}
	parts = slices.DeleteFunc(parts, func(p part) bool { return p.repack == nil })
	return func() {
		for _, p := range parts {
			panels := p.rows / kernel.PanelRows
			b.pool.share(jobFunc(func(w *worker, lo, hi int) {
				for unit := lo; unit < hi; unit++ {
					panel := p.from(unit/panels, unit%panels*kernel.PanelRows)[:kernel.PanelRows*p.rowSize]
					w.loose = append(w.loose[:0], panel...)
					p.repack(panel, w.loose)
				}
			}), m.slots()*panels)
		}
	}, nil
}
