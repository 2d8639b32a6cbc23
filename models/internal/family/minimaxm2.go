package family

import (
	"cmp"
	"errors"
	"slices"

	"github.com/shunt/shunt/models/internal/arch"
	"github.com/shunt/shunt/ops"
)

// miniMaxM2 is mixtral with sigmoid routing, queries and keys normalised across all heads, and RoPE on part of each.
func miniMaxM2(m *model, c *config) error {
	own := struct {
		RotaryDim int   `json:"rotary_dim"`
		Attention []int `json:"attn_type_list"`
	}{RotaryDim: c.HeadDim}
	if err := cmp.Or(c.decode(&own), checkSize("head_dim", c.HeadDim, 16, maxHeadDim), c.want(map[string]any{
		"scoring_func": "sigmoid", "use_routing_bias": true, "use_qk_norm": true, "qk_norm_type": "per_layer", "shared_intermediate_size": 0.0,
	})); err != nil {
		return err
	}
	if slices.ContainsFunc(own.Attention, func(kind int) bool { return kind != 1 }) {
		return errors.New("attn_type_list has lightning attention, which is not implemented")
	}
	rotaryShare := float64(own.RotaryDim) / float64(c.HeadDim)
	if err := cmp.Or(m.setPartialHeads(c, rotaryShare), m.setExperts(c, "intermediate_size", c.IntermediateSize)); err != nil {
		return err
	}
	moe := m.mixtralMoE(ops.Route{Sigmoid: true, Normalize: true})
	moe.ScoreBias = "e_score_correction_bias"
	m.setLayers(func(int) (mixer, mlp arch.Block) { return arch.Attention{QKNorm: arch.NormAllHeads}, moe })
	return nil
}
