package family

import (
	"cmp"
	"fmt"

	"github.com/shunt/shunt/models/internal/arch"
)

// graniteHybrid is graniteMoE with Mamba-2 in most layers, and with a shared MLP, which may be all that there is. Its attention
// has RoPE only if the config says so.
func graniteHybrid(m *model, c *config) error {
	own := struct {
		Positions   string `json:"position_embedding_type"`
		SharedWidth int    `json:"shared_intermediate_size"`
		Heads       int    `json:"mamba_n_heads"`
		HeadDim     int    `json:"mamba_d_head"`
		StateSize   int    `json:"mamba_d_state"`
		Groups      int    `json:"mamba_n_groups"`
		Taps        int    `json:"mamba_d_conv"`
		ConvBias    bool   `json:"mamba_conv_bias"`
	}{ConvBias: true}
	if err := c.decode(&own); err != nil {
		return err
	}
	mamba := arch.Mamba2{
		Name: "mamba", Heads: own.Heads, HeadDim: own.HeadDim, StateSize: own.StateSize, Groups: own.Groups, Taps: own.Taps, ConvBias: own.ConvBias,
	}
	attention, err := graniteAttention(m, c)
	switch own.Positions {
	case "rope":
		err = cmp.Or(err, m.setHeads(c))
	case "nope", "":
		err = cmp.Or(err, m.setNoPEHeads(c))
	default:
		err = fmt.Errorf("position_embedding_type is %q, and only rope and nope are implemented", own.Positions)
	}
	shared := arch.MLP{Name: "shared_mlp", GateUp: "input_linear", Down: "output_linear", Width: own.SharedWidth}
	var mlp arch.Block = shared
	if c.NumLocalExperts != 0 {
		moe, moeErr := graniteExperts(m, c)
		moe.Shared, moe.SharedBeside = &shared, true
		mlp, err = moe, cmp.Or(err, moeErr)
	}
	if err := cmp.Or(err, checkSize("shared_intermediate_size", own.SharedWidth, 8, maxWidth), c.want(map[string]any{"mamba_proj_bias": false}),
		checkMamba2(c, mamba, [...]string{"mamba_n_heads", "mamba_d_head", "mamba_d_state", "mamba_n_groups", "mamba_d_conv"}),
		c.checkLayerTypes("layer_types", "mamba", linearAttention, "attention", fullAttention)); err != nil {
		return err
	}
	m.setLayers(func(layer int) (arch.Block, arch.Block) {
		if kind := c.LayerTypes[layer]; kind == "mamba" || kind == linearAttention {
			return mamba, mlp
		}
		return attention, mlp
	})
	return nil
}
