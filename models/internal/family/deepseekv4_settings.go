package family

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/shunt/shunt/models/internal/arch"
	"github.com/shunt/shunt/ops"
)

// The layer_types of deepseekV4.
const (
	windowOnly        = slidingAttention
	compressedSparse  = "compressed_sparse_attention"
	heavilyCompressed = "heavily_compressed_attention"
)

// deepseekV4Settings has both spellings of a config: DeepSeek's, and the one that transformers saves.
type deepseekV4Settings struct {
	Ratios []int          `json:"compress_ratios"` // by layer, in place of layer_types
	Rates  map[string]int `json:"compress_rates"`  // by type of layer

	RotaryDims    int     `json:"qk_rope_head_dim"`
	CompressTheta float64 `json:"compress_rope_theta"`
	RoPE          struct {
		Main, Compress ropeSettings
	} `json:"rope_parameters"`

	HashLayers int      `json:"num_hash_layers"`
	MLPTypes   []string `json:"mlp_layer_types"`
	Scale      float32  `json:"routed_scaling_factor"`
	Limit      float32  `json:"swiglu_limit"`
	ExpertType string   `json:"expert_dtype"`
}

// read returns the attention of each type of layer.
func (d *deepseekV4Settings) read(m *model, c *config) (map[string]arch.CompressedAttention, error) {
	*d = deepseekV4Settings{
		Rates:      map[string]int{compressedSparse: 4, heavilyCompressed: 128},
		HashLayers: 3,
	}
	var window arch.CompressedAttention
	var indexer arch.Indexer
	if err := cmp.Or(c.decode(d), c.decode(&window), c.decode(&indexer), c.decode(&m.Streams)); err != nil {
		return nil, err
	}
	m.KVHeads, m.HeadDim = 1, c.HeadDim
	d.RotaryDims = cmp.Or(d.RotaryDims, rotaryDimsOf(c.HeadDim, c.PartialRotaryFactor))
	if err := cmp.Or(
		checkSize("head_dim", m.HeadDim, 32, 512), checkSize("num_key_value_heads", cmp.Or(c.KVHeads, 1), 1, 1),
		checkSize("qk_rope_head_dim", d.RotaryDims, 16, m.HeadDim), checkSize("q_lora_rank", window.QueryRank, 8, maxWidth),
		checkSize("o_groups", window.Groups, 1, m.Heads), checkSize("num_attention_heads", m.Heads, max(window.Groups, 1), maxHeads),
		checkSize("o_lora_rank", window.OutRank, 8, maxWidth), checkSize("sliding_window", window.Window, 1, maxPositions),
		checkHyperConnections(m.Streams), checkIndexer(indexer, d.RotaryDims), d.setLayerTypes(c), d.setExperts(m, c),
		c.want(map[string]any{"attention_bias": false, "rope_interleave": true}),
	); err != nil {
		return nil, err
	}
	plain, stretched, err := d.ropes(m, c)
	sparse, heavy := window, window
	window.RoPE, sparse.RoPE, heavy.RoPE = plain, stretched, stretched
	sparse.Ratio, sparse.Indexer, heavy.Ratio = d.Rates[compressedSparse], indexer, d.Rates[heavilyCompressed]
	for _, a := range []arch.CompressedAttention{sparse, heavy} {
		if a.Ratio < 1 || a.Ratio&(a.Ratio-1) != 0 || a.Ratio > a.Window/a.Series() {
			err = fmt.Errorf("compress_rates has %d, and each must be a power of two whose tokens fit the sliding_window of %d", a.Ratio, a.Window)
		}
	}
	return map[string]arch.CompressedAttention{windowOnly: window, compressedSparse: sparse, heavilyCompressed: heavy}, err
}

func checkHyperConnections(s arch.Streams) error {
	err := cmp.Or(checkSize("hc_mult", s.Count, 1, ops.MaxStreams), checkSize("hc_sinkhorn_iters", s.Iterations, 1, 100))
	if err == nil && s.Eps <= 0 {
		return errors.New("hc_eps is missing or not positive")
	}
	return err
}

// ropes returns that of the layers with only a window, and that of the others. Only the second is stretched, and YaRN leaves its
// amplitude alone.
func (d *deepseekV4Settings) ropes(m *model, c *config) (plain, stretched arch.RoPE, err error) {
	main, compress := d.RoPE.Main, d.RoPE.Compress
	for _, share := range []float64{c.PartialRotaryFactor, main.PartialRotaryFactor, compress.PartialRotaryFactor} {
		if share != 0 && rotaryDimsOf(m.HeadDim, share) != d.RotaryDims {
			return plain, stretched, fmt.Errorf("partial_rotary_factor is %g, and qk_rope_head_dim is %d of %d", share, d.RotaryDims, m.HeadDim)
		}
	}
	if compress.Theta == 0 || c.RopeScaling != (ropeSettings{}) {
		main, compress = ropeSettings{Theta: c.rope().Theta}, c.rope()
		compress.Theta, compress.AttentionFactor = d.CompressTheta, cmp.Or(compress.AttentionFactor, 1)
	}
	c.read["rope_parameters.main"], c.read["rope_parameters.compress"] = true, true
	if err := m.setRoPEFrom(c, compress, d.RotaryDims); err != nil {
		return plain, stretched, fmt.Errorf("with compress_rope_theta: %w", err)
	}
	stretched = m.RoPE
	err = m.setRoPEFrom(c, main, d.RotaryDims)
	return m.RoPE, stretched, err
}

func (d *deepseekV4Settings) setLayerTypes(c *config) error {
	if c.LayerTypes == nil {
		for _, ratio := range d.Ratios {
			kind := map[int]string{0: windowOnly, 4: compressedSparse, 128: heavilyCompressed}[ratio]
			c.LayerTypes = append(c.LayerTypes, cmp.Or(kind, fmt.Sprint("a ratio of ", ratio)))
		}
	}
	if d.MLPTypes == nil {
		hashed := min(max(d.HashLayers, 0), c.Layers)
		d.MLPTypes = append(slices.Repeat([]string{"hash_moe"}, hashed), slices.Repeat([]string{"moe"}, c.Layers-hashed)...)
	}
	return cmp.Or(
		c.checkLayerTypes("layer_types (or compress_ratios)", windowOnly, compressedSparse, heavilyCompressed),
		c.checkLayerList("mlp_layer_types", d.MLPTypes, "hash_moe", "moe"),
	)
}

func (d *deepseekV4Settings) setExperts(m *model, c *config) error {
	if d.Scale <= 0 || d.Limit <= 0 {
		return errors.New("routed_scaling_factor or swiglu_limit is missing or not positive")
	}
	return cmp.Or(m.Scheme.SetExpertType(d.ExpertType), m.setExperts(c, "moe_intermediate_size", c.ExpertWidth), c.want(map[string]any{
		"scoring_func": "sqrtsoftplus", "topk_method": "noaux_tc", "norm_topk_prob": true, "n_shared_experts": 1.0, "mlp_bias": false,
	}))
}
