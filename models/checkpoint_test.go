package models

import (
	"cmp"
	"encoding/binary"
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/tidwall/gjson"

	"github.com/shunt/shunt/internal/backendtest"
	"github.com/shunt/shunt/ops"
	"github.com/shunt/shunt/weights"
)

// check holds a folder's weights to a tiny checkpoint's config, changed.
func check(t *testing.T, name, dir string, changes object) error {
	t.Helper()
	c, err := must(Open(edited(t, name, changes), Precision{})).OpenCheckpoint(dir)
	if err == nil {
		must(0, c.Close())
	}
	return err
}

// withTensors returns a folder with a tiny checkpoint's weights, and some more BF16 vectors.
func withTensors(t *testing.T, name string, more map[string][]byte) string {
	t.Helper()
	return withTensorsOf(t, name, "BF16", more)
}

func withTensorsOf(t *testing.T, name, dtype string, more map[string][]byte) string {
	t.Helper()
	size := map[string]int{"BF16": 2, "F32": 4}[dtype]
	file := must(os.ReadFile(filepath.Join("testdata", name, "model.safetensors")))
	end := 8 + binary.LittleEndian.Uint64(file)
	header, data := object{}, file[end:]
	must(0, json.Unmarshal(file[8:end], &header))
	for tensor, values := range more {
		header[tensor] = object{"dtype": dtype, "shape": []int{len(values) / size}, "data_offsets": []int{len(data), len(data) + len(values)}}
		data = append(data, values...)
	}
	dir, text := t.TempDir(), must(json.Marshal(header))
	file = slices.Concat(binary.LittleEndian.AppendUint64(nil, uint64(len(text))), text, data)
	must(0, os.WriteFile(filepath.Join(dir, "model.safetensors"), file, 0o600))
	return dir
}

func TestCheckNamesTheTensor(t *testing.T) {
	fp8 := object{"quant_method": "fp8", "weight_block_size": []int{128, 128}}
	for _, c := range []struct {
		name, want string
		changes    object
	}{
		{"qwen3_moe", "has no tensor model.layers.2.", object{"num_hidden_layers": 3}},
		{"qwen3_moe", "has shape [24 48], and config.json implies [", object{"moe_intermediate_size": 32}},
		{"kimi_k2", "kv_a_proj_with_mqa.weight is F8_E4M3", object{"quantization_config": nil}},
		{"qwen3_next", "in_proj_qkvz.weight is not quantised", object{"quantization_config": fp8}},
		{"qwen4_exp_text", "layer_multipliers differs from", object{"seed": 5}},
		{"qwen3_moe-awq", "q_proj.qzeros has shape [2 8], and config.json implies [4 8]",
			object{"quantization_config": object{"quant_method": "awq", "bits": 4, "group_size": 32}}},
		{"qwen2_moe-gptq", "q_proj.qweight has shape [8 64], and config.json implies [64 8]",
			object{"quantization_config": object{"quant_method": "awq", "bits": 4, "group_size": 32}}},
	} {
		if err := check(t, c.name, "testdata/"+c.name, c.changes); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%s with %v: got %v, want an error with %q", c.name, c.changes, err, c.want)
		}
	}
}

func TestUnusedTensorsAreRefusedButForDraftLayers(t *testing.T) {
	const dir = "testdata/glm4_moe"
	wantError(t, check(t, "glm4_moe", dir, object{"use_qk_norm": false}), "tensor model.layers.0.self_attn.k_norm.weight, or 3 others")
	wantError(t, check(t, "glm4_moe", dir, object{"num_hidden_layers": 1}), "does not use the checkpoint's tensor model.layers.1.")
	wantError(t, check(t, "glm4_moe", dir, object{"num_hidden_layers": 1, "num_nextn_predict_layers": 1}), "")
}

func TestExtraTensors(t *testing.T) {
	const attention = "model.layers.0.self_attn."
	zero, one := []byte{0, 0}, []byte{0x80, 0x3f}
	for name, c := range map[string]struct {
		tensors map[string][]byte
		want    string
	}{
		"an indexer":               {map[string][]byte{attention + "indexer.wk.weight": one}, "tensor " + attention + "indexer.wk.weight;"},
		"a bias":                   {map[string][]byte{"lm_head.bias": slices.Concat(zero, one)}, "tensor lm_head.bias;"},
		"a bias of zeros":          {map[string][]byte{"lm_head.bias": zero}, ""},
		"scales for a KV cache":    {map[string][]byte{attention + "k_proj.k_scale": one, attention + "v_scale": one}, ""},
		"static scales for inputs": {map[string][]byte{attention + "q_proj.input_scale": one, "model.layers.0.mlp.experts.down_proj_activation_scale": one}, ""},
		"RoPE's frequencies":       {map[string][]byte{attention + "rotary_emb.inv_freq": one}, ""},
		"an uncounted draft layer": {map[string][]byte{"model.layers.2.eh_proj.weight": one, "model.layers.2.enorm.weight": one}, ""},
	} {
		t.Run(name, func(t *testing.T) { wantError(t, check(t, "olmoe", withTensors(t, "olmoe", c.tensors), nil), c.want) })
	}
}

