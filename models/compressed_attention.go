package models

import (
	"math"

	"github.com/shunt/shunt/models/internal/arch"
	"github.com/shunt/shunt/ops"
	"github.com/shunt/shunt/weights"
)

// compressedAttention is DeepSeek-V4's. The ranks of an attention group divide its groups of heads, and each keeps all of its caches.
type compressedAttention struct {
	arch.CompressedAttention
	heads, rope int

	queryDown, query, key     linear
	queryNorm, keyNorm, sinks *weight
	outDown                   []linear // by group
	outUp                     linear

	compressor, indexCompressor *compressor // each optional
	indexer                     *indexer    // optional

	lowQuery, normedQuery, queries, keys, attended buffer
	lowByGroup, lowOut                             buffer
	recent, entries                                int // the caches
}

func (s scope) compressedAttention(d arch.CompressedAttention) *compressedAttention {
	m, s := s.model, s.in("attn")
	m.limit.lower(d.Groups, "groups of heads")
	groups := m.place.cut(d.Groups)
	heads := groups.times(m.Heads / d.Groups)
	a := &compressedAttention{
		CompressedAttention: d, heads: heads.count, rope: s.ropeTable(d.RoPE),
		queryDown: s.linear(m.Hidden, false, weights.Whole("wq_a", d.QueryRank)), queryNorm: s.norm("q_norm", d.QueryRank),
		query: s.linear(d.QueryRank, false, heads.of(weights.Whole("wq_b", m.Heads*m.HeadDim))),
		key:   s.linear(m.Hidden, false, weights.Whole("wkv", m.HeadDim)), keyNorm: s.norm("kv_norm", m.HeadDim),
		sinks: s.vector(heads.of(weights.Whole("attn_sink", m.Heads))),

		lowQuery: s.buffer("low query", ops.F32, d.QueryRank), normedQuery: s.buffer("normed query", ops.BF16, d.QueryRank),
		queries: s.buffer("projected", ops.BF16, heads.count*m.HeadDim), keys: s.buffer("latent", ops.BF16, m.HeadDim),
		attended:   s.buffer("mixed", ops.BF16, heads.count*m.HeadDim),
		lowByGroup: s.buffer("low outputs by group", ops.BF16, groups.count*d.OutRank), lowOut: s.buffer("low output", ops.BF16, groups.count*d.OutRank),
		recent: s.cache(CacheSpec{Kind: Window, Window: d.Window, Tensors: []TensorSpec{{m.formats.cache, []int{ops.PageSize, m.HeadDim}}}}),
	}
	a.queryDown.keepBF16Rows()
	for i := range groups.count {
		group := cut{groups.first + i, 1, d.Groups}
		a.outDown = append(a.outDown, s.linear(m.Heads/d.Groups*m.HeadDim, false, group.of(weights.Whole("wo_a", d.Groups*d.OutRank))))
	}
	a.outUp = s.mixerOutput("wo_b", groups.times(d.OutRank), false)
	gains := []*weight{a.keyNorm}
	if d.Ratio > 0 {
		a.compressor, a.entries = s.compressor(d, m.HeadDim), s.entries(d.Ratio, m.HeadDim, d.Indexer.TopK*d.Ratio)
		gains = append(gains, a.compressor.norm)
	}
	s.scalesCache(scaledBlock{cache: a.recent, out: a.outUp, latent: true, keyGains: gains})
	if s := s.in("indexer"); d.Indexer.TopK > 0 {
		a.indexer, a.indexCompressor = s.weightedIndexer(d.Indexer, d.QueryRank, d.Ratio), s.compressor(d, d.Indexer.Dim)
	}
	return a
}

func (a *compressedAttention) attentionFLOPs(tokens float64) (flops float64) {
	pairs := attendedPairs(tokens, a.Window)
	if a.indexer != nil {
		pairs += attendedPairs(tokens, a.indexer.TopK*a.Ratio) / float64(a.Ratio)
		flops = a.indexer.attentionFLOPs(tokens)
	} else if a.compressor != nil {
		pairs += attendedPairs(tokens, 0) / float64(a.Ratio)
	}
	return flops + 4*pairs*float64(a.attended.width)
}

