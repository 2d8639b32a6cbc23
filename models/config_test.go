package models

import (
	"encoding/json"
	"errors"
	"io/fs"
	"maps"
	"math"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"github.com/shunt/shunt/models/internal/arch"
)

type object = map[string]any

// null is a value that edited writes, where nil removes the key.
var null *int

// edited returns a folder with a tiny checkpoint's config, changed. A nil value removes a key.
func edited(t *testing.T, family string, changes map[string]any) string {
	t.Helper()
	var settings map[string]any
	must(0, json.Unmarshal(must(os.ReadFile(filepath.Join("testdata", family, "config.json"))), &settings))
	maps.Copy(settings, changes)
	maps.DeleteFunc(settings, func(_ string, value any) bool { return value == nil })
	return folderWith(t, must(json.Marshal(settings)))
}

func folderWith(t *testing.T, config []byte) string {
	t.Helper()
	dir := t.TempDir()
	must(0, os.WriteFile(filepath.Join(dir, "config.json"), config, 0o600))
	return dir
}

func TestConfigsAreRefusedByName(t *testing.T) {
	for want, changes := range map[string]map[string]any{
		`model_type is "phimoe"`:         {"model_type": "phimoe"},
		"hidden_size is missing":         {"hidden_size": nil},
		"hidden_size is 50":              {"hidden_size": 50},
		"hidden_size cannot be":          {"hidden_size": "48"},
		"rms_norm_eps":                   {"rms_norm_eps": nil},
		"rope_theta":                     {"rope_theta": nil},
		"longrope":                       {"rope_scaling": map[string]any{"rope_type": "longrope"}},
		"num_experts_per_tok is 12":      {"num_experts_per_tok": 12},
		"num_key_value_heads is 3":       {"num_key_value_heads": 3},
		"num_hidden_layers is 100000000": {"num_hidden_layers": 100_000_000},
		"must be from 1 to 1024":         {"num_experts": 1025},
		"num_experts_per_tok is 33":      {"num_experts": 64, "num_experts_per_tok": 33},
		"head_dim is 272":                {"head_dim": 272},
		`hidden_act is "gelu"`:           {"hidden_act": "gelu"},
		"weight_block_size":              {"quantization_config": map[string]any{"quant_method": "fp8", "weight_block_size": []int{64, 64}}},
	} {
		if _, err := Open(edited(t, "qwen3_moe", changes), Precision{}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%v: got %v, want an error with %q", changes, err, want)
		}
	}
}

func TestYaRNLengthensTheContext(t *testing.T) {
	for factor, want := range map[float64]int{2: 512, 16: 2048} {
		yarn := map[string]any{"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": 128}
		if got := must(Open(edited(t, "qwen3_moe", map[string]any{"rope_scaling": yarn}), Precision{})).MaxPositions; got != want {
			t.Errorf("a factor of %g gives a context of %d, want %d", factor, got, want)
		}
	}
}

func TestRopeScalingBesideRopeParameters(t *testing.T) {
	open := func(scaling any, parameters object) arch.RoPE {
		maps.Copy(parameters, object{"rope_theta": 100, "partial_rotary_factor": 0.5})
		changes := object{"rope_scaling": scaling, "rope_parameters": parameters, "rope_theta": nil, "partial_rotary_factor": nil, "head_dim": 64}
		return must(Open(edited(t, "qwen3_next", changes), Precision{})).arch.RoPE
	}
	yarn := func() object { return object{"rope_type": "yarn", "factor": 4} }
	want := open(nil, yarn())
	for name, got := range map[string]arch.RoPE{"added": open(yarn(), object{"rope_type": "default"}), "empty": open(object{}, yarn())} {
		if !reflect.DeepEqual(got, want) {
			t.Errorf("an %s rope_scaling gives %v, want %v", name, got, want)
		}
	}
}

