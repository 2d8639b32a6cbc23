package family

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"strconv"

	"github.com/shunt/shunt/models/internal/arch"
	"github.com/shunt/shunt/ops"
)

// gemma4 has a norm on either side of each block, a dense MLP beside its experts, GELU and capped logits. Most layers have a
// window. The others have fewer and wider heads, whose keys serve as values. It stands beside a vision tower.
func gemma4(m *model, c *config) error {
	own := gemma4Settings{Tied: true, PerLayerInput: 256, GlobalHeadDim: 512}
	attention, err := own.read(m, c)
	if err != nil {
		return err
	}
	m.Names = arch.Names{
		Body: "model.language_model", OrBody: "model", Head: "lm_head",
		Extras: []string{"model.vision_tower.", "model.embed_vision.", "model.audio_tower.", "model.embed_audio."},
	}
	m.TiedHead, m.LogitCap = own.Tied, own.LogitCap
	m.EmbeddingScale = ops.ToBF16(float32(math.Sqrt(float64(m.Hidden)))).Float32() // it was trained with the rounded root

	mlp := arch.Stage{Norm: "pre_feedforward_layernorm", Block: arch.MLP{Name: "mlp", Width: c.IntermediateSize, Activation: ops.GELU}}
	if own.Sparse {
		moe := m.separateExperts("", "gate_proj", "up_proj", "down_proj", ops.Route{Normalize: true})
		moe.Router, moe.RouterNorm, moe.Gains, moe.Activation = "router.proj", "router.scale", "router.per_expert_scale", ops.GELU
		mlp.PostNorm = "post_feedforward_layernorm_1"
		mlp = arch.Stage{Branches: []arch.Stage{mlp, {Norm: "pre_feedforward_layernorm_2", Block: moe, PostNorm: "post_feedforward_layernorm_2"}}}
	}
	mlp.PostNorm, mlp.Gain = "post_feedforward_layernorm", "layer_scalar"
	for i := range m.Layers {
		m.Layers[i] = arch.Layer{{Norm: "input_layernorm", Block: attention[i], PostNorm: "post_attention_layernorm"}, mlp}
	}
	return nil
}

type gemma4Settings struct {
	Sparse        bool    `json:"enable_moe_block"`
	TopK          int     `json:"top_k_experts"`
	Tied          bool    `json:"tie_word_embeddings"`
	LogitCap      float32 `json:"final_logit_softcapping"`
	PerLayerInput int     `json:"hidden_size_per_layer_input"`
	KeysAsValues  bool    `json:"attention_k_eq_v"`

	// The global layers' heads, as they are published and as transformers saves them.
	GlobalHeadDim int                       `json:"global_head_dim"`
	GlobalKVHeads int                       `json:"num_global_key_value_heads"`
	PerLayer      map[string]map[string]int `json:"per_layer_config"`
}

// read returns each layer's attention.
func (g *gemma4Settings) read(m *model, c *config) (layers []arch.Attention, err error) {
	windows, err := c.windows(512, func(layer int) bool { return (layer+1)%6 != 0 && layer < c.Layers-1 })
	err = cmp.Or(err, c.decode(g), c.checkDenseWidth(), c.want(map[string]any{"hidden_activation": "gelu_pytorch_tanh"}))
	if c.TopK = g.TopK; g.Sparse && err == nil {
		err = cmp.Or(checkSize("top_k_experts", g.TopK, 1, ops.MaxTopK), m.setExperts(c, "moe_intermediate_size", c.ExpertWidth))
	}
	switch {
	case err != nil:
		return nil, err
	case g.PerLayerInput != 0:
		return nil, errors.New("hidden_size_per_layer_input is not 0, and shunt does not implement the per-layer embeddings of Gemma 4 E2B and E4B")
	case g.LogitCap < 0:
		return nil, fmt.Errorf("final_logit_softcapping is %g, and must be positive", g.LogitCap)
	case windows[c.Layers-1] > 0:
		return nil, errors.New("layer_types ends with sliding_attention, and Gemma 4's last layer has full attention")
	}
	for layer, window := range windows {
		a := c.attention(arch.NormEachHead, window)
		a.NormValues, a.KeysAsValues, a.Scale = true, g.KeysAsValues && window == 0, 1
		if err := g.setHeads(&a, c, layer); err != nil {
			return nil, err
		}
		if err := setGemma4RoPE(&a, m, c); err != nil {
			return nil, err
		}
		layers = append(layers, a)
	}
	m.KVHeads, m.HeadDim, m.RoPE = layers[0].KVHeads, layers[0].HeadDim, *layers[0].RoPE
	return layers, nil
}

func (g *gemma4Settings) setHeads(a *arch.Attention, c *config, layer int) error {
	a.KVHeads, a.HeadDim = c.KVHeads, c.HeadDim
	if g.PerLayer == nil && a.Window == 0 {
		a.HeadDim = g.GlobalHeadDim
	}
	if g.PerLayer == nil && a.KeysAsValues {
		a.KVHeads = cmp.Or(g.GlobalKVHeads, a.KVHeads)
	}
	for index, settings := range g.PerLayer {
		if i, err := strconv.Atoi(index); err == nil && i != layer {
			continue
		}
		for key, value := range settings {
			field := map[string]*int{"head_dim": &a.HeadDim, "num_key_value_heads": &a.KVHeads}[key]
			if field == nil {
				return fmt.Errorf("per_layer_config has %s, and only head_dim and num_key_value_heads may differ between layers", key)
			}
			*field = value
		}
	}
	if a.HeadDim == wideHeadDim {
		return checkKVHeads(a.KVHeads, c.Heads)
	}
	return cmp.Or(checkSize("head_dim (or global_head_dim, unless it is 512)", a.HeadDim, 16, maxHeadDim), checkKVHeads(a.KVHeads, c.Heads))
}

// setGemma4RoPE gives each kind of layer its table. The type proportional has the usual frequencies for a share of a head's pairs,
// and leaves the others as they are.
func setGemma4RoPE(a *arch.Attention, m *model, c *config) error {
	s, err := c.layerRoPE(a.Window)
	share := s.PartialRotaryFactor
	switch {
	case err != nil:
		return err
	case s.Type == "proportional" && share > 0 && share <= 1:
		s.Type, s.Factor = "linear", cmp.Or(s.Factor, 1)
	case s.Type != "default" || share != 1:
		return errors.New("each of rope_parameters must have the rope_type default, or proportional with a partial_rotary_factor up to 1")
	}
	if err := m.setRoPEFrom(c, s, a.HeadDim); err != nil {
		return err
	}
	a.RoPE = new(m.RoPE)
	clear(a.RoPE.Frequencies[rotaryDimsOf(a.HeadDim, share)/2:])
	return nil
}
