package family

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/shunt/shunt/models/internal/arch"
)

// miniMaxM3Settings has both spellings of a config: MiniMax's, and the one that transformers saves.
type miniMaxM3Settings struct {
	Heads  int `json:"index_n_heads"`
	Dim    int `json:"index_head_dim"`
	Block  int `json:"index_block_size"`
	TopK   int `json:"index_topk_blocks"`
	Local  int `json:"index_local_blocks"`
	Sparse struct {
		Heads   int    `json:"sparse_num_index_heads"`
		Dim     int    `json:"sparse_index_dim"`
		Block   int    `json:"sparse_block_size"`
		TopK    int    `json:"sparse_topk_blocks"`
		Local   int    `json:"sparse_local_block"`
		Initial int    `json:"sparse_init_block"`
		Pooling string `json:"sparse_score_type"`
		Used    *bool  `json:"use_sparse_attention"`
		Layers  []int  `json:"sparse_attention_freq"`
	} `json:"sparse_attention_config"`

	MLPTypes    []string `json:"mlp_layer_types"`
	MoELayers   []int    `json:"moe_layer_freq"`
	DenseWidth  int      `json:"dense_intermediate_size"`
	SharedWidth int      `json:"shared_intermediate_size"`
	Scale       float32  `json:"routed_scaling_factor"`
	Limit       float32  `json:"swiglu_limit"`
}

func (d *miniMaxM3Settings) read(m *model, c *config) (a arch.BlockSparseAttention, err error) {
	if err := cmp.Or(c.decode(d), checkSize("head_dim", c.HeadDim, 32, maxHeadDim), m.setPartialHeads(c, 1)); err != nil {
		return a, err
	}
	s := d.Sparse
	a = arch.BlockSparseAttention{
		Indexer: arch.Indexer{Heads: cmp.Or(s.Heads, d.Heads), Dim: cmp.Or(s.Dim, d.Dim), TopK: cmp.Or(s.TopK, d.TopK)},
		Block:   cmp.Or(s.Block, d.Block), Local: cmp.Or(s.Local, d.Local),
	}
	switch {
	case s.Initial != 0 || cmp.Or(s.Pooling, "max") != "max" || s.Used != nil && !*s.Used:
		return a, errors.New("sparse_attention_config must have sparse_init_block 0, sparse_score_type max and use_sparse_attention true")
	case a.Heads != m.KVHeads || a.Heads > 8:
		return a, fmt.Errorf("index_n_heads (or sparse_num_index_heads) is %d, and must be the number of KV heads, up to 8", a.Heads)
	case d.Scale <= 0 || d.Limit <= 0:
		return a, errors.New("routed_scaling_factor or swiglu_limit is missing or not positive")
	}
	if c.LayerTypes == nil {
		c.LayerTypes = spellFlags(s.Layers, fullAttention, indexedAttention)
	}
	if d.MLPTypes == nil {
		d.MLPTypes = spellFlags(d.MoELayers, "dense", "sparse")
	}
	if c.HiddenAct == "swigluoai" { // transformers saves it as silu, and means the same
		c.HiddenAct = ""
	}
	return a, cmp.Or(
		c.checkLayerTypes("layer_types (or sparse_attention_freq)", fullAttention, indexedAttention),
		c.checkLayerList("mlp_layer_types (or moe_layer_freq)", d.MLPTypes, "dense", "sparse"),
		checkIndexer(a.Indexer, 2*len(m.RoPE.Frequencies)),
		checkSize("index_block_size", a.Block, 16, 1024), checkSize("index_local_blocks", a.Local, 1, a.TopK),
		checkSize("dense_intermediate_size", d.DenseWidth, 8, maxWidth), checkSize("shared_intermediate_size", d.SharedWidth, 8, maxWidth),
		m.setExperts(c, "intermediate_size", c.IntermediateSize),
		c.want(map[string]any{
			"use_gemma_norm": true, "use_qk_norm": true, "qk_norm_type": "per_head", "attention_output_gate": false, "attention_bias": false,
			"scoring_func": "sigmoid", "use_routing_bias": true, "n_shared_experts": 1.0,
		}),
	)
}

// spellFlags turns a list of zeros and ones into one of names.
func spellFlags(flags []int, off, on string) (names []string) {
	for _, flag := range flags {
		names = append(names, map[bool]string{false: off, true: on}[flag != 0])
	}
	return names
}
