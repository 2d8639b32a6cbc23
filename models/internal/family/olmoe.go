package family

import (
	"cmp"

	"github.com/shunt/shunt/models/internal/arch"
	"github.com/shunt/shunt/ops"
)

// olmoe normalises queries and keys across all heads.
func olmoe(m *model, c *config) error {
	var own struct {
		Normalize bool `json:"norm_topk_prob"`
	}
	if err := cmp.Or(c.decode(&own), m.setHeads(c), m.setExperts(c, "intermediate_size", c.IntermediateSize)); err != nil {
		return err
	}
	m.setLayers(func(int) (mixer, mlp arch.Block) {
		return c.attention(arch.NormAllHeads, 0), m.moe(ops.Route{Normalize: own.Normalize})
	})
	return nil
}
