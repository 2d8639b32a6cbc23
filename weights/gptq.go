package weights

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/shunt/shunt/ops"
)

func (s *Scheme) parseGPTQ(q quantization) (err error) {
	format := cmp.Or(q.CheckpointFormat, q.Format, "gptq")
	if format != "gptq" && format != "gptq_v2" {
		return fmt.Errorf("checkpoint_format is %q, and shunt reads gptq and gptq_v2", format)
	}
	for _, pattern := range slices.Sorted(maps.Keys(q.Dynamic)) {
		if expression, excluded := strings.CutPrefix(pattern, "-:"); excluded {
			if err := addMatchers(&s.except, "re:"+expression); err != nil {
				return err
			}
		} else if len(q.Dynamic[pattern]) > 0 {
			return fmt.Errorf("dynamic gives %q settings of its own, and shunt reads only exclusions", pattern)
		}
	}
	s.form, err = gptqForm(q.Bits, q.GroupSize, q.Symmetric == nil || *q.Symmetric, format == "gptq")
	s.Packing.ActOrder = q.ActOrder && !q.StaticGroups && q.GroupSize != -1
	return cmp.Or(err, addMatchers(&s.only, slices.Concat(q.InBlock...)...))
}

func gptqForm(bits, group int, symmetric, zerosLess1 bool) (f form, err error) {
	f = form{layout: gptqLayout, zerosLess1: zerosLess1}
	f.Packing, err = integers(bits, group, !symmetric)
	return f, err
}

// gptqLayout is transposed, and packs weights along the columns and zero points along the rows.
func gptqLayout(f *finder) func() (ops.Matrix, error) {
	packing := f.scheme.Packing
	group, groups := f.wholeGroups()
	perWord := 32 / packing.Format.Bits()
	values, zeros := f.need(".qweight", words, f.Columns/perWord, f.Rows), f.need(".qzeros", words, groups, ceilDiv(f.Rows, perWord))
	scales := f.need(".scales", floats, groups, f.Rows)
	var groupOf Tensor
	if f.has(".g_idx") || packing.ActOrder {
		groupOf = f.need(".g_idx", words, f.Columns)
	}
	return func() (m ops.Matrix, err error) {
		m = ops.Matrix{
			Tensor: view(Transpose(view(values.Data, ops.I32, values.Shape...)).Host, ops.U8, f.Rows, 4*f.Columns/perWord),
			Format: packing.Format, Band: 1, Group: group, Scales: Transpose(asScales(scales)),
		}
		if m.Zeros, err = f.gptqZeros(zeros); err != nil {
			return m, err
		}
		if m.Format == ops.QuantInt8 {
			m.Tensor = lessHalfRange(m.Tensor)
		}
		if packing.ActOrder {
			return sortByGroup(m, groupOf)
		}
		for channel, index := range ops.Elems[int32](groupOf.Data) {
			if int(index) != channel/group {
				return m, fmt.Errorf("%s puts channel %d in group %d, and config.json does not ask for act-order", groupOf.Name, channel, index)
			}
		}
		return m, nil
	}
}

// gptqZeros returns the zero points of an ops.Matrix, which has none for symmetric 8 bits.
func (f *finder) gptqZeros(stored Tensor) (ops.Tensor, error) {
	bits, symmetric := f.scheme.Packing.Format.Bits(), !f.scheme.Packing.Zeros
	middle, mask := byte(1<<(bits-1)), byte(1<<bits-1)
	zeros := unpackColumns(view(stored.Data, ops.I32, stored.Shape...), f.Rows, naturalOrder(bits))
	for i, zero := range zeros.Host {
		if f.scheme.zerosLess1 && (!symmetric || zero != middle) { // Qwen3.5 names no format, and stores its 8 as 8
			zero = (zero + 1) & mask
		}
		if zeros.Host[i] = zero; symmetric && zero != middle {
			return zeros, fmt.Errorf("%s holds a zero point of %d, and config.json's sym implies %d", stored.Name, zero, middle)
		}
	}
	if bits == 8 && symmetric {
		return ops.Tensor{}, nil
	}
	return zeros, nil
}

// lessHalfRange turns unsigned bytes into the signed ones of ops.QuantInt8.
func lessHalfRange(unsigned ops.Tensor) ops.Tensor {
	signed := Host(ops.U8, unsigned.Shape...)
	for i, value := range unsigned.Host {
		signed.Host[i] = value - 128
	}
	return signed
}

// sortByGroup moves the columns of a matrix of integers so that those of each group are consecutive, and notes their Order.
func sortByGroup(m ops.Matrix, groupOf Tensor) (ops.Matrix, error) {
	m.Order = Host(ops.I32, m.K())
	order, members := ops.Elems[int32](m.Order.Host), make([]int, m.K()/m.Group)
	for channel, group := range ops.Elems[int32](groupOf.Data) {
		if group < 0 || int(group) >= len(members) || members[group] == m.Group {
			return m, fmt.Errorf("%s puts channel %d in group %d, and config.json implies %d groups of %d", groupOf.Name, channel, group, len(members), m.Group)
		}
		order[int(group)*m.Group+members[group]] = int32(channel)
		members[group]++
	}
	sorted := Host(ops.U8, m.Shape...)
	for row := range m.Rows() {
		src, dst := m.Tensor.At(row).Host, sorted.At(row).Host
		for column, channel := range order {
			if m.Format == ops.QuantInt8 {
				dst[column] = src[channel]
			} else {
				dst[column/2] |= src[channel/2] >> (channel % 2 * 4) & 15 << (column % 2 * 4)
			}
		}
	}
	m.Tensor = sorted
	return m, nil
}
