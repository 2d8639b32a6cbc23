package family

import (
	"fmt"
	"maps"
	"path"
	"reflect"
	"slices"
	"strings"

	"github.com/tidwall/gjson"
)

// feature is something that changes a model's arithmetic, and that a config can switch on without a new model_type. Most
// bring no tensor, so nothing else would notice that they were left out.
type feature struct {
	name string
	off  []any    // the values that switch it off, besides null, [] and {}
	keys []string // as patterns of path.Match
}

var (
	zeroOrFalse = []any{0.0, false}
	one         = []any{1.0}
)

// features are refused unless they are off, or the family reads their key. Any other unknown key of the top level is
// let through: tools that train and convert models add many that mean nothing to the forward pass.
var features = []feature{
	{"sparse attention", zeroOrFalse, []string{"index_*", "indexer_*", "sparse_attention*", "sparse_config", "compress_ratios", "nsa_*"}},
	{"dual chunk attention", zeroOrFalse, []string{"dual_chunk_attention_config"}},
	{"chunked attention", zeroOrFalse, []string{"attention_chunk_size"}},
	{"this kind of sliding window", zeroOrFalse, []string{
		"use_sliding_window", "sliding_window_*", "sliding_windows", "interleaved_sliding_window", "attention_window*", "window_size",
	}},
	{"bidirectional attention", []any{false, "vision"}, []string{"use_bidirectional_attention"}},
	{"bidirectional attention", []any{true}, []string{"is_causal"}},
	{"a KV cache that layers share", zeroOrFalse, []string{"num_kv_shared_layers", "attention_k_eq_v", "use_cla"}},
	{"settings for single layers", nil, []string{"per_layer_config", "*_heads_per_layer", "block_configs", "rope_scaling_layers"}},
	{"layers of other kinds", nil, []string{"hybrid_override_pattern", "layers_block_type", "linear_attn_config", "attn_type_list"}},
	{"several residual streams", []any{0.0, 1.0}, []string{"hc_mult"}},
	{"attention over earlier layers", zeroOrFalse, []string{"attn_res_block_size"}},
	{"parallel attention and MLP", zeroOrFalse, []string{"parallel_attn", "use_parallel_residual"}},
	{"another kind of norm", zeroOrFalse, []string{"use_gemma_norm", "apply_residual_connection_post_layernorm"}},

	{"ALiBi", zeroOrFalse, []string{"alibi", "use_alibi"}},
	{"another position embedding", []any{"rope", "rotary"}, []string{"position_embedding_type"}},
	{"layers without RoPE", zeroOrFalse, []string{"no_rope_layer*", "nope_layer_interval", "mla_use_nope"}},
	{"another layout of RoPE", zeroOrFalse, []string{"rope_interleave", "rope_interleaved", "rope_traditional"}},
	{"a second base for RoPE", zeroOrFalse, []string{"rope_local_base_freq", "*_rope_theta"}},
	{"this scaling of RoPE", one, []string{"rotary_pct", "rope_pct", "rope_ratio", "rope_*.attn_factor", "rope_*.extrapolation_factor"}},
	{"this scaling of RoPE", []any{true}, []string{"rope_*.apply_yarn_scaling"}},
	{"scores that are scaled by position", zeroOrFalse, []string{
		"attn_temperature_tuning", "use_logn_attn", "use_dynamic_ntk", "llama_4_scaling", "rope_*.llama_4_scaling_beta",
	}},

	{"soft capping", zeroOrFalse, []string{"*softcap*", "*soft_cap", "*logit_cap"}},
	{"clamping", zeroOrFalse, []string{"clip_qkv", "*swiglu_limit*"}},
	{"another activation", []any{"silu", "swish"}, []string{"hidden_activation", "mlp_hidden_act"}},
	{"another activation", []any{1.702}, []string{"swiglu_alpha"}},
	{"this scale of attention's scores", nil, []string{"attention_multiplier", "query_pre_attn_scalar", "softmax_scale"}},
	{"this multiplier", one, []string{
		"embedding_multiplier", "residual_multiplier", "lm_head_multiplier", "key_multiplier", "output_multiplier",
		"attention_in_multiplier", "attention_out_multiplier", "attention_value_scale",
		"logits_scaling", "logit_scale", "scale_emb", "embedding_scale", "layernorm_*_beta",
	}},
	{"this multiplier", zeroOrFalse, []string{"scale_depth", "scale_embedding", "mla_scale_*_lora"}},

	{"this routing", []any{"softmax"}, []string{"scoring_func", "score_function", "moe_router_activation_func"}},
	{"this routing", []any{"greedy"}, []string{"topk_method"}},
	{"this routing", []any{true}, []string{"norm_topk_prob", "moe_renormalize", "use_grouped_topk"}},
	{"this routing", zeroOrFalse, []string{"moe_apply_router_weight_on_input", "num_hash_layers", "zero_expert_num"}},
	{"this routing", []any{0.0, 1.0}, []string{"n_group", "num_expert_group"}},
	{"this routing", one, []string{"*routed_scaling_factor", "*router_scaling_factor", "route_scale"}},

	{"this description of quantised weights", nil, []string{"compression_config", "quantization"}},
}

