package models

import "cmp"

// llama is the plain dense transformer.
func llama(m *Model, c *config) error {
	var own struct {
		MLPBias bool `json:"mlp_bias"`
	}
	if err := cmp.Or(c.decode(&own), checkSize("intermediate_size", c.IntermediateSize, 8, maxWidth)); err != nil {
		return err
	}
	m.addLayers(func(_ int, s scope) (attention, block) {
		return s.attention(c.AttentionBias, noQKNorm), s.in("mlp").gatedMLP(c.IntermediateSize, own.MLPBias)
	})
	return nil
}