func (a *compressedAttention) record(p *pass) {
	dim, eps, lowQueries := p.model.HeadDim, p.model.arch.NormEps, p.buffer(a.normedQuery)
	rotation := ops.Rotation{Table: p.ropes[a.rope], Trailing: true, Interleaved: true}
	op := ops.SparseAttention{
		Batch: p.Batch, Queries: p.buffer(a.queries), Heads: a.heads, KVHeads: 1, Block: 1,
		WindowBatch: p.WindowBatch, Window: a.Window, Recent: p.caches[a.recent][0],
		Sinks: p.tensor(a.sinks), Scale: float32(1 / math.Sqrt(float64(dim))), Out: p.buffer(a.attended),
	}
	p.allGather()
	p.project(a.key, p.normed, ops.Store, p.buffer(a.keys))
	if !p.cacheOnly {
		p.project(a.queryDown, p.normed, ops.Store, p.buffer(a.lowQuery))
		p.add(ops.Norm{Rows: p.Batch.Tokens, In: p.buffer(a.lowQuery), Weight: p.tensor(a.queryNorm), Eps: eps, Out: lowQueries})
		p.project(a.query, lowQueries, ops.Store, op.Queries)
		p.add(ops.NormRoPE{Batch: p.Batch, In: op.Queries, Heads: a.heads, HeadDim: dim, Norm: ops.RMSNorm, Eps: eps, RoPE: rotation})
	}
	p.add(ops.NormRoPE{
		Batch: p.WindowBatch, In: p.buffer(a.keys), Heads: 1, HeadDim: dim,
		Norm: ops.RMSNorm, Weight: p.tensor(a.keyNorm), Eps: eps, RoPE: rotation, Cache: op.Recent,
	})
	if a.compressor != nil {
		op.Keys = ops.EntryCache{Tensor: p.caches[a.entries][0], Ratio: a.Ratio}
		a.compressor.record(p, rotation, op.Keys)
	}
	if a.indexer != nil {
		a.indexCompressor.record(p, rotation, a.indexer.keys(p))
		op.Picks = a.indexer.record(p, lowQueries, rotation)
	}
	if p.cacheOnly {
		p.release()
		return
	}
	factor, _ := p.model.formats.cacheScales[a.recent].factors()
	op.Scale /= factor
	p.add(op)
	a.recordOutput(p, rotation)
}

// recordOutput turns the results back, since the values were rotated as keys, and projects each group of heads.
func (a *compressedAttention) recordOutput(p *pass, rotation ops.Rotation) {
	attended, groups := p.buffer(a.attended), len(a.outDown)
	grouped := p.buffer(a.queries).View(0, ops.BF16, groups, attended.Dim(0), a.attended.width/groups) // the queries are spent
	rotation.Inverse = true
	p.add(ops.NormRoPE{Batch: p.Batch, In: attended, Heads: a.heads, HeadDim: p.model.HeadDim, RoPE: rotation, Out: grouped})

	// A Join copies words, each of which is two channels here.
	asWords := func(t ops.Tensor) ops.Tensor { return t.View(0, ops.F32, t.Dim(0), t.Dim(1)/2) }
	low := p.buffer(a.lowByGroup).View(0, ops.BF16, groups, attended.Dim(0), a.OutRank)
	join := ops.Join{Rows: p.Batch.Tokens, Out: asWords(p.buffer(a.lowOut))}
	for group := range groups {
		p.project(a.outDown[group], grouped.At(group), ops.Store, low.At(group))
		join.Parts = append(join.Parts, asWords(low.At(group)))
	}
	p.add(join)
	p.addToResidual(p.afterCache(a.outUp, a.recent), p.buffer(a.lowOut), ops.Tensor{})
}