// refuseIgnored follows the family's function. It refuses a setting that would change the text, and that nothing has read.
func (c *config) refuseIgnored(m *model) error {
	settings := c.values
	for _, key := range slices.Sorted(maps.Keys(settings)) {
		value := settings[key]
		for _, f := range features {
			if !c.read[key] && f.switchedOnBy(key, value) {
				return fmt.Errorf("%s is set, and shunt does not implement %s for %s", key, f.name, c.ModelType)
			}
		}
		if !c.read[key] && unknownRoPE(key) && (feature{off: zeroOrFalse}).isOn(value) {
			return fmt.Errorf("%s is set, and shunt knows no such setting of RoPE", key)
		}
	}
	if dims := settings["rotary_dim"]; dims.Type == gjson.Number && !c.read["rotary_dim"] && int(dims.Num) != 2*len(m.RoPE.Frequencies) {
		return fmt.Errorf("rotary_dim is %s, and %s has %d", dims.Raw, c.ModelType, 2*len(m.RoPE.Frequencies))
	}
	if c.layerTypesRead {
		return nil
	}
	hasWindow := c.SlidingWindow != nil && 0 < *c.SlidingWindow && *c.SlidingWindow < m.MaxPositions
	switchedOff := c.read["use_sliding_window"] || settings["use_sliding_window"].Type == gjson.False || c.LayerTypes != nil
	if hasWindow && !switchedOff {
		return fmt.Errorf("sliding_window is set, and shunt does not implement a window for %s", c.ModelType)
	}
	_, err := c.layersOf(fullAttention, func(int) bool { return true })
	return err
}

// unknownRoPE reports whether a key lies among RoPE's settings, and shunt neither reads it nor knows it to be harmless.
// Unlike the top level, those groups hold nothing but arithmetic.
func unknownRoPE(key string) bool {
	name := key[strings.LastIndexByte(key, '.')+1:]
	read := func(field reflect.StructField) bool { return field.Tag.Get("json") == name }
	return matchesAny(key, "rope_scaling.*", "rope_parameters.*") &&
		!slices.ContainsFunc(reflect.VisibleFields(reflect.TypeFor[ropeSettings]()), read) &&
		!slices.ContainsFunc(features, func(f feature) bool { return matchesAny(key, f.keys...) }) &&
		!matchesAny(name, harmlessRoPE...)
}

// harmlessRoPE are settings that change nothing for text: the axes of images, and a note that YaRN's own code leaves.
var harmlessRoPE = []string{"mrope_*", "finetuned"}

func matchesAny(key string, patterns ...string) bool {
	return slices.ContainsFunc(patterns, func(pattern string) bool {
		matched, _ := path.Match(pattern, key) // the patterns are well formed
		return matched
	})
}

func (f feature) switchedOnBy(key string, value gjson.Result) bool {
	return matchesAny(key, f.keys...) && f.isOn(value)
}

func (f feature) isOn(value gjson.Result) bool {
	switch {
	case value.Type == gjson.Null:
		return false
	case value.IsArray():
		return len(value.Array()) > 0
	case value.IsObject():
		return len(value.Map()) > 0
	}
	return !slices.Contains(f.off, value.Value())
}
