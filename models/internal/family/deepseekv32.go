package family

import (
	"cmp"
	"errors"

	"github.com/shunt/shunt/models/internal/arch"
)

// deepseekV32 is deepseekV3 with DeepSeek Sparse Attention: in every layer, an indexer picks the keys that MLA attends to.
func deepseekV32(m *model, c *config) error {
	return setSparseMLALayers(m, c, arch.SparseMLA{}, func(int) bool { return false })
}

// setSparseMLALayers takes the family's defaults, and says which layers share the picks of an earlier one.
func setSparseMLALayers(m *model, c *config, sparse arch.SparseMLA, shares func(layer int) bool) error {
	experts, mla := sigmoidRouting(), arch.MLA{Interleaved: true}
	if err := cmp.Or(c.decode(&sparse), c.decode(&mla), experts.read(m, c, "sigmoid", "noaux_tc")); err != nil {
		return err
	}
	if err := cmp.Or(m.setMLAHeads(c, mla), checkSize("q_lora_rank", mla.QueryRank, 8, maxWidth), checkIndexer(sparse.Indexer, mla.RoPEDim)); err != nil {
		return err
	}
	if shares(0) {
		return errors.New("indexer_types (or index_topk_pattern) has the first layer share the picks of an earlier one")
	}
	if c.LayerTypes != nil {
		if err := c.checkLayerTypes("layer_types", indexedAttention, "deepseek_sparse_attention"); err != nil {
			return err
		}
	}
	m.setLayers(func(layer int) (mixer, mlp arch.Block) {
		sparse.Shared = shares(layer)
		mla.Sparse = sparse
		return mla, experts.mlp(m, c, layer)
	})
	mla.Sparse.Shared = false
	m.setDeepSeekMTP(c, mla, experts.sparseMLP(m, c))
	return nil
}

// checkIndexer takes the number of rotary dimensions, which the indexer's heads have too.
func checkIndexer(x arch.Indexer, rotaryDims int) error {
	const mostHeads, mostDim, mostPicks = 64, 128, 1 << 16
	if x.Dim > 0 && x.Dim < rotaryDims {
		return errors.New("index_head_dim is less than the dimensions that RoPE rotates")
	}
	return cmp.Or(
		checkSize("index_n_heads", x.Heads, 1, mostHeads),
		checkSize("index_head_dim", x.Dim, 32, mostDim),
		checkSize("index_topk", x.TopK, 1, mostPicks),
	)
}