func TestFamiliesRefuseWhatTheyDoNotImplement(t *testing.T) {
	for _, c := range []struct {
		family, key string
		value       any
	}{
		{"llama", "partial_rotary_factor", 0.5},
		{"llama", "layer_types", []string{"full_attention", "sliding_attention"}},
		{"qwen3_moe", "rope_scaling", object{"factor": 4}},
		{"qwen3_moe", "rope_scaling", object{"full_attention": object{"rope_type": "yarn", "factor": 4}}},
		{"gpt_oss", "layer_types", []string{"full_attention"}},
		{"gpt_oss", "sliding_window", -1},
		{"gpt_oss", "rope_scaling", nil},
		{"deepseek_v2", "norm_topk_prob", true},
		{"deepseek_v3", "scoring_func", "softmax"},
		{"deepseek_v3", "topk_method", "greedy"},
		{"deepseek_v3", "moe_layer_freq", 2},
		{"deepseek_v3", "n_group", 2},
		{"deepseek_v3", "routed_scaling_factor", nil},
		{"deepseek_v3", "first_k_dense_replace", nil},
		{"deepseek_v3", "kv_lora_rank", 1024},
		{"deepseek_v32", "index_topk", nil},
		{"deepseek_v32", "index_head_dim", 256},
		{"deepseek_v32", "index_n_heads", 128},
		{"qwen3_next", "linear_key_head_dim", 256},
		{"deepseek_v32", "index_topk_freq", 4},
		{"deepseek_v32", "q_lora_rank", nil},
		{"deepseek_v32", "layer_types", []string{"indexed_attention", "full_attention"}},
		{"glm_moe_dsa", "indexer_types", []string{"shared", "full", "full"}},
		{"glm_moe_dsa", "index_topk_pattern", "FXF"},
		{"glm_moe_dsa", "index_kpool", 4},
		{"deepseek_v4-fp4", "compress_ratios", []int{4, 2}},
		{"deepseek_v4-fp4", "sliding_window", 64},
		{"deepseek_v4-fp4", "expert_dtype", "int4"},
		{"deepseek_v4-fp4", "hc_mult", 8},
		{"deepseek_v4-fp4", "o_groups", 0},
		{"deepseek_v4-fp4", "scoring_func", "sigmoid"},
		{"minimax_m3_vl_text", "index_n_heads", 1},
		{"minimax_m3_vl_text", "index_local_blocks", 0},
		{"minimax_m3_vl_text", "swiglu_alpha", 1},
		{"minimax_m3_vl_text", "attention_output_gate", true},
		{"qwen3_vl_moe_text", "norm_topk_prob", false},
		{"glm4_moe_lite", "mlp_layer_types", []string{"dense"}},
		{"glm4_moe", "partial_rotary_factor", 0.3},
		{"minimax_m2", "attn_type_list", []int{1, 0}},
		{"minimax_m2", "qk_norm_type", "per_head"},
		{"qwen2_moe", "shared_expert_intermediate_size", nil},
		{"qwen3_next", "linear_num_value_heads", 3},
		{"qwen3_next", "layer_types", []string{"linear_attention", "mamba"}},
		{"qwen3_next", "output_gate_type", "sigmoid"},
		{"qwen3_5_moe", "text_config", "qwen"},
		{"gemma4_text", "hidden_size_per_layer_input", nil},
		{"gemma4_text", "num_kv_shared_layers", 1},
		{"gemma4_text", "use_bidirectional_attention", "all"},
		{"gemma4_text", "hidden_activation", "gelu"},
		{"gemma4_text", "layer_types", []string{"full_attention", "sliding_attention"}},
		{"gemma4_text", "per_layer_config", object{"1": object{"sliding_window": 8}}},
		{"gemma4_text", "rope_parameters", object{"rope_type": "default", "rope_theta": 1e4}},
		{"gemma4_text", "rope_scaling", object{"rope_type": "linear", "factor": 4}},
		{"nemotron_h", "hybrid_override_pattern", "MX"},
		{"nemotron_h", "mlp_hidden_act", "silu"},
		{"nemotron_h", "mamba_num_heads", 3},
		{"nemotron_h", "time_step_limit", []float64{0.001, 100}},
		{"nemotron_h", "sliding_window", 8},
		{"nemotron_h", "moe_latent_size", 12},
		{"kimi_linear", "mla_use_nope", false},
		{"kimi_linear", "attn_res_block_size", 12},
		{"kimi_linear", "linear_attn_config", object{"kda_layers": []int{1}, "use_full_rank_gate": true}},
		{"glm5_next_text", "qk_rope_head_dim", 16},
		{"glm5_next_text", "index_kpool", 3},
		{"glm5_next_text", "index_kpool_always_select_tail", false},
		{"qwen4_exp_text", "indexer_kv_heads", 2},
		{"qwen4_exp_text", "output_gate_type", "tanh"},
		{"qwen4_exp_text", "ple_layer_ids", []int{0}},
		{"qwen4_exp_text", "ngram_size", 9},
		{"qwen4_exp_text", "eos_token_id", nil},
		{"granitemoehybrid", "mamba_proj_bias", true},
		{"granitemoehybrid", "position_embedding_type", "alibi"},
		{"deepseek_v3", "index_topk", 2048},
		{"qwen3_moe", "dual_chunk_attention_config", object{"chunk_size": 131072}},
		{"qwen3_moe", "routed_scaling_factor", 2.5},
		{"qwen3_moe", "scoring_func", "sigmoid"},
		{"qwen3", "is_causal", false},
		{"qwen3", "per_layer_config", object{"1": object{"sliding_window": 8}}},
		{"llama", "attention_chunk_size", 64},
		{"llama", "final_logit_softcapping", 30},
		{"llama", "embedding_multiplier", 12},
		{"llama", "no_rope_layers", []int{1, 0}},
		{"llama", "rotary_dim", 8},
		{"llama", "rope_scaling", object{"rope_type": "yarn", "factor": 4, "attn_factor": 0.88}},
		{"llama", "rope_scaling", object{"rope_type": "linear", "factor": 4, "alpha": 1000}},
		{"qwen3", "rope_parameters", object{"rope_type": "default", "rope_theta": 1e4, "short_factor": []int{1, 2}}},
		{"llama", "quantization", object{"bits": 4, "group_size": 64}},
		{"olmoe", "sliding_window", 8},
		{"mixtral", "norm_topk_prob", false},
		{"glm4_moe", "swiglu_limit", 10},
		{"gpt_oss", "swiglu_alpha", 1},
		{"gpt_oss", "sliding_window", null},
		{"deepseek_v3", "norm_topk_prob", null},
		{"deepseek_v3", "rope_interleave", null},
		{"deepseek_v32", "sliding_window", 8},
		{"deepseek_v4", "partial_rotary_factor", 1},
		{"olmoe", "clip_qkv", 8},
		{"minimax_m2", "sliding_window", 8},
		{"glm4_moe", "partial_rotary_factor", 0.499},
		{"glm5_next_text", "linear_attn_config", object{"safe_gate": false}},
		{"glm5_next_text", "hc_eps", -1},
		{"kimi_linear", "use_grouped_topk", false},
		{"nemotron_h", "mamba_dt_limit", []float64{0.001, 100}},
		{"gemma4_text", "partial_rotary_factor", 0.5},
		{"gemma4_text", "rope_parameters", forBothTypes(object{"rope_type": "default", "rope_theta": 1e4, "alpha": 1000})},
		{"laguna", "rope_parameters", forBothTypes(object{"rope_type": "yarn", "rope_theta": 1e4, "factor": 4, "attn_factor": 0.88})},
	} {
		_, err := Open(edited(t, c.family, object{c.key: c.value}), Precision{})
		if err == nil || !strings.Contains(err.Error(), c.key) {
			t.Errorf("%s with %s %v: got %v", c.family, c.key, c.value, err)
		}
	}
}

