package models

import "github.com/shunt/shunt/ops"

// weight is a tensor of the model: one or more tensors of the checkpoint, stacked along their first axis.
// Matrices are held as BF16, and vectors as F32.
type weight struct {
	parts   []part
	columns int // 0 for a vector
	// perExpert adds a first axis for a rank's slots. Either the parts' names hold expertNumber, or the
	// checkpoint's tensors have a first axis for all experts.
	perExpert bool

	mean, deviation float32 // of a random stand-in
}

type part struct {
	name string
	rows int
}

const expertNumber = "{expert}"

// Random weights route evenly only if each token's own embedding dominates the residual stream.
const (
	embeddingDeviation    = 1
	attentionOutDeviation = 0.002
	defaultDeviation      = 0.02
)

func (w *weight) rows() int {
	n := 0
	for _, p := range w.parts {
		n += p.rows
	}
	return n
}

// shape returns that of the given number of rows.
func (w *weight) shape(rows int) []int {
	if w.columns == 0 {
		return []int{rows}
	}
	return []int{rows, w.columns}
}

func (w *weight) allocate(a *ops.Arena, slots int) ops.Tensor {
	dtype, shape := ops.BF16, w.shape(w.rows())
	if w.columns == 0 {
		dtype = ops.F32
	}
	if w.perExpert {
		shape = append([]int{slots}, shape...)
	}
	return a.New(dtype, shape...)
}

// scope declares a model's weights under a prefix of the checkpoint's names.
type scope struct {
	model  *Model
	prefix string
}

func (s scope) in(name string) scope { return scope{s.model, s.prefix + name + "."} }

func (s scope) matrix(columns int, parts ...part) *weight {
	w := &weight{columns: columns, deviation: defaultDeviation}
	for _, p := range parts {
		w.parts = append(w.parts, part{s.prefix + p.name, p.rows})
	}
	s.model.weights = append(s.model.weights, w)
	return w
}

func (s scope) norm(name string, size int) *weight {
	w := s.matrix(0, part{name + ".weight", size})
	w.mean = 1
	return w
}

// linear is one or more of the checkpoint's projections of the same input, run as one.
type linear struct {
	weight, bias *weight // bias may be nil
}

func (s scope) linear(inputs int, bias bool, projections ...part) linear {
	suffixed := func(suffix string) (parts []part) {
		for _, p := range projections {
			parts = append(parts, part{p.name + suffix, p.rows})
		}
		return parts
	}
	l := linear{weight: s.matrix(inputs, suffixed(".weight")...)}
	if bias {
		l.bias = s.matrix(0, suffixed(".bias")...)
	}
	return l
}
