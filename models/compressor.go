package models

import (
	"github.com/shunt/shunt/models/internal/arch"
	"github.com/shunt/shunt/ops"
	"github.com/shunt/shunt/weights"
)

// pool makes one entry of a cache of each group of tokens.
//
// The tokens of a group that is not yet whole wait in a Window cache, and not in a state. So they are shared with a prefix, and
// cut back after a wrong draft, as any keys are.
type pool struct {
	projected buffer // a token's values and then, if there are any, its gates
	recent    int    // the cache
}

// pool takes the width of the projected rows, a window that holds a group, and the series of ops.Compress.
func (s scope) pool(width, window, series int) pool {
	return pool{
		s.buffer("pooled rows", ops.BF16, width),
		s.cache(CacheSpec{
			Kind: Window, Window: window, MostRead: series, // a group is read once, when it ends
			Tensors: []TensorSpec{{ops.BF16, []int{ops.PageSize, width}}},
		}),
	}
}

// record keeps the projected rows, and completes an operation that pools them.
func (l pool) record(p *pass, op ops.Compress) {
	dim := op.Out.Dim(2)
	op.Batch, op.WindowBatch, op.Recent = p.Batch, p.WindowBatch, p.caches[l.recent][0]
	p.add(ops.NormRoPE{Batch: p.WindowBatch, In: p.buffer(l.projected), Heads: l.projected.width / dim, HeadDim: dim, Cache: op.Recent}, op)
}

// compressor is DeepSeek-V4's, whose pool has gates and a norm.
type compressor struct {
	pool           pool
	valuesAndGates linear
	bias, norm     *weight
}

func (s scope) compressor(d arch.CompressedAttention, dim int) *compressor {
	s, width := s.in("compressor"), d.Series()*dim
	c := &compressor{
		pool:           s.pool(2*width, d.Window, d.Series()),
		valuesAndGates: s.unquantisedLinear(s.model.Hidden, false, weights.Whole("wkv", width), weights.Whole("wgate", width)),
		bias:           s.matrix(width, weights.Whole("ape", d.Ratio)), norm: s.norm("norm", dim),
	}
	c.bias.float32 = true
	return c
}

func (c *compressor) record(p *pass, rotation ops.Rotation, out ops.EntryCache) {
	p.project(c.valuesAndGates, p.normed, ops.Store, p.buffer(c.pool.projected))
	c.pool.record(p, ops.Compress{Bias: p.tensor(c.bias), Norm: p.tensor(c.norm), Eps: p.model.arch.NormEps, RoPE: rotation, Out: out})
}