func TestDecaysWithoutAFloorAreRefused(t *testing.T) {
	_, err := Open(edited(t, "glm5_next_text", object{"linear_attn_config": nil, "linear_lower_bound": null}), Precision{})
	wantError(t, err, "linear_lower_bound is null")
}

func forBothTypes(rope object) object {
	return object{"full_attention": rope, "sliding_attention": rope}
}

// transformers and vLLM read each pair of configs as the same model.
func TestSpellingsOfOneModel(t *testing.T) {
	yarn := func(trained int) object {
		return object{"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": trained}
	}
	for name, c := range map[string]struct {
		family    string
		got, want object
	}{
		"a window of null": {"qwen3_moe", object{"use_sliding_window": true, "sliding_window": null}, object{"use_sliding_window": false}},
		"the trained context at the top level": {
			"qwen3_moe", object{"rope_scaling": yarn(512), "original_max_position_embeddings": 64}, object{"rope_scaling": yarn(64)},
		},
		"stale numbers beside a text_config": {"qwen3_5_moe", object{"rms_norm_eps": 0.5, "rope_parameters": object{"rope_theta": 7}}, nil},
		"null beside a text_config":          {"gemma4", object{"sliding_window": null}, nil},
	} {
		got, want := must(Open(edited(t, c.family, c.got), Precision{})).arch, must(Open(edited(t, c.family, c.want), Precision{})).arch
		if !reflect.DeepEqual(got, want) {
			t.Errorf("%s gives\n%+v, want\n%+v", name, got, want)
		}
	}
}

