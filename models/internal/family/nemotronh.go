package family

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/shunt/shunt/models/internal/arch"
	"github.com/shunt/shunt/ops"
)

// nemotronH has one block in each layer: Mamba-2, attention without RoPE, an MLP or a MoE. Its MLPs and experts have a squared
// ReLU and no gate. The experts are routed as deepseekV3's, and may work on latent rows that are narrower than the stream.
func nemotronH(m *model, c *config) error {
	own := nemotronHSettings{ConvBias: true}
	if err := cmp.Or(c.decode(&own), c.checkLayerList("hybrid_override_pattern (or layers_block_type)", own.kinds(), "mamba", "attention", "mlp", "moe"),
		c.want(map[string]any{
			"mlp_hidden_act": "relu2", "mamba_hidden_act": "silu", "use_bias": false, "mlp_bias": false, "attention_bias": false, "layer_types": nil,
		})); err != nil {
		return err
	}
	m.Names = arch.Names{Body: "backbone", OrBody: "model", Embedding: "embeddings", FinalNorm: "norm_f", Head: "lm_head", Extras: []string{"mtp."}}
	if err := m.setNoPEHeads(c); err != nil {
		return err
	}
	for i, kind := range own.kinds()[:c.Layers] {
		var block arch.Block
		var err error
		switch kind {
		case "mamba":
			mamba := arch.Mamba2{
				Name: "mixer", Heads: own.Heads, HeadDim: own.HeadDim, StateSize: own.StateSize, Groups: own.Groups, Taps: own.Taps, ConvBias: own.ConvBias,
			}
			block, err = mamba, checkMamba2(c, mamba, [...]string{"mamba_num_heads", "mamba_head_dim", "ssm_state_size", "n_groups", "conv_kernel"})
		case "attention":
			block = arch.Attention{Name: "mixer"}
		case "mlp":
			block, err = arch.MLP{Name: "mixer", Width: c.IntermediateSize, Activation: ops.SquaredReLU}, c.checkDenseWidth()
		case "moe":
			block, err = own.moe(m, c)
		}
		if err != nil {
			return err
		}
		m.Layers[i] = arch.Layer{{Norm: "norm", Block: block}}
	}
	if c.draftLayers() == 0 || m.Experts == 0 || !slices.Equal(own.draftKinds(), []string{"attention", "moe"}) {
		return nil
	}
	moe, err := own.moe(m, c)
	m.MTP = &arch.MTP{
		Prefix: "mtp.layers", Layers: []arch.NamedLayer{
			{Name: "0", Layer: arch.Layer{{Norm: "norm", Block: arch.Attention{Name: "mixer"}}}},
			{Name: "1", Layer: arch.Layer{{Norm: "norm", Block: moe}}},
		},
		EmbeddingNorm: "0.enorm", HiddenNorm: "0.hnorm", Projection: "0.eh_proj", FinalNorm: "1.final_layernorm",
	}
	return err
}

type nemotronHSettings struct {
	Pattern string   `json:"hybrid_override_pattern"`
	Kinds   []string `json:"layers_block_type"`
	Eps     float32  `json:"layer_norm_epsilon"`

	DraftPattern string   `json:"mtp_hybrid_override_pattern"`
	DraftKinds   []string `json:"mtp_layers_block_type"`

	Heads     int  `json:"mamba_num_heads"`
	HeadDim   int  `json:"mamba_head_dim"`
	StateSize int  `json:"ssm_state_size"`
	Groups    int  `json:"n_groups"`
	Taps      int  `json:"conv_kernel"`
	ConvBias  bool `json:"use_conv_bias"`

	Latent      int `json:"moe_latent_size"`
	SharedWidth int `json:"moe_shared_expert_intermediate_size"`
}

func respellNemotronH(c *config) error {
	own := nemotronHSettings{Eps: 1e-5}
	err := c.decode(&own)
	c.RMSNormEps, c.Layers = own.Eps, cmp.Or(c.Layers, len(own.kinds()))
	return err
}

// kinds returns that of each layer, under one of the three names that it may have.
func (n nemotronHSettings) kinds() (kinds []string) {
	names := map[string]string{"M": "mamba", linearAttention: "mamba", "*": "attention", fullAttention: "attention", "-": "mlp", "E": "moe"}
	if n.Kinds == nil {
		n.Kinds = strings.Split(n.Pattern, "")
	}
	for _, kind := range n.Kinds {
		kinds = append(kinds, cmp.Or(names[kind], kind))
	}
	return kinds
}

// draftKinds returns those of the draft layer's blocks.
func (n nemotronHSettings) draftKinds() []string {
	return nemotronHSettings{Pattern: cmp.Or(n.DraftPattern, "*E"), Kinds: n.DraftKinds}.kinds()
}

func (n nemotronHSettings) moe(m *model, c *config) (arch.Block, error) {
	routing := sigmoidRouting()
	routing.DenseLayers, routing.SharedExperts = new(0), new(1)
	err := cmp.Or(routing.read(m, c, "sigmoid", "noaux_tc"), checkSize("moe_shared_expert_intermediate_size", n.SharedWidth, 8, maxWidth))
	if m.ExpertLatent = n.Latent; n.Latent != 0 {
		err = cmp.Or(err, checkSize("moe_latent_size", n.Latent, 8, m.Hidden))
	}
	if err != nil {
		return nil, err
	}
	moe := routing.moe(m, "mixer", "gate_proj", "up_proj", "down_proj")
	moe.GateUp, moe.Activation = moe.GateUp[1:], ops.SquaredReLU
	moe.Shared = &arch.MLP{Name: "shared_experts", Width: n.SharedWidth, Activation: ops.SquaredReLU}
	return moe, nil
}

// checkMamba2 takes a family's keys for Heads, HeadDim, StateSize, Groups and Taps.
func checkMamba2(c *config, d arch.Mamba2, keys [5]string) error {
	// A step is a softplus, so these limits change nothing. transformers applies others to prompts, and not to decodes.
	for _, key := range []string{"time_step_limit", "mamba_dt_limit"} {
		limit := c.values[key]
		if most := limit.Get("1"); limit.IsArray() && (limit.Get("0").Num > 0 || most.Num < 1e30 && most.Get("__float__").Str != "Infinity") {
			return fmt.Errorf("%s is %s, and only [0, Infinity] is implemented", key, limit.Raw)
		}
	}
	return cmp.Or(
		checkSize(keys[3], d.Groups, 1, maxHeads), checkSize(keys[0], d.Heads, max(d.Groups, 1), maxHeads),
		checkSize(keys[1], d.HeadDim, 16, maxStateDim), checkSize(keys[2], d.StateSize, 16, maxStateDim), checkTaps(keys[4], d.Taps),
	)
}
