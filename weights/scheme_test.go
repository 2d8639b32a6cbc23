package weights

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/shunt/shunt/ops"
)

const (
	fp8Keys  = `"quant_method": "fp8", "weight_block_size": [128, 128]`
	awqKeys  = `"quant_method": "awq", "bits": 4, "group_size": 128`
	gptqKeys = `"quant_method": "gptq", "bits": 4, "group_size": 32`

	autoRoundKeys = `"quant_method": "auto-round", "bits": 4, "group_size": 32`
)

// compressedKeys takes further keys of the group's weights, and of the group.
func compressedKeys(ofWeights, ofGroup string) string {
	return fmt.Sprintf(`"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"g": {"targets": ["Linear"],
		"weights": {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32%s}%s}}`, ofWeights, ofGroup)
}

func parse(keys string) (Scheme, error) { return ParseScheme([]byte("{"+keys+"}"), false) }

func TestSchemesAreRefusedByName(t *testing.T) {
	for want, keys := range map[string]string{
		`quant_method is "bitsandbytes"`:  `"quant_method": "bitsandbytes"`,
		"weight_block_size is [1 32]":     `"quant_method": "fp8", "weight_block_size": [1, 32]`,
		`fmt is "e5m2"`:                   fp8Keys + `, "fmt": "e5m2"`,
		`activation_scheme is "other"`:    fp8Keys + `, "activation_scheme": "other"`,
		"bits cannot be a JSON string":    awqKeys + `, "bits": "4"`,
		`version is "gemv"`:               awqKeys + `, "version": "gemv"`,
		"zero_point is false":             awqKeys + `, "zero_point": false`,
		"AWQ's layout with 4":             awqKeys + `, "bits": 8`,
		"group_size is 16":                gptqKeys + `, "group_size": 16`,
		`quant_algo is "W4A8_AWQ"`:        `"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"`,
		"NVFP4's is 16":                   `"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 32`,
		"quantized_layers is missing":     `"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"`,
		`data_type is "mx_fp"`:            autoRoundKeys + `, "data_type": "mx_fp"`,
		`packing_format is "marlin"`:      autoRoundKeys + `, "packing_format": "marlin"`,
		"extra_config: head: the weights": autoRoundKeys + `, "extra_config": {"head": {"bits": 2}}`,
		`checkpoint_format is "marlin"`:   gptqKeys + `, "checkpoint_format": "marlin"`,
		`dynamic gives "+:.*down"`:        gptqKeys + `, "dynamic": {"+:.*down": {"bits": 8}}`,
		"integers of 3 bits":              gptqKeys + `, "bits": 3`,
		"pack-quantized, not in int-":     compressedKeys(`, "num_bits": 8, "symmetric": false`, `, "format": "int-quantized"`),
		"float4 by group":                 compressedKeys(`, "type": "float"`, ""),
		"input_activations":               compressedKeys("", `, "input_activations": {"type": "int", "num_bits": 8}`),
		"kv_cache_scheme":                 compressedKeys("", "") + `, "kv_cache_scheme": {"num_bits": 8}`,
		"transform_config":                compressedKeys("", "") + `, "transform_config": {"config_groups": {"R4": {"apply": [{"location": "input"}]}}}`,
		`the module pattern "re:("`:       compressedKeys("", "") + `, "ignore": ["re:("]`,
	} {
		if _, err := parse(keys); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want an error with %q", keys, err, want)
		}
	}
}

