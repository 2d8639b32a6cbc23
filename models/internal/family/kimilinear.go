package family

import (
	"cmp"
	"errors"
	"slices"

	"github.com/shunt/shunt/models/internal/arch"
)

// kimiLinear has Kimi Delta Attention in most layers, MLA without RoPE in the others, and deepseekV3's experts.
func kimiLinear(m *model, c *config) error {
	own, mla := kimiLinearSettings{Scoring: "sigmoid", Normalize: true}, arch.MLA{}
	if err := cmp.Or(c.decode(&own), c.decode(&mla), c.want(map[string]any{"mla_use_nope": true, "mla_use_output_gate": false})); err != nil {
		return err
	}
	experts := sigmoidRouting()
	experts.Scoring, experts.Normalize, experts.Groups, experts.SharedExperts = own.Scoring, own.Normalize, own.Groups, own.SharedExperts
	kda, kdaErr := own.kda()
	recurrent, err := own.recurrentLayers(c)
	if err := cmp.Or(kdaErr, err, experts.read(m, c, "sigmoid", "noaux_tc"), checkMLA(mla)); err != nil {
		return err
	}
	m.KVHeads, m.HeadDim, m.RoPE = 1, mla.NoPEDim+mla.RoPEDim, noRoPE(mla.RoPEDim)
	m.Names.Aliases = []string{".mlp.", ".block_sparse_moe."}

	moe := experts.moe(m, "block_sparse_moe", "w1", "w3", "w2")
	m.setLayers(func(layer int) (mixer, mlp arch.Block) {
		mixer, mlp = mla, moe
		if recurrent[layer] {
			mixer = kda
		}
		if experts.MLPTypes[layer] == "dense" {
			mlp = c.denseMLP(false)
		}
		return mixer, mlp
	})
	return nil
}

// kimiLinearSettings are as Moonshot spells them. transformers saves most under deepseekV3's keys.
type kimiLinearSettings struct {
	kdaSettings
	MaxPositions  int    `json:"model_max_length"`
	TopK          int    `json:"num_experts_per_token"`
	SharedExperts *int   `json:"num_shared_experts"`
	Groups        int    `json:"num_expert_group"`
	Normalize     bool   `json:"moe_renormalize"`
	Scoring       string `json:"moe_router_activation_func"`
}

// kdaSettings describe Kimi Delta Attention: in linear_attn_config as it is published, or at the top as transformers saves it.
type kdaSettings struct {
	arch.KDA
	Linear struct {
		Layers     []int    `json:"kda_layers"` // Kimi counts them from 1
		Heads      int      `json:"num_heads"`
		HeadDim    int      `json:"head_dim"`
		Taps       int      `json:"short_conv_kernel_size"`
		DecayFloor *float32 `json:"gate_lower_bound"`
		Floored    *bool    `json:"safe_gate"`
		FullRank   bool     `json:"use_full_rank_gate"`
	} `json:"linear_attn_config"`
}

func (k kdaSettings) kda() (arch.KDA, error) {
	l := k.Linear
	d := arch.KDA{Heads: cmp.Or(l.Heads, k.Heads), HeadDim: cmp.Or(l.HeadDim, k.HeadDim), Taps: cmp.Or(l.Taps, k.Taps)}
	if l.FullRank {
		return d, errors.New("linear_attn_config has use_full_rank_gate, which shunt does not implement")
	}
	return d, cmp.Or(
		checkSize("linear_attn_config.num_heads", d.Heads, 1, maxHeads), checkSize("linear_attn_config.head_dim", d.HeadDim, 16, maxStateDim),
		checkTaps("linear_attn_config.short_conv_kernel_size", d.Taps))
}

func respellKimiLinear(c *config) error {
	var own kimiLinearSettings
	err := c.decode(&own)
	c.MaxPositions, c.TopK = cmp.Or(c.MaxPositions, own.MaxPositions), cmp.Or(c.TopK, own.TopK)
	return err
}

// recurrentLayers says which have Kimi Delta Attention.
func (k kimiLinearSettings) recurrentLayers(c *config) ([]bool, error) {
	switch {
	case k.Linear.DecayFloor != nil:
		return nil, errors.New("linear_attn_config has gate_lower_bound, which shunt does not implement for kimi_linear")
	case k.Linear.Layers == nil && c.LayerTypes == nil:
		return nil, errors.New("linear_attn_config.kda_layers (or layer_types) is missing")
	}
	return c.layersOf(linearAttention, func(layer int) bool { return slices.Contains(k.Linear.Layers, layer+1) })
}
