package family

import (
	"cmp"
	"errors"

	"github.com/shunt/shunt/models/internal/arch"
	"github.com/shunt/shunt/ops"
	"github.com/shunt/shunt/weights"
)

// model is a description while its family fills it in. Its methods are the steps that families share.
type model struct{ arch.Model }

// newModel takes the settings that mean the same in every family.
func newModel(c *config) (*model, error) {
	if c.RMSNormEps <= 0 {
		return nil, errors.New("rms_norm_eps is missing or not positive")
	}
	scheme, schemeErr := weights.ParseScheme(c.Quantization, cmp.Or(c.DType, c.TorchDType) == "bfloat16")
	if err := cmp.Or(
		checkSize("vocab_size", c.VocabSize, 1, maxVocab),
		checkSize("hidden_size", c.HiddenSize, 8, maxWidth),
		checkSize("num_hidden_layers", c.Layers, 1, maxLayers),
		checkSize("max_position_embeddings", c.MaxPositions, 1, maxPositions),
		checkSize("num_attention_heads", c.Heads, 1, maxHeads),
		schemeErr,
	); err != nil {
		return nil, err
	}
	return &model{arch.Model{
		Family: c.ModelType, Layers: make([]arch.Layer, c.Layers),
		Vocab: c.VocabSize, Hidden: c.HiddenSize, MaxPositions: c.MaxPositions, Heads: c.Heads,
		NormEps: c.RMSNormEps, EmbeddingScale: 1, ResidualScale: 1, LogitScale: 1,
		TiedHead: c.TieWordEmbeddings, Scheme: scheme,
		Names: arch.Names{Body: "model", Head: "lm_head", Extras: []string{"mtp."}},
	}}, nil
}

// setLayers gives every layer the usual two stages: a block that mixes tokens, and then an MLP or a MoE.
func (m *model) setLayers(blocks func(layer int) (mixer, mlp arch.Block)) {
	for i := range m.Layers {
		m.Layers[i] = usualLayer(blocks(i))
	}
}

func usualLayer(mixer, mlp arch.Block) arch.Layer {
	return arch.Layer{{Norm: "input_layernorm", Block: mixer}, {Norm: "post_attention_layernorm", Block: mlp}}
}

// setHeads gives the model the config's grouped-query attention, with RoPE on all of each head.
func (m *model) setHeads(c *config) error {
	return cmp.Or(c.wantWholeRoPE(), m.setPartialHeads(c, 1))
}

// setNoPEHeads is setHeads without RoPE.
func (m *model) setNoPEHeads(c *config) error {
	m.KVHeads, m.HeadDim, m.RoPE = cmp.Or(c.KVHeads, m.Heads), cmp.Or(c.HeadDim, m.Hidden/m.Heads), noRoPE(16)
	return cmp.Or(checkKVHeads(m.KVHeads, m.Heads), checkSize("head_dim", m.HeadDim, 16, maxHeadDim))
}

// setPartialHeads takes the share of each head that RoPE rotates, unless the config says otherwise.
func (m *model) setPartialHeads(c *config, share float64) error {
	if err := m.setNoPEHeads(c); err != nil {
		return err
	}
	rotaryDims := rotaryDimsOf(m.HeadDim, cmp.Or(c.rope().PartialRotaryFactor, share))
	if err := checkSize("head_dim times partial_rotary_factor (or rotary_dim)", rotaryDims, 16, m.HeadDim); err != nil {
		return err
	}
	return m.setRoPE(c, rotaryDims)
}

// setMLAHeads takes the place of setHeads.
func (m *model) setMLAHeads(c *config, mla arch.MLA) error {
	if err := cmp.Or(checkMLA(mla), c.wantWholeRoPE()); err != nil {
		return err
	}
	m.KVHeads, m.HeadDim = 1, mla.NoPEDim+mla.RoPEDim
	return m.setRoPE(c, mla.RoPEDim)
}

func checkMLA(mla arch.MLA) error {
	return cmp.Or(checkLatentSizes(mla), checkSize("qk_rope_head_dim", mla.RoPEDim, 16, 64))
}

func checkLatentSizes(mla arch.MLA) (err error) {
	if mla.QueryRank != 0 {
		err = checkSize("q_lora_rank", mla.QueryRank, 8, maxWidth)
	}
	return cmp.Or(err,
		checkSize("kv_lora_rank", mla.Rank, 32, 512),
		checkSize("qk_nope_head_dim", mla.NoPEDim, 16, maxHeadDim),
		checkSize("v_head_dim", mla.ValueDim, 16, maxHeadDim),
	)
}

// setExperts gives the model the config's experts, whose width each family keeps under its own key.
func (m *model) setExperts(c *config, widthKey string, width int) error {
	m.Experts, m.TopK, m.ExpertWidth = cmp.Or(c.NumExperts, c.NumLocalExperts, c.NumRoutedExperts), c.TopK, width
	return cmp.Or(
		checkSize("num_experts (or num_local_experts, or n_routed_experts)", m.Experts, 1, maxExperts),
		checkSize("num_experts_per_tok", m.TopK, 1, min(m.Experts, ops.MaxTopK)),
		checkSize(widthKey, width, 8, maxWidth),
	)
}

// moe returns a MoE under the names that most families use.
func (m *model) moe(route ops.Route) arch.MoE {
	return m.separateExperts("mlp", "gate_proj", "up_proj", "down_proj", route)
}

// mixtralMoE returns a MoE under Mixtral's names.
func (m *model) mixtralMoE(route ops.Route) arch.MoE {
	return m.separateExperts("block_sparse_moe", "w1", "w3", "w2", route)
}

// separateExperts returns a MoE that has three tensors for each expert.
func (m *model) separateExperts(name, gate, up, down string, route ops.Route) arch.MoE {
	const expert = "experts." + arch.ExpertNumber + "."
	return arch.MoE{
		Name: name, Router: "gate", Route: route, Down: expert + down,
		GateUp: []weights.Part{weights.Whole(expert+gate, m.ExpertWidth), weights.Whole(expert+up, m.ExpertWidth)},
	}
}

// attention returns that of a family whose attention_bias goes for all four projections.
func (c *config) attention(norm arch.QKNorm, window int) arch.Attention {
	return arch.Attention{QKVBias: c.AttentionBias, OutBias: c.AttentionBias, QKNorm: norm, Window: window}
}

// denseMLP returns the MLP of a layer without experts. Its width must have passed checkDenseWidth.
func (c *config) denseMLP(bias bool) arch.MLP {
	return arch.MLP{Name: "mlp", Width: c.IntermediateSize, Bias: bias}
}
