package models

import (
	"cmp"
	"fmt"
)

// olmoe normalises queries and keys across all heads.
func olmoe(m *Model, c *config) error {
	var own struct {
		ClipQKV *float64 `json:"clip_qkv"`
	}
	if err := cmp.Or(c.decode(&own), m.setExperts(c, "intermediate_size", c.IntermediateSize)); err != nil {
		return err
	}
	if own.ClipQKV != nil {
		return fmt.Errorf("clip_qkv is %g, and only null is implemented", *own.ClipQKV)
	}
	names := separateExperts("gate_proj", "up_proj", "down_proj")
	m.addLayers(func(_ int, s scope) (attention, block) {
		return s.attention(c.AttentionBias, normAllHeads), s.in("mlp").sparseMLP(names, c.NormTopKProb)
	})
	return nil
}
