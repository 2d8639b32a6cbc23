package family

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
)

// config holds the settings that families share. One that is absent takes transformers' default where all
// families have the same, and is an error elsewhere: a wrong guess would give fluent nonsense.
type config struct {
	settings

	ModelType         string  `json:"model_type"`
	VocabSize         int     `json:"vocab_size"`
	HiddenSize        int     `json:"hidden_size"`
	IntermediateSize  int     `json:"intermediate_size"`
	Layers            int     `json:"num_hidden_layers"`
	Heads             int     `json:"num_attention_heads"`
	KVHeads           int     `json:"num_key_value_heads"`
	HeadDim           int     `json:"head_dim"`
	MaxPositions      int     `json:"max_position_embeddings"`
	RMSNormEps        float32 `json:"rms_norm_eps"`
	HiddenAct         string  `json:"hidden_act"`
	AttentionBias     bool    `json:"attention_bias"`
	MLPBias           bool    `json:"mlp_bias"`
	TieWordEmbeddings bool    `json:"tie_word_embeddings"`

	LayerTypes    []string `json:"layer_types"`
	SlidingWindow *int     `json:"sliding_window"`

	NumExperts       int `json:"num_experts"`
	NumLocalExperts  int `json:"num_local_experts"`
	NumRoutedExperts int `json:"n_routed_experts"`
	TopK             int `json:"num_experts_per_tok"`
	ExpertWidth      int `json:"moe_intermediate_size"`

	// Each counts the draft layers after the last, for multi-token prediction.
	NextLayers int `json:"num_nextn_predict_layers"`
	MTPLayers  int `json:"num_mtp_layers"`
	MTPModules int `json:"num_mtp_modules"`

	RopeTheta           float64      `json:"rope_theta"`
	PartialRotaryFactor float64      `json:"partial_rotary_factor"`
	TrainedPositions    float64      `json:"original_max_position_embeddings"`
	RopeScaling         ropeSettings `json:"rope_scaling"`
	RopeParameters      ropeSettings `json:"rope_parameters"`

	DType        string          `json:"dtype"`
	TorchDType   string          `json:"torch_dtype"`
	Quantization json.RawMessage `json:"quantization_config"`

	layerTypesRead bool
}

// The largest dimensions that a config may ask for.
const (
	maxLayers    = 1 << 10
	maxExperts   = 1 << 10
	maxHeads     = 1 << 10
	maxHeadDim   = 256
	wideHeadDim  = 512 // the one size beyond that
	maxStateDim  = 128 // of each side of a recurrent head's state
	maxWidth     = 1 << 18
	maxVocab     = 1 << 22
	maxPositions = 1 << 30
)

// parseConfig takes a key as parseSettings does.
func parseConfig(text []byte, nestedKey string) (*config, error) {
	s, err := parseSettings(text, nestedKey)
	if err != nil {
		return nil, err
	}
	c := &config{settings: s}
	return c, c.decode(c)
}

func isSiLU(activation string) bool {
	return activation == "" || activation == "silu" || activation == "swish"
}

func (c *config) wantSiLU() error {
	if !isSiLU(c.HiddenAct) {
		return fmt.Errorf("hidden_act is %q, and only silu is implemented", c.HiddenAct)
	}
	return nil
}

func (c *config) checkDenseWidth() error {
	return checkSize("intermediate_size", c.IntermediateSize, 8, maxWidth)
}

// checkLayerList checks a setting that gives each layer one of some kinds. It may go on past the last layer, as it does when a
// user lowers num_hidden_layers.
func (c *config) checkLayerList(key string, list []string, kinds ...string) error {
	if len(list) < c.Layers {
		return fmt.Errorf("%s has %d entries, and num_hidden_layers is %d", key, len(list), c.Layers)
	}
	for _, kind := range list[:c.Layers] {
		if !slices.Contains(kinds, kind) {
			return fmt.Errorf("%s has %q, and %s has only %s", key, kind, c.ModelType, strings.Join(kinds, ", "))
		}
	}
	return nil
}

// The names that layer_types has for kinds of layer.
const (
	fullAttention    = "full_attention"
	slidingAttention = "sliding_attention"
	linearAttention  = "linear_attention"
	indexedAttention = "indexed_attention" // which is sparse
)

// checkLayerTypes is checkLayerList for LayerTypes, which a family may have filled in from another key.
func (c *config) checkLayerTypes(key string, kinds ...string) error {
	c.layerTypesRead = true
	return c.checkLayerList(key, c.LayerTypes, kinds...)
}

// layersOf says which layers are of the one kind that a family has besides full attention: by layer_types or, without
// that, by the family's rule.
func (c *config) layersOf(kind string, rule func(layer int) bool) ([]bool, error) {
	c.layerTypesRead = true
	if c.LayerTypes != nil && len(c.LayerTypes) != c.Layers {
		return nil, fmt.Errorf("layer_types has %d entries, and num_hidden_layers is %d", len(c.LayerTypes), c.Layers)
	}
	is := make([]bool, c.Layers)
	for layer := range is {
		if c.LayerTypes == nil {
			is[layer] = rule(layer)
			continue
		}
		is[layer] = c.LayerTypes[layer] == kind
		if !is[layer] && c.LayerTypes[layer] != fullAttention {
			return nil, fmt.Errorf("layer_types has %q, which is not implemented for this %s config", c.LayerTypes[layer], c.ModelType)
		}
	}
	return is, nil
}

// windows returns each layer's sliding window, or 0. It takes the size that the family has by default.
func (c *config) windows(size int, rule func(layer int) bool) ([]int, error) {
	if c.SlidingWindow != nil {
		size = *c.SlidingWindow
	} else if c.isNull("sliding_window") {
		size = 0
	}
	windowed, err := c.layersOf(slidingAttention, rule)
	windows := make([]int, len(windowed))
	for layer := range windows {
		if windowed[layer] {
			windows[layer], err = size, checkSize("sliding_window", size, 1, maxPositions)
		}
	}
	return windows, err
}

func checkKVHeads(kvHeads, heads int) error {
	if err := checkSize("num_key_value_heads", kvHeads, 1, heads); err != nil || heads%kvHeads == 0 {
		return err
	}
	return fmt.Errorf("num_key_value_heads is %d, which does not divide %d heads", kvHeads, heads)
}

// checkTaps checks the length of a short convolution.
func checkTaps(key string, taps int) error {
	if taps < 2 || taps > 8 {
		return fmt.Errorf("%s is %d, and must be from 2 to 8", key, taps)
	}
	return nil
}

func checkSize(key string, value, multiple, most int) error {
	switch {
	case value == 0:
		return fmt.Errorf("%s is missing or 0", key)
	case value < 0 || value > most:
		return fmt.Errorf("%s is %d, and must be from %d to %d", key, value, multiple, most)
	case value%multiple != 0:
		return fmt.Errorf("%s is %d, and must be a multiple of %d", key, value, multiple)
	}
	return nil
}
