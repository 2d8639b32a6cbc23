package models

import (
	"github.com/shunt/shunt/models/internal/arch"
	"github.com/shunt/shunt/ops"
	"github.com/shunt/shunt/weights"
)

// pooledAttention is gated grouped-query attention over the runs of tokens that an indexer picks, and the tokens since the last
// whole run. Every rank of an attention group runs all of the indexer.
type pooledAttention struct {
	heads    sparseHeads
	qkv, out linear

	indexer      *indexer
	pool         pool
	indexKey     linear
	indexKeyNorm *weight

	projected, attended buffer
}

func (s scope) pooledAttention(d arch.PooledAttention) *pooledAttention {
	m, s := s.model, s.in("self_attn")
	own := s.cutHeads(m.Heads, m.KVHeads)
	queries, keys := own.heads.times(m.HeadDim), own.keys.times(m.HeadDim)
	a := &pooledAttention{
		qkv: s.linear(m.Hidden, false, own.qkv(arch.Attention{HeadDim: m.HeadDim, Gated: true})...),
		out: s.mixerOutput("o_proj", queries, false),

		projected: s.buffer("projected", ops.BF16, 2*(queries.count+keys.count)), attended: s.buffer("mixed", ops.BF16, queries.count),
	}
	a.heads = s.sparseHeads(own, a.out, d.TopK)
	s, index := s.in("indexer"), weights.Split("index_qk_proj", 1, d.Heads*d.Dim, d.Dim)
	d.TopK /= d.Pool
	a.indexer, a.pool = s.indexer(d.Indexer, 1, d.Pool, 1), s.pool(d.Dim, d.Pool, 1)
	a.indexer.query, a.indexer.queryNorm = s.linear(m.Hidden, false, index[0]), s.norm("q_layernorm", d.Dim)
	a.indexKey, a.indexKeyNorm = s.linear(m.Hidden, false, index[1]), s.norm("k_layernorm", d.Dim)
	return a
}

func (a *pooledAttention) attentionFLOPs(tokens float64) float64 {
	return 4*attendedPairs(tokens, a.indexer.TopK*a.indexer.ratio)*float64(a.attended.width) + a.indexer.attentionFLOPs(tokens)
}

func (a *pooledAttention) record(p *pass) {
	qkv, attended, rotation := p.buffer(a.projected), p.buffer(a.attended), ops.Rotation{Table: p.rope}
	p.allGather()
	p.project(a.qkv, p.normed, ops.Store, qkv)
	op := a.heads.prepare(p, qkv)
	p.project(a.indexKey, p.normed, ops.Store, p.buffer(a.pool.projected))
	a.pool.record(p, ops.Compress{Norm: p.tensor(a.indexKeyNorm), Eps: p.model.arch.NormEps, RoPE: rotation, Out: a.indexer.keys(p)})
	if p.cacheOnly {
		p.release()
		return
	}
	op.Picks, op.Block, op.Tail, op.Out = a.indexer.record(p, p.normed, rotation), a.indexer.ratio, true, attended
	p.add(op, ops.Blend{Rows: p.Batch.Tokens, In: attended, Gates: qkv, Out: attended})
	p.addToResidual(p.afterCache(a.out, a.heads.keys), attended, ops.Tensor{})
}