func TestMLAGainGoesWithAnyScaling(t *testing.T) {
	linear := object{"rope_type": "linear", "factor": math.E, "mscale_all_dim": 10}
	if got := must(Open(edited(t, "deepseek_v3", object{"rope_scaling": linear}), Precision{})).arch.RoPE.MLAGain; math.Abs(got-4) > 1e-9 {
		t.Errorf("got %g, want 4", got)
	}
}

func TestIgnoredFeatureIsFoundInTheTextConfig(t *testing.T) {
	config := strings.Replace(string(must(os.ReadFile("testdata/kimi_k25/config.json"))), `"kv_lora_rank"`, `"index_topk": 2048, "kv_lora_rank"`, 1)
	config = strings.Replace(config, "{", `{"index_topk": null,`, 1)
	_, err := Open(folderWith(t, []byte(config)), Precision{})
	wantError(t, err, "index_topk is set, and shunt does not implement sparse attention for kimi_k25")
}

func TestSettingsThatChangeNothingAreAccepted(t *testing.T) {
	for name, settings := range map[string]string{
		"features that are off": `"index_topk": null, "no_rope_layers": [], "dual_chunk_attention_config": {}, "rope_interleaved": false,
			"attn_logit_softcapping": 0.0, "logit_scale": 1, "is_causal": true`,
		"a window that is off":     `"sliding_window": 8, "use_sliding_window": false`,
		"a window that holds all":  `"sliding_window": 1000000`,
		"a training tool's notes":  `"unsloth_version": "2025.1", "is_llama_config": true`,
		"Python's numbers, unread": `"time_step_limit": [0.0, Infinity], "loss": NaN`,
	} {
		config := strings.Replace(string(must(os.ReadFile("testdata/llama/config.json"))), "{", "{"+settings+",", 1)
		if _, err := Open(folderWith(t, []byte(config)), Precision{}); err != nil {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func TestHarmlessRoPESettingsAreAccepted(t *testing.T) {
	scaling := object{"rope_type": "yarn", "factor": 4, "finetuned": true, "attn_factor": 1, "mrope_section": []int{2, 2}, "dynamic": false}
	if _, err := Open(edited(t, "llama", object{"rope_scaling": scaling}), Precision{}); err != nil {
		t.Error(err)
	}
}

func TestInfinityIsNotTakenForTheDefault(t *testing.T) {
	config := strings.Replace(string(must(os.ReadFile("testdata/gpt_oss/config.json"))), `"swiglu_limit":`, `"swiglu_limit": Infinity, "was":`, 1)
	_, err := Open(folderWith(t, []byte(config)), Precision{})
	wantError(t, err, "swiglu_limit cannot be")
}

func TestSchemesOutsideTheConfig(t *testing.T) {
	for _, c := range []struct{ file, text, want string }{
		{"hf_quant_config.json", `{"quantization": {"quant_algo": "NVFP4_AWQ"}}`, `hf_quant_config.json: quant_algo is "NVFP4_AWQ"`},
		{"hf_quant_config.json", `{"quantization": {"quant_algo": null, "kv_cache_quant_algo": "FP8"}}`, ""},
		{"quantize_config.json", `{"bits": 4}`, "quantize_config.json: it says that the weights have 4 bits"},
		{"quant_config.json", `{"w_bit": 4}`, "quant_config.json: it says that the weights have 4 bits"},
	} {
		dir := edited(t, "qwen3_moe", nil)
		must(0, os.WriteFile(filepath.Join(dir, c.file), []byte(c.text), 0o600))
		_, err := Open(dir, Precision{})
		wantError(t, err, c.want)
	}
}

// wantError takes "" for no error.
func wantError(t *testing.T, err error, want string) {
	t.Helper()
	if (err == nil) != (want == "") || err != nil && !strings.Contains(err.Error(), want) {
		t.Errorf("got the error %v, want %q", err, want)
	}
}

func TestPrecisionsAreRefusedByName(t *testing.T) {
	for want, p := range map[string]Precision{
		`quantization is "nf4"`: {Quantization: "nf4"}, "already fp8": {Quantization: "int8"}, `type is "int8"`: {Cache: "int8"},
	} {
		if _, err := Open("testdata/kimi_k2", p); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%+v: got %v, want an error with %q", p, err, want)
		}
	}
}

// No number, left out or made absurd, may crash the description of a model.
func TestEverySettingMayBeWrong(t *testing.T) {
	dir := t.TempDir()
	for _, path := range must(filepath.Glob("testdata/*/config.json")) {
		var settings object
		must(0, json.Unmarshal(must(os.ReadFile(path)), &settings))
		for key, right := range settings {
			if _, number := right.(float64); !number {
				continue
			}
			for _, wrong := range []any{nil, -8, 1 << 62} {
				settings[key] = wrong
				must(0, os.WriteFile(filepath.Join(dir, "config.json"), must(json.Marshal(settings)), 0o600))
				if m, err := Open(dir, Precision{}); err == nil && m.Bytes().Total <= 0 {
					t.Errorf("%s with %s %v has %d bytes", path, key, wrong, m.Bytes().Total)
				}
			}
			settings[key] = right
		}
	}
}

func TestPublishedConfigs(t *testing.T) {
	for name, billions := range map[string]float64{
		"Qwen--Qwen3-30B-A3B": 30.5, "Qwen--Qwen3-235B-A22B": 235.1, "mistralai--Mixtral-8x7B-v0.1": 46.7,
		"Qwen--Qwen3-30B-A3B-FP8": 30.5, "MiniMaxAI--MiniMax-M2.7": 228.7, "openai--gpt-oss-20b": 20.9, "openai--gpt-oss-120b": 116.8,
		"deepseek-ai--DeepSeek-V2-Lite": 15.7, "deepseek-ai--DeepSeek-V3": 671.0, "moonshotai--Kimi-K2-Instruct": 1026.4,
		"moonshotai--Kimi-K2.5": 1026.4, "Qwen--Qwen3.5-35B-A3B": 34.7, // these two without their vision towers
		"ibm-granite--granite-3.1-1b-a400m-instruct": 1.3,
	} {
		config, err := os.ReadFile("../../shared/data/configs/" + name + ".json")
		if err != nil {
			t.Skip("the public configs are not beside this checkout:", err)
		}
		got := float64(must(Open(folderWith(t, config), Precision{})).Parameters().Total) / 1e9
		if got < billions-0.05 || got > billions+0.05 {
			t.Errorf("%s has %.2f billion parameters, want %.1f", name, got, billions)
		}
	}
}

// The parameters are those that transformers counts in each text model.
func TestPublishedSparseModels(t *testing.T) {
	for name, want := range map[string]struct{ parameters, gigabytes int64 }{
		"deepseek-ai--DeepSeek-V3.2": {671_877_944_064, 675}, "deepseek-ai--DeepSeek-V4-Flash": {284_334_567_511, 156},
		"zai-org--GLM-5": {743_911_218_432, 1488}, "zai-org--GLM-5.1-FP8": {743_911_218_432, 747},
		"zai-org--GLM-5.2": {743_377_019_904, 1487}, "zai-org--GLM-5.3-FP8": {743_377_019_904, 747},
	} {
		m, err := Open("../../shared/data/published/"+name, Precision{})
		if errors.Is(err, fs.ErrNotExist) {
			t.Skip("the public configs are not beside this checkout:", err)
		}
		parameters, gigabytes := must(m, err).Parameters().Total, (m.Bytes().Total+5e8)/1e9
		if parameters != want.parameters || gigabytes != want.gigabytes {
			t.Errorf("%s has %d parameters in %d GB, want %v", name, parameters, gigabytes, want)
		}
	}
}

func FuzzOpen(f *testing.F) {
	for _, path := range must(filepath.Glob("testdata/*/config.json")) {
		f.Add(must(os.ReadFile(path)))
	}
	f.Fuzz(func(t *testing.T, config []byte) {
		if m, err := Open(folderWith(t, config), Precision{}); err == nil && m.Parameters().Total <= 0 {
			t.Errorf("a model of %d parameters was accepted", m.Parameters().Total)
		}
	})
}

// The counts are those of transformers' text models, with the routers' biases and Gemma's layer_scalar.
func TestPublishedParameters(t *testing.T) {
	for name, want := range map[string]int64{
		"google--gemma-4-26B-A4B":                        25_233_141_790,
		"nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-BF16":    31_577_940_288,
		"nvidia--NVIDIA-Nemotron-3-Ultra-550B-A55B-BF16": 549_308_993_536,
	} {
		dir := "../../shared/data/published/" + name
		if _, err := os.Stat(dir); err != nil {
			t.Skip("the public configs are not beside this checkout:", err)
		}
		if got := must(Open(dir, Precision{})).Parameters().Total; got != want {
			t.Errorf("%s has %d parameters, want %d", name, got, want)
		}
	}
}
