package models

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"os"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/shunt/shunt/ops"
)

// config holds the settings that families share. One that is absent takes transformers' default where all
// families have the same, and is an error elsewhere: a wrong guess would give fluent nonsense.
type config struct {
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
	TieWordEmbeddings bool    `json:"tie_word_embeddings"`

	NumExperts      int  `json:"num_experts"`
	NumLocalExperts int  `json:"num_local_experts"`
	TopK            int  `json:"num_experts_per_tok"`
	NormTopKProb    bool `json:"norm_topk_prob"`

	RopeTheta           float64       `json:"rope_theta"`
	PartialRotaryFactor float64       `json:"partial_rotary_factor"`
	RopeScaling         *ropeSettings `json:"rope_scaling"`
	RopeParameters      *ropeSettings `json:"rope_parameters"`

	Quantization *struct {
		Method string `json:"quant_method"`
	} `json:"quantization_config"`

	text []byte
}

// The largest dimensions that a config may ask for.
const (
	maxLayers    = 1 << 10
	maxExperts   = 1 << 10
	maxHeadDim   = 256
	maxWidth     = 1 << 18
	maxVocab     = 1 << 22
	maxPositions = 1 << 30
)

func readConfig(path string) (*config, error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return nil, fmt.Errorf("reading the model's settings: %w", err)
	}
	// Editors on Windows add a byte-order mark, or save as UTF-16.
	if text, _, err = transform.Bytes(unicode.BOMOverride(transform.Nop), text); err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	c := &config{text: text}
	if err := c.decode(c); err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return c, nil
}

// decode reads settings, such as a family's own, into a struct. Those that are absent keep their values.
func (c *config) decode(settings any) error {
	err := json.Unmarshal(c.text, settings)
	if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		return fmt.Errorf("%s cannot be a JSON %s", cmp.Or(wrong.Field, "the file"), wrong.Value)
	}
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		return fmt.Errorf("line %d: %w", 1+bytes.Count(c.text[:syntax.Offset], []byte("\n")), err)
	}
	return err
}

func (c *config) shape() (Shape, error) {
	if c.Quantization != nil {
		return Shape{}, fmt.Errorf("the weights are quantised (%q); use the model's BF16, F16 or F32 checkpoint", c.Quantization.Method)
	}
	if c.HiddenAct != "" && c.HiddenAct != "silu" && c.HiddenAct != "swish" {
		return Shape{}, fmt.Errorf("hidden_act is %q, and only silu is implemented", c.HiddenAct)
	}
	if c.RMSNormEps <= 0 {
		return Shape{}, errors.New("rms_norm_eps is missing or not positive")
	}
	s := Shape{
		Family: c.ModelType, Vocab: c.VocabSize, Hidden: c.HiddenSize, Layers: c.Layers, MaxPositions: c.MaxPositions,
		Heads: c.Heads, KVHeads: cmp.Or(c.KVHeads, c.Heads), HeadDim: cmp.Or(c.HeadDim, c.HiddenSize/max(c.Heads, 1)),
	}
	if err := cmp.Or(
		checkSize("vocab_size", s.Vocab, 1, maxVocab),
		checkSize("hidden_size", s.Hidden, 8, maxWidth),
		checkSize("num_hidden_layers", s.Layers, 1, maxLayers),
		checkSize("max_position_embeddings", s.MaxPositions, 1, maxPositions),
		checkSize("num_attention_heads", s.Heads, 1, maxWidth/maxHeadDim),
		checkSize("num_key_value_heads", s.KVHeads, 1, s.Heads),
		checkSize("head_dim", s.HeadDim, 16, maxHeadDim),
	); err != nil {
		return Shape{}, err
	}
	if s.Heads%s.KVHeads != 0 {
		return Shape{}, fmt.Errorf("num_key_value_heads is %d, which does not divide %d heads", s.KVHeads, s.Heads)
	}
	return s, nil
}

// setExperts gives the model the config's experts, whose width each family keeps under its own key.
func (m *Model) setExperts(c *config, widthKey string, width int) error {
	m.Experts, m.TopK, m.ExpertWidth = cmp.Or(c.NumExperts, c.NumLocalExperts), c.TopK, width
	return cmp.Or(
		checkSize("num_experts (or num_local_experts)", m.Experts, 1, maxExperts),
		checkSize("num_experts_per_tok", m.TopK, 1, min(m.Experts, ops.MaxTopK)),
		checkSize(widthKey, width, 8, maxWidth),
	)
}

// limitToWindow shortens the context to a sliding window, inside which it equals full attention.
func (m *Model) limitToWindow(window int) {
	if window > 0 {
		m.MaxPositions = min(m.MaxPositions, window)
	}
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
