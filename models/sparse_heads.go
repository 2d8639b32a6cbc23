package models

import (
	"math"

	"github.com/shunt/shunt/ops"
)

// sparseHeads is grouped-query attention around an indexer's picks: the norms of queries and keys, and two caches of entries.
type sparseHeads struct {
	own          headCuts
	qNorm, kNorm *weight
	valueGain    *weight // only with an FP8 cache
	keys, values int     // the caches
}

// sparseHeads takes the block's output projection. MostRead is as in CacheSpec.
func (s scope) sparseHeads(own headCuts, out linear, mostRead int) sparseHeads {
	dim := s.model.HeadDim
	keys := own.keys.times(dim)
	h := sparseHeads{
		own: own, qNorm: s.norm("q_norm", dim), kNorm: s.norm("k_norm", dim),
		keys: s.entries(1, keys.count, mostRead), values: s.entries(1, keys.count, mostRead),
	}
	s.splitCache(h.keys, along(1, keys))
	s.splitCache(h.values, along(1, keys))
	if s.model.HasFP8Cache() {
		h.valueGain = s.ones(dim)
		s.scalesCache(scaledBlock{cache: h.keys, out: out, keyGains: []*weight{h.kNorm}, valueGains: []*weight{h.valueGain}})
	}
	return h
}

// prepare normalises and rotates queries and keys, and fills the caches. It returns the attention that reads them, without its
// picks and its output.
func (h sparseHeads) prepare(p *pass, qkv ops.Tensor) ops.SparseAttention {
	dim, heads, kvHeads := p.model.HeadDim, h.own.heads.count, h.own.keys.count
	keyFactor, _ := p.model.formats.cacheScales[h.keys].factors()
	op := ops.SparseAttention{
		Batch: p.Batch, Queries: qkv, Heads: heads, KVHeads: kvHeads, Scale: float32(1/math.Sqrt(float64(dim))) / keyFactor,
		Keys: ops.EntryCache{Tensor: p.caches[h.keys][0], Ratio: 1}, Values: p.caches[h.values][0],
	}
	p.add(
		p.normedAndRotated(ops.NormRoPE{In: qkv, Heads: heads, HeadDim: dim}, h.qNorm),
		p.normedAndRotated(ops.NormRoPE{In: qkv, First: heads * dim, Heads: kvHeads, HeadDim: dim, Cache: op.Keys.Tensor}, h.kNorm),
		ops.NormRoPE{Batch: p.Batch, In: qkv, First: (heads + kvHeads) * dim, Heads: kvHeads, HeadDim: dim, Weight: p.tensor(h.valueGain), Cache: op.Values},
	)
	return op
}

// normedAndRotated gives an operation an RMS norm and the model's RoPE.
func (p *pass) normedAndRotated(op ops.NormRoPE, w *weight) ops.NormRoPE {
	op.Batch, op.Norm, op.Weight, op.Eps, op.RoPE = p.Batch, ops.RMSNorm, p.tensor(w), p.model.arch.NormEps, ops.Rotation{Table: p.rope}
	return op
}
