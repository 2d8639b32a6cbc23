package models

import (
	"cmp"
	"slices"

	"github.com/shunt/shunt/ops"
	"github.com/shunt/shunt/weights"
)

// weight is a tensor of the model: rows of one or more modules of the checkpoint, stacked.
type weight struct {
	parts      []weights.Part
	orParts    []weights.Part // the same rows, as other checkpoints of the family name them
	columns    int            // 0 for a vector
	float32    bool           // it is held as F32, as every vector is; other matrices as packing says
	experts    int            // unless 0, it is a hash table: I32 ids of so many experts
	vocab      int            // unless 0, it is a draft model's d2t, held as a column for each of so many tokens
	packing    weights.Packing
	stored     weights.Packing // of all its modules in the checkpoint, if it stays quantised
	onHost     bool            // it is a table of which a token reads a few rows, and stays in host memory
	checkpoint string          // the folder of the draft model whose weight it is, if any
	rounded    bool            // it is a quantised copy of another weight
	made       bool            // no checkpoint holds it: it is a vector of ones

	firstColumn, moduleColumns int // in an attention group it may hold only some of the modules' columns

	// moe, if set, adds a first axis for a rank's slots in that block. Either the parts' names hold arch.ExpertNumber, or
	// the checkpoint's tensors have a first axis for all experts.
	moe *moe

	storedTransposed bool    // as in weights.Module
	transposeRows    int     // unless 0, each run of so many rows is transposed as it loads
	offset           float32 // is added to a vector as it loads

	seed            uint64
	mean, deviation float32 // of a random stand-in
}

func (w *weight) rows() int {
	n := 0
	for _, p := range w.parts {
		n += p.Len()
	}
	return n
}

// allocate takes the number of slots as a first axis, if there is to be one.
func (w *weight) allocate(alloc func(ops.DType, ...int) ops.Tensor, slots ...int) ops.Matrix {
	shape := slices.Concat(slots, []int{w.rows()})
	if w.columns > 0 {
		shape = append(shape, w.columns)
	}
	if w.vocab > 0 {
		return ops.Matrix{Tensor: alloc(ops.I32, w.vocab)}
	}
	if w.experts > 0 {
		return ops.Matrix{Tensor: alloc(ops.I32, shape...)}
	}
	if w.float32 {
		return ops.Matrix{Tensor: alloc(ops.F32, shape...)}
	}
	return w.packing.New(alloc, shape...)
}

// fit returns a packing as this weight can take it, which may be not at all.
func (w *weight) fit(p weights.Packing) weights.Packing {
	if p.Format == ops.Unquantized || w.columns <= 0 || w.columns%32 != 0 || p.ActOrder && w.columns < w.moduleColumns {
		return weights.Packing{}
	}
	// Each of its blocks of scales must lie within one of the module's.
	var fits bool
	if group := cmp.Or(p.Group, w.moduleColumns); p.Format == ops.QuantFP8 {
		into := w.firstColumn % ops.ScaleBlock
		fits, p.Group = p.Group == 0 || into == 0 || into+w.columns <= ops.ScaleBlock, ops.ScaleBlock
	} else {
		p.Group = weights.SharedGroup(group, w.firstColumn, w.columns)
		fits = w.moduleColumns%group == 0 && (p.Group%32 == 0 || p.Format == ops.QuantNVFP4 && p.Group == group)
	}
	if !fits {
		return weights.Packing{}
	}
	// A band is the rows that share a scale. None may cross from one run of rows to the next.
	for i, part := range w.parts {
		edges := part.First
		if part.Repeats > 1 || i < len(w.parts)-1 {
			edges |= part.Count | part.Stride
		}
		for edges%p.Band != 0 {
			p.Band /= 2
		}
	}
	return p
}
