package models

import "cmp"

// mixtral is llama with experts in every layer.
func mixtral(m *Model, c *config) error {
	var own struct {
		SlidingWindow int `json:"sliding_window"`
	}
	if err := cmp.Or(c.decode(&own), m.setExperts(c, "intermediate_size", c.IntermediateSize)); err != nil {
		return err
	}
	m.limitToWindow(own.SlidingWindow)
	m.addLayers(func(_ int, s scope) (attention, block) {
		return s.attention(false, noQKNorm), s.in("block_sparse_moe").sparseMLP(separateExperts("w1", "w3", "w2"), true)
	})
	return nil
}
