package family

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/shunt/shunt/models/internal/arch"
	"github.com/shunt/shunt/ops"
)

// laguna has a window in most layers. Each layer has its own number of heads, each kind of layer its own RoPE, and a softplus
// gates what the heads find. Sigmoids and a bias pick the experts.
func laguna(m *model, c *config) error {
	own := lagunaSettings{Gating: true, Scale: 1}
	attention, err := own.read(m, c)
	if err != nil {
		return err
	}
	moe := m.moe(ops.Route{Sigmoid: true, Normalize: true})
	moe.Scale, moe.ScoreBias, moe.Shared = own.Scale, "experts.e_score_correction_bias", &arch.MLP{Name: "shared_expert", Width: own.SharedWidth}
	m.Names.Aliases = []string{".experts.e_score_", ".gate.e_score_", ".shared_expert.", ".shared_experts."}
	m.setLayers(func(layer int) (mixer, mlp arch.Block) {
		if own.MLPTypes[layer] == "dense" {
			return attention[layer], c.denseMLP(false)
		}
		return attention[layer], moe
	})
	return nil
}

type lagunaSettings struct {
	Heads       []int    `json:"num_attention_heads_per_layer"`
	Gating      any      `json:"gating"`
	GatingTypes []string `json:"gating_types"`
	MLPTypes    []string `json:"mlp_layer_types"`
	SharedWidth int      `json:"shared_expert_intermediate_size"`
	Scale       float32  `json:"moe_routed_scaling_factor"`
}

// read returns each layer's attention.
func (l *lagunaSettings) read(m *model, c *config) (layers []arch.Attention, err error) {
	windows, err := c.windows(512, func(int) bool { return false })
	if err := cmp.Or(
		err, c.decode(l), c.checkDenseWidth(), m.setNoPEHeads(c),
		m.setExperts(c, "moe_intermediate_size", c.ExpertWidth), checkSize("shared_expert_intermediate_size", l.SharedWidth, 8, maxWidth),
	); err != nil {
		return nil, err
	}
	gate, err := l.gate(c)
	if l.Heads == nil {
		l.Heads = slices.Repeat([]int{c.Heads}, c.Layers)
	}
	if l.MLPTypes == nil {
		l.MLPTypes = append([]string{"dense"}, slices.Repeat([]string{"sparse"}, c.Layers-1)...)
	}
	switch err := cmp.Or(err, c.checkLayerList("mlp_layer_types", l.MLPTypes, "dense", "sparse")); {
	case err != nil:
		return nil, err
	case len(l.Heads) < c.Layers:
		return nil, fmt.Errorf("num_attention_heads_per_layer has %d entries, and num_hidden_layers is %d", len(l.Heads), c.Layers)
	case l.Scale <= 0:
		return nil, fmt.Errorf("moe_routed_scaling_factor is %g, and must be positive", l.Scale)
	}
	for layer, window := range windows {
		rope, err := c.layerRoPE(window)
		dims := rotaryDimsOf(m.HeadDim, rope.PartialRotaryFactor)
		if err := cmp.Or(
			err,
			checkSize("num_attention_heads_per_layer", l.Heads[layer], m.KVHeads, maxHeads),
			checkSize("head_dim times partial_rotary_factor", dims, 16, m.HeadDim),
		); err != nil {
			return nil, err
		}
		if err := m.setRoPEFrom(c, rope, dims); err != nil {
			return nil, err
		}
		a := c.attention(arch.NormEachHead, window)
		a.Heads, a.RoPE, a.SoftplusGate = l.Heads[layer], new(m.RoPE), gate
		layers = append(layers, a)
	}
	m.Heads = slices.Max(l.Heads[:c.Layers])
	return layers, nil
}

// gate reads gating, which a list may repeat for each layer.
func (l *lagunaSettings) gate(c *config) (arch.SoftplusGate, error) {
	gate, kind := arch.GateEachHead, "per_head"
	switch l.Gating {
	case true, "per-head":
	case "per-element":
		gate, kind = arch.GateEachChannel, "per_element"
	default:
		return 0, fmt.Errorf("gating is %v, and must be true, per-head or per-element", l.Gating)
	}
	if l.GatingTypes == nil {
		return gate, nil
	}
	return gate, c.checkLayerList("gating_types", l.GatingTypes, kind)
}
