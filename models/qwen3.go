package models

import (
	"cmp"
	"slices"
)

type qwen3Settings struct {
	UseSlidingWindow bool `json:"use_sliding_window"`
	SlidingWindow    int  `json:"sliding_window"`

	ExpertWidth   int   `json:"moe_intermediate_size"`
	SparseStep    int   `json:"decoder_sparse_step"`
	MLPOnlyLayers []int `json:"mlp_only_layers"`
}

// qwen3 is llama with a norm on each head's queries and keys.
func qwen3(m *Model, c *config) error {
	own := qwen3Settings{SlidingWindow: 4096}
	// Here an absent head_dim would not mean hidden_size / heads.
	if err := cmp.Or(c.decode(&own), checkSize("head_dim", c.HeadDim, 16, maxHeadDim)); err != nil {
		return err
	}
	return own.addLayers(m, c, func(int) bool { return false })
}

// qwen3MoE is qwen3 with experts in some layers or all.
func qwen3MoE(m *Model, c *config) error {
	own := qwen3Settings{SlidingWindow: 4096, SparseStep: 1}
	if err := c.decode(&own); err != nil {
		return err
	}
	if err := cmp.Or(
		m.setExperts(c, "moe_intermediate_size", own.ExpertWidth),
		checkSize("decoder_sparse_step", own.SparseStep, 1, maxLayers),
	); err != nil {
		return err
	}
	return own.addLayers(m, c, func(layer int) bool {
		return (layer+1)%own.SparseStep == 0 && !slices.Contains(own.MLPOnlyLayers, layer)
	})
}

func (own qwen3Settings) addLayers(m *Model, c *config, sparse func(layer int) bool) error {
	if own.UseSlidingWindow {
		m.limitToWindow(own.SlidingWindow)
	}
	names := separateExperts("gate_proj", "up_proj", "down_proj")
	m.addLayers(func(layer int, s scope) (attention, block) {
		a := s.attention(c.AttentionBias, normEachHead)
		if sparse(layer) {
			return a, s.in("mlp").sparseMLP(names, c.NormTopKProb)
		}
		return a, s.in("mlp").gatedMLP(c.IntermediateSize, false)
	})
	if m.SparseLayers == m.Layers {
		return nil
	}
	return checkSize("intermediate_size", c.IntermediateSize, 8, maxWidth)
}