func TestListsOfModules(t *testing.T) {
	modules := []string{"model.layers.1.self_attn.q_proj", "model.layers.10.mlp.gate_proj", "model.layers.1.mlp.experts.0.gate_proj"}
	for keys, want := range map[string][]bool{
		fp8Keys + `, "modules_to_not_convert": ["gate", "mlp.gate"]`:                                             {true, true, true},
		fp8Keys + `, "modules_to_not_convert": ["model.layers.1"]`:                                               {false, true, false},
		fp8Keys + `, "modules_to_not_convert": ["model.layers.*.self_attn"]`:                                     {false, true, true},
		`"quant_algo": "FP8", "ignore": ["model.layers.1.*"]`:                                                    {false, true, false},
		`"quant_algo": "MIXED_PRECISION", "quantized_layers": {"model.layers.1": {"quant_algo": "FP8"}}`:         {true, false, true},
		autoRoundKeys + `, "block_name_to_quantize": "model.layers.1", "extra_config": {"attn.*": {"bits": 16}}`: {false, false, true},
		`"quant_method": "mxfp4"`:                                                            {false, false, true},
		awqKeys + `, "modules_to_not_convert": ["attn"]`:                                     {false, true, true},
		gptqKeys + `, "dynamic": {"lm_head": {}, "-:.*attn.*": {}}`:                          {false, true, true},
		gptqKeys + `, "modules_in_block_to_quantize": [["mlp.experts.0.gate_proj"]]`:         {false, false, true},
		compressedKeys("", "") + `, "ignore": ["re:.*mlp\\.(gate|up)_proj.*", "re:q_proj"]`:  {true, false, true},
		compressedKeys("", "") + `, "ignore": ["model.layers.1.self_attn", "mlp.gate_proj"]`: {true, false, true},
		compressedKeys("", `, "targets": ["re:.*experts.*"]`):                                {false, false, true},
	} {
		s, err := parse(keys)
		var got []bool
		for _, module := range modules {
			got = append(got, s.Packs(module))
		}
		if err != nil || !slices.Equal(got, want) {
			t.Errorf("%s: packs %v, want %v (%v)", keys, got, want, err)
		}
	}
}

// gptqModule has 8 rows of 64 weights in two groups. Each is 9 less its zero point.
func gptqModule(scheme Scheme, groupOf, zeros []uint32) (ops.Matrix, error) {
	c := &Checkpoint{tensors: map[string]Tensor{
		"m.qweight": {DType: I32, Shape: []int{8, 8}, Data: slices.Repeat([]byte{0x99}, 256)},
		"m.scales":  {DType: F16, Shape: []int{2, 8}, Data: ops.Bytes(slices.Repeat([]ops.Float16{ops.ToF16(1)}, 16))},
		"m.qzeros":  {DType: I32, Shape: []int{2, 1}, Data: ops.Bytes(zeros)},
		"m.g_idx":   {DType: I32, Shape: []int{64}, Data: ops.Bytes(groupOf)},
	}}
	stored, err := c.Find(Module{Name: "m", Rows: 8, Columns: 64}, scheme)
	if err != nil {
		return ops.Matrix{}, err
	}
	return stored.Matrix()
}

func TestActOrderNeedsEvenGroups(t *testing.T) {
	scheme, _ := parse(gptqKeys + `, "desc_act": true`)
	for _, group := range []uint32{1, 2, 1 << 31} {
		groupOf := groupsInOrder()
		groupOf[3] = group
		if _, err := gptqModule(scheme, groupOf, []uint32{0x77777777, 0x77777777}); err == nil || !strings.Contains(err.Error(), "2 groups of 32") {
			t.Errorf("with a channel moved to group %d: got %v", group, err)
		}
	}
}

func groupsInOrder() []uint32 {
	return slices.Concat(make([]uint32, 32), slices.Repeat([]uint32{1}, 32))
}

func TestGPTQZeroPoints(t *testing.T) {
	for _, c := range []struct {
		keys   string
		stored uint32
		want   float32
	}{
		{`"sym": true`, 7, 1},
		{`"sym": true`, 8, 1}, // as Qwen3.5 is published
		{`"sym": false`, 8, 0},
		{`"sym": true, "checkpoint_format": "gptq_v2"`, 8, 1},
		{`"sym": false, "checkpoint_format": "gptq_v2"`, 7, 2},
	} {
		scheme, _ := parse(gptqKeys + ", " + c.keys)
		m, err := gptqModule(scheme, groupsInOrder(), slices.Repeat([]uint32{c.stored * 0x11111111}, 2))
		row := make([]float32, 64)
		if err == nil {
			m.Row(row, 7)
		}
		if err != nil || slices.Min(row) != c.want || slices.Max(row) != c.want {
			t.Errorf("%s with zero points stored as %d: got %v, want all %g (%v)", c.keys, c.stored, row, c.want, err)
		}
	}
}

// What a GPTQ config denies may still be in the tensors.
func TestGPTQTensorsAreHeldToTheConfig(t *testing.T) {
	scheme, _ := parse(gptqKeys)
	for want, spoil := range map[string]func(groupOf, zeros []uint32){
		"puts channel 3 in group 1": func(groupOf, _ []uint32) { groupOf[3] = 1 },
		"a zero point of 7":         func(_, zeros []uint32) { zeros[1]-- },
	} {
		groupOf, zeros := groupsInOrder(), []uint32{0x77777777, 0x77777777}
		spoil(groupOf, zeros)
		if _, err := gptqModule(scheme, groupOf, zeros); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