func TestTiedHeadMustBeTheEmbedding(t *testing.T) {
	original := must(weights.Open("testdata/granitemoe"))
	defer original.Close()
	embedding, _ := original.Tensor("model.embed_tokens.weight")
	for dtype, head := range map[string][]byte{"BF16": slices.Clone(embedding.Data), "F32": ops.Bytes(must(embedding.Float32()))} {
		withHead := func() error {
			return check(t, "granitemoe", withTensorsOf(t, "granitemoe", dtype, map[string][]byte{"lm_head.weight": head}), nil)
		}
		wantError(t, withHead(), "")
		slices.Reverse(ops.Elems[uint32](head))
		wantError(t, withHead(), "tie_word_embeddings is true")
	}
}

// A file may change at any time after it is opened: before a shard has loaded, or before an expert moves.
func TestChangedWeightsAreNotLoaded(t *testing.T) {
	changes := map[string]func(path string, size int64){
		"one byte, with the time put back": func(path string, size int64) {
			info, file := must(os.Stat(path)), must(os.OpenFile(path, os.O_WRONLY, 0))
			must(file.WriteAt([]byte{0x55}, size-1))
			must(0, cmp.Or(file.Close(), os.Chtimes(path, time.Time{}, info.ModTime())))
		},
		"cut short under the map": func(path string, _ int64) { must(0, os.Truncate(path, 0)) },
	}
	for name, change := range changes {
		for _, conversion := range []string{"", "int8"} {
			t.Run(name+"/"+conversion, func(t *testing.T) {
				dir, b := withTensors(t, "gpt_oss", nil), backendtest.CPU(t)
				m, path := must(Open("testdata/gpt_oss", Precision{Quantization: conversion})), filepath.Join(dir, "model.safetensors")
				checkpoint := must(m.OpenCheckpoint(dir))
				defer checkpoint.Close()
				shard := newShards(t, m, ShardConfig{Tokens: 1}, []ops.Backend{b})[0]
				staging := shard.NewStaging(&ops.Arena{Backend: b})
				must(0, cmp.Or(shard.Load(t.Context(), b, checkpoint), staging.Load(b, checkpoint, 0, 0, 1)))

				change(path, must(os.Stat(path)).Size())
				wantError(t, shard.Load(t.Context(), b, checkpoint), path+" has changed")
				wantError(t, staging.Load(b, checkpoint, 0, 0, 1), path+" has changed")
			})
		}
	}
}

// transformers saves Qwen3.5's text model with a config of its own, and the names that it had beside the vision tower.
func TestTextModelKeepsItsNestedNames(t *testing.T) {
	const dir = "testdata/qwen3_5_moe"
	nested := must(Open(dir, Precision{}))
	config := gjson.GetBytes(must(os.ReadFile(dir+"/config.json")), "text_config").Raw
	text := must(Open(folderWith(t, []byte(config)), Precision{}))
	checkpoint, err := text.OpenCheckpoint(dir)
	if text.Family != "qwen3_5_moe_text" || err != nil {
		t.Fatalf("as %s: %v", text.Family, err)
	}
	defer checkpoint.Close()
	for i, w := range text.needs.weights {
		got, want := w.allocate(weights.Host), w.allocate(weights.Host)
		must(0, text.newLoader(checkpoint).load(nil, w, got, 1))
		must(0, nested.newLoader(checkpoint).load(nil, nested.needs.weights[i], want, 1))
		if !slices.Equal(got.Host, want.Host) {
			t.Errorf("%s differs", w.parts[0].Module)
		}
	}
}

func TestListsMayNameModulesEitherWay(t *testing.T) {
	for _, body := range []string{"model", "model.language_model"} {
		fp8 := object{"quant_method": "fp8", "weight_block_size": []int{128, 128}, "ignored_layers": []string{body + ".layers.0.mlp"}}
		if must(Open(edited(t, "qwen3_5_moe_text", object{"quantization_config": fp8}), Precision{})).FP8Experts {
			t.Errorf("the experts under %s are packed", body)
		}
	}
}

// These fail as the folder is opened, or else its weights.
func TestFoldersThatAreNotCheckpoints(t *testing.T) {
	config, tensors := must(os.ReadFile("testdata/llama/config.json")), must(os.ReadFile("testdata/llama/model.safetensors"))
	for want, files := range map[string]map[string][]byte{
		"only GGUF weights":    {"model-q4.gguf": []byte("GGUF")},
		"only PyTorch pickles": {"config.json": config, "pytorch_model.bin": []byte("PK\x03\x04")},
		"Git LFS pointer":      {"config.json": config, "model.safetensors": []byte("version https://git-lfs.github.com/spec/v1\n")},
		"truncated":            {"config.json": config, "model.safetensors": tensors[:len(tensors)/2]},
		"config.json":          {"model.safetensors": tensors},
	} {
		dir := t.TempDir()
		for name, data := range files {
			must(0, os.WriteFile(filepath.Join(dir, name), data, 0o600))
		}
		_, err := Open(dir, Precision{})
		if err == nil {
			_, err = weights.Open(dir)
		}
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
}
