package models

import (
	"github.com/shunt/shunt/models/internal/arch"
	"github.com/shunt/shunt/ops"
	"github.com/shunt/shunt/weights"
)

// pooledMLAIndexer is an mlaIndexer without RoPE that picks runs of tokens. A run's key is the average of its tokens' keys,
// under a softmax of gates for each channel.
type pooledMLAIndexer struct {
	*indexer
	pool pool

	keyAndGates                linear
	keyNorm, keyBias, gateBias *weight
}

func (s scope) pooledMLAIndexer(d arch.MLA) *pooledMLAIndexer {
	s, dim, tokens := s.in("indexer"), d.Sparse.Dim, d.Sparse.Pool
	d.Sparse.TopK /= tokens
	x := &pooledMLAIndexer{
		indexer: s.weightedIndexer(d.Sparse.Indexer, d.QueryRank, tokens), pool: s.pool(2*dim, tokens, 1),
		keyAndGates: s.unquantisedLinear(s.model.Hidden, false, weights.Whole("wk", dim), weights.Whole("index_kpool_compress_gate", dim)),
		keyNorm:     s.norm("k_norm", dim), keyBias: s.bias(".bias", weights.Whole("k_norm", dim)),
		gateBias: s.matrix(dim, weights.Whole("index_kpool_compress_ape", tokens)),
	}
	x.gateBias.float32 = true
	return x
}

// record takes MLA's normalised low-rank queries.
func (x *pooledMLAIndexer) record(p *pass, lowQueries ops.Tensor) {
	keys := p.buffer(x.pool.projected)
	p.project(x.keyAndGates, p.normed, ops.Store, keys)
	p.add(ops.NormRoPE{
		Batch: p.Batch, In: keys, Heads: 1, HeadDim: x.Dim, Norm: ops.LayerNorm, Weight: p.tensor(x.keyNorm), Bias: p.tensor(x.keyBias), Eps: mlaEps,
	})
	x.pool.record(p, ops.Compress{Bias: p.tensor(x.gateBias), Out: x.keys(p)})
	x.indexer.record(p, lowQueries, ops.Rotation{})
}
