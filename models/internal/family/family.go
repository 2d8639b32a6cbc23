// Package family turns a checkpoint's config.json into a description of its architecture.
//
// Each family is one function. It reads the settings that are its own, refuses those that shunt does not implement, and
// lists its layers' blocks. It allocates, loads and computes nothing.
package family

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"github.com/shunt/shunt/internal/modeldir"
	"github.com/shunt/shunt/models/internal/arch"
	"github.com/shunt/shunt/weights"
)

// families holds the function of each model_type.
var families = map[string]func(*model, *config) error{
	"deepseek_v2":        deepseekV2,
	"deepseek_v3":        deepseekV3,
	"deepseek_v32":       deepseekV32,
	"deepseek_v4":        deepseekV4,
	"gemma4":             gemma4,
	"gemma4_text":        textAlone(gemma4),
	"glm4_moe":           glm4MoE,
	"glm4_moe_lite":      glm4MoELite,
	"glm5_next":          glm5Next,
	"glm5_next_text":     textAlone(glm5Next),
	"glm_moe_dsa":        glmMoEDSA,
	"gpt_oss":            gptOSS,
	"granitemoe":         graniteMoE,
	"granitemoehybrid":   graniteHybrid,
	"kimi_k2":            deepseekV3,
	"kimi_k25":           kimiK25,
	"kimi_linear":        kimiLinear,
	"laguna":             laguna,
	"llama":              llama,
	"minimax_m2":         miniMaxM2,
	"minimax_m3_vl":      miniMaxM3,
	"minimax_m3_vl_text": textAlone(miniMaxM3),
	"mixtral":            mixtral,
	"nemotron_h":         nemotronH,
	"olmoe":              olmoe,
	"qwen2_moe":          qwen2MoE,
	"qwen3":              qwen3,
	"qwen3_5":            qwen35,
	"qwen3_5_moe":        qwen35MoE,
	"qwen3_5_moe_text":   textAlone(qwen35MoE),
	"qwen3_5_text":       textAlone(qwen35),
	"qwen3_moe":          qwen3MoE,
	"qwen3_next":         qwen3Next,
	"qwen3_vl_moe":       qwen3VLMoE,
	"qwen3_vl_moe_text":  textAlone(qwen3VLMoE),
	"qwen4_exp":          qwen4Exp,
	"qwen4_exp_text":     textAlone(qwen4Exp),
}

// respellings fill in the settings that all families have, for those that keep some under keys of their own.
var respellings = map[string]func(*config) error{"kimi_linear": respellKimiLinear, "nemotron_h": respellNemotronH}

// textAlone takes a family that has a vision tower, and returns that of its text model saved alone.
func textAlone(family func(*model, *config) error) func(*model, *config) error {
	return func(m *model, c *config) error {
		err := family(m, c)
		m.Names.Body, m.Names.OrBody = m.Names.OrBody, m.Names.Body
		return err
	}
}

// Names returns each model_type that shunt serves, sorted.
func Names() []string { return slices.Sorted(maps.Keys(families)) }

// Describe reads the config.json in a folder, with the overrides of modeldir.ReadConfig.
func Describe(dir, overrides string) (*arch.Model, error) {
	path := filepath.Join(dir, modeldir.ConfigName)
	text, err := modeldir.ReadConfig(dir, overrides)
	if errors.Is(err, fs.ErrNotExist) {
		err = cmp.Or(weights.ExplainFolder(dir), fmt.Errorf("reading the model's settings: %w", err))
	}
	if err != nil {
		return nil, err
	}
	m, err := describe([]byte(text))
	if err != nil && overrides != "" {
		return nil, fmt.Errorf("%s, as overridden: %w", path, err)
	} else if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	if modeldir.IsGGUF(dir) {
		return m, fitToGGUF(m, dir)
	}
	if m.Scheme.Method == "" {
		if m.Scheme, err = schemeElsewhere(dir); err != nil {
			return nil, err
		}
	}
	return m, nil
}

func describe(text []byte) (*arch.Model, error) {
	c, err := parseConfig(text, "text_config")
	if err != nil {
		return nil, err
	}
	family, ok := families[c.ModelType]
	if !ok {
		return nil, fmt.Errorf("model_type is %q, and shunt serves %s", c.ModelType, strings.Join(Names(), ", "))
	}
	if respell := respellings[c.ModelType]; respell != nil {
		if err := respell(c); err != nil {
			return nil, err
		}
	}
	m, err := newModel(c)
	if err != nil {
		return nil, err
	}
	if err := family(m, c); err != nil {
		return nil, err
	}
	if err := cmp.Or(c.wantSiLU(), c.refuseIgnored(m)); err != nil { // a family that has another activation clears hidden_act
		return nil, err
	}
	for draft := range min(c.draftLayers(), maxLayers) {
		m.Names.Extras = append(m.Names.Extras, m.Names.Layer(c.Layers+draft))
	}
	return &m.Model, nil
}
