package models

import (
	"strings"

	"github.com/shunt/shunt/models/internal/arch"
	"github.com/shunt/shunt/ops"
	"github.com/shunt/shunt/weights"
)

// linear is one or more of the checkpoint's projections of the same input, run as one GEMM.
type linear struct {
	weight, bias *weight // bias may be nil
	copies       int     // if above 1, the ranks of an attention group that add this same output to the residual
	gain         float32 // unless 0, it multiplies what is added to the residual
	cast         buffer  // for its input in FP8, if the weight casts its rows
}

// unquantisedLinear declares one that stays BF16: it is small, and much hangs on it.
func (s scope) unquantisedLinear(inputs int, bias bool, projections ...weights.Part) linear {
	l := linear{weight: s.matrix(inputs, projections...)}
	if bias {
		l.bias = s.bias(".bias", projections...)
	}
	return l
}

func (s scope) linear(inputs int, bias bool, projections ...weights.Part) linear {
	return s.quantise(s.unquantisedLinear(inputs, bias, projections...))
}

// output declares a projection to the residual stream. Within an attention group it is row-parallel: it takes this
// rank's channels to its part of a sum over the ranks.
func (s scope) output(name string, inputs cut, bias bool) linear {
	l := s.unquantisedLinear(inputs.count, bias, weights.Whole(name, s.model.Hidden))
	l.weight.firstColumn, l.weight.moduleColumns = inputs.first, inputs.total
	return s.quantise(l)
}

// mixerOutput is output for a block that mixes tokens.
func (s scope) mixerOutput(name string, inputs cut, bias bool) linear {
	l := s.output(name, inputs, bias)
	l.weight.deviation = faintDeviation
	return l
}

// quantise keeps a linear quantised if all its projections are stored so, and alike. Otherwise it gives it the conversion that
// the user asked for.
func (s scope) quantise(l linear) linear {
	f, packing := s.model.formats, weights.Packing{}
	if w := l.weight; f.inBlocks() {
		w.packing = f.scheme.BlockPacking(w.parts, w.firstColumn, w.columns)
		return l
	}
	for i, p := range l.weight.parts {
		names := s.model.arch.Names.InSchemes(strings.Replace(p.Module, arch.ExpertNumber, "0", 1))
		scheme := f.scheme.For(names...)
		if !scheme.Packs(names...) || f.plain[p.Module] || i > 0 && scheme.Packing != packing {
			packing = f.conversion
			break
		}
		packing = scheme.Packing
	}
	l.weight.stored = packing
	l.weight.packing = l.weight.fit(packing)
	if l.weight.packing.CastsRows() {
		l.cast = s.buffer("cast", ops.U8, ops.CastBytes(l.weight.columns))
	} else if l.weight.packing.ActOrder {
		l.cast = s.buffer("cast", ops.BF16, l.weight.columns)
	}
	return l
}

// keepBF16Rows has an FP8 linear take its input as it is. A cast would change which tokens an indexer picks.
func (l linear) keepBF16Rows() { l.weight.packing.WeightOnly = l.weight.packing.Format == ops.QuantFP8 }
