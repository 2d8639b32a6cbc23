package models

import (
	"github.com/shunt/shunt/models/internal/arch"
	"github.com/shunt/shunt/ops"
	"github.com/shunt/shunt/weights"
)

// blockSparseAttention is grouped-query attention in which each KV head reads only the blocks that its head of the indexer picks.
type blockSparseAttention struct {
	heads    sparseHeads
	qkv, out linear

	indexer      *indexer
	indexKey     linear
	indexKeyNorm *weight

	projected, indexKeys, attended buffer
}

func (s scope) blockSparseAttention(d arch.BlockSparseAttention) *blockSparseAttention {
	m, s := s.model, s.in("self_attn")
	own := s.cutHeads(m.Heads, m.KVHeads)
	queries, keys := own.heads.times(m.HeadDim), own.keys.times(m.HeadDim)
	a := &blockSparseAttention{
		qkv:      s.linear(m.Hidden, false, own.qkv(arch.Attention{HeadDim: m.HeadDim})...),
		out:      s.mixerOutput("o_proj", queries, false),
		indexKey: s.linear(m.Hidden, false, weights.Whole("index_k_proj", d.Dim)), indexKeyNorm: s.norm("index_k_norm", d.Dim),

		projected: s.buffer("projected", ops.BF16, queries.count+2*keys.count), attended: s.buffer("mixed", ops.BF16, queries.count),
		indexKeys: s.buffer("indexer's keys", ops.BF16, d.Dim),
	}
	a.heads = s.sparseHeads(own, a.out, d.TopK*d.Block)
	d.Heads = own.keys.count
	a.indexer = s.indexer(d.Indexer, d.Heads, 1, d.Block)
	a.indexer.query = s.linear(m.Hidden, false, own.keys.of(weights.Whole("index_q_proj", m.KVHeads*d.Dim)))
	a.indexer.queryNorm, a.indexer.local = s.norm("index_q_norm", d.Dim), d.Local
	return a
}

func (a *blockSparseAttention) attentionFLOPs(tokens float64) float64 {
	return 4*attendedPairs(tokens, a.indexer.TopK*a.indexer.block)*float64(a.attended.width) + a.indexer.attentionFLOPs(tokens)
}

func (a *blockSparseAttention) record(p *pass) {
	qkv, indexKeys := p.buffer(a.projected), p.buffer(a.indexKeys)
	p.allGather()
	p.project(a.qkv, p.normed, ops.Store, qkv)
	p.project(a.indexKey, p.normed, ops.Store, indexKeys)
	op := a.heads.prepare(p, qkv)
	p.add(p.normedAndRotated(ops.NormRoPE{In: indexKeys, Heads: 1, HeadDim: a.indexer.Dim, Cache: a.indexer.keys(p).Tensor}, a.indexKeyNorm))
	if p.cacheOnly {
		p.release()
		return
	}
	op.Picks, op.Block, op.Out = a.indexer.record(p, p.normed, ops.Rotation{Table: p.rope}), a.indexer.block, p.buffer(a.attended)
	p.add(op)
	p.addToResidual(p.afterCache(a.out, a.heads.keys), op.Out, ops.Tensor{})
}
