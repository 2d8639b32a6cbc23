package models

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/shunt/shunt/models/internal/arch"
	"github.com/shunt/shunt/ops"
	"github.com/shunt/shunt/weights"
)

// loader finds a model's weights in one checkpoint, and reads them.
type loader struct {
	checkpoint  *weights.Checkpoint
	formats     formats
	experts     int
	upright     bool // stacked experts are not transposed here, though their family publishes them so
	names       arch.Names
	underOrBody bool
	factors     map[*weight]float32 // multiply some vectors
}

func (m *Model) newLoader(c *weights.Checkpoint) loader {
	l := loader{checkpoint: c, formats: m.formats, experts: m.Experts, names: m.arch.Names}
	l.underOrBody = c.Has(l.names.OrBody+".embed_tokens") || c.Has(l.names.OrBody+"."+l.names.Embedding)
	l.upright = len(m.moes) > 0 && (l.isUpright(m.moes[0].gateUp.weight) || l.isUpright(m.moes[0].down.weight))
	return l
}

// rename returns the name that this checkpoint has for a module.
func (l loader) rename(module string) string {
	if l.underOrBody {
		module = l.names.UnderOrBody(module)
	}
	has := func(module string) bool { return l.checkpoint.Has(strings.Replace(module, arch.ExpertNumber, "0", 1)) }
	if alias := l.names.Alias(module); alias != module && !has(module) && has(alias) {
		return alias
	}
	return module
}

// isUpright reports whether a weight's shape shows that it is not transposed. A square one cannot, but an expert's two
// matrices are never both square.
func (l loader) isUpright(w *weight) bool {
	p := l.parts(w)[0]
	t, _ := l.checkpoint.Tensor(p.Module)
	return p.ModuleRows != w.moduleColumns && slices.Equal(t.Shape, []int{l.experts, p.ModuleRows, w.moduleColumns})
}

// parts returns a weight's parts under the names that the checkpoint has for them.
func (l loader) parts(w *weight) []weights.Part {
	parts := slices.Clone(w.parts)
	if w.orParts != nil && l.checkpoint.Has(l.rename(w.orParts[0].Module)) {
		parts = slices.Clone(w.orParts)
	}
	for i, p := range parts {
		parts[i].Module = l.rename(p.Module)
	}
	return parts
}

// find returns the module that holds one part of a weight, for one expert if the weight has a copy for each.
func (l loader) find(w *weight, p weights.Part, expert int) (weights.Stored, error) {
	module := weights.Module{
		Name: strings.Replace(p.Module, arch.ExpertNumber, strconv.Itoa(expert), 1),
		Rows: p.ModuleRows, Columns: w.moduleColumns, Integers: w.experts > 0 || w.vocab > 0,
	}
	if w.moe != nil && !strings.Contains(p.Module, arch.ExpertNumber) {
		module.Stack, module.Entry, module.Transposed = l.experts, expert, w.storedTransposed && !l.upright
	}
	scheme := l.formats.scheme.For(l.names.InSchemes(module.Name)...)
	if w.float32 || module.Integers {
		scheme = weights.Scheme{}
	}
	stored, err := l.checkpoint.Find(module, scheme)
	switch {
	case err != nil || w.packing.Format == ops.Unquantized || w.rounded || l.formats.converts() || l.formats.inBlocks():
	case stored.Quantized && scheme.Packing != w.stored:
		err = fmt.Errorf("tensor %s is quantised in another way than the first expert of its layer, and shunt holds those alike", stored.Tensors[0].Name)
	case !stored.Quantized:
		err = fmt.Errorf("tensor %s is not quantised, and config.json's quantization_config does not list it as such", stored.Tensors[0].Name)
	}
	return stored, err
}

// load fills one copy of a weight.
func (l loader) load(b ops.Backend, w *weight, dst ops.Matrix, expert int) error {
	if w.made {
		return ops.Fill(b, dst.Tensor, bytes.NewReader(ops.Bytes(slices.Repeat([]float32{cmp.Or(l.factors[w], 1)}, w.rows()))))
	}
	return l.checkpoint.Guard(func() error {
		if w.transposeRows > 0 {
			return l.loadTransposed(b, w, dst.Tensor)
		}
		return l.loadParts(b, w, dst, expert)
	})
}

func (l loader) loadParts(b ops.Backend, w *weight, dst ops.Matrix, expert int) error {
	row, order := 0, []byte(nil)
	for _, p := range l.parts(w) {
		stored, err := l.find(w, p, expert)
		if err != nil {
			return err
		}
		src, err := w.convert(stored, p.Rows)
		if factor, ok := l.factors[w]; ok {
			for i := range ops.Elems[float32](src.Host) {
				ops.Elems[float32](src.Host)[i] *= factor
			}
		}
		fill := func(dst, src ops.Tensor, firstRow int) {
			if err == nil && src.Present() {
				err = ops.Fill(b, dst.View(firstRow*dst.Size()/dst.Dim(0), ops.U8, src.Size()), stored.Reader(src.Host))
			}
		}
		if err == nil && dst.Format == ops.QuantBlocks {
			err = fillBlocks(b, dst, row, p.Len(), stored, src.Tensor)
		} else {
			fill(dst.Tensor, src.Tensor, row)
		}
		fill(dst.Scales, src.Scales, row/max(dst.Band, 1))
		fill(dst.Zeros, src.Zeros, row)
		fill(dst.RowScales, src.RowScales, row)
		if order == nil {
			order = src.Order.Host
			fill(dst.Order, src.Order, 0)
		} else if err == nil && !bytes.Equal(order, src.Order.Host) {
			err = errors.New("its g_idx differs from that of another projection of the same input, and shunt multiplies those as one")
		}
		stored.Release()
		if err != nil {
			return fmt.Errorf("loading %s: %w", stored.Tensors[0].Name, err)
		}
		row += p.Len()
	}
	return nil
}

// loadTransposed gathers a weight in host memory first, since a run of rows may come from several parts.
func (l loader) loadTransposed(b ops.Backend, w *weight, dst ops.Tensor) error {
	gathered := w.allocate(weights.Host)
	if err := l.loadParts(nil, w, gathered, 0); err != nil {
		return err
	}
	runs := gathered.View(0, gathered.DType, w.rows()/w.transposeRows, w.transposeRows, w.columns)
	return ops.Fill(b, dst, bytes.NewReader(weights.Transpose(runs).Host))
}

// convert returns some rows of a module as the weight holds them.
func (w *weight) convert(stored weights.Stored, rows weights.Rows) (ops.Matrix, error) {
	if w.experts > 0 {
		return w.readHashTable(stored.Tensors[0])
	}
	if w.vocab > 0 {
		return spreadColumns(stored.Tensors[0].Int64(), w.vocab)
	}
	if w.float32 {
		values, err := stored.Tensors[0].Float32()
		if err != nil {
			return ops.Matrix{}, err
		}
		for i := range values {
			values[i] += w.offset
		}
		return ops.Matrix{Tensor: rows.Of(ops.Tensor{DType: ops.F32, Shape: stored.Tensors[0].Shape, Host: ops.Bytes(values)})}, nil
	}
	m, err := stored.Matrix()
	if err != nil {
		return ops.Matrix{}, err
	}
	if w.columns < w.moduleColumns {
		m = weights.Columns(m, w.firstColumn, w.columns)
	}
	if w.rounded && m.Format != ops.Unquantized {
		m, rows = weights.Packing{}.Convert(m, rows), weights.Whole("", rows.Len()).Rows
	}
	return w.packing.Convert(m, rows), nil
}
