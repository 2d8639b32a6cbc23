package gguf

import (
	"bytes"
	"encoding/binary"
	"maps"
	"math"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/shunt/shunt/internal/gguf/gguftest"
	"github.com/shunt/shunt/ops"
)

var (
	tinyMetadata = object{
		"general.architecture": "qwen3moe", "qwen3moe.block_count": 1, "qwen3moe.attention.head_count": 2, "qwen3moe.rope.freq_base": 1e4,
		"tokenizer.ggml.model": "llama", "tokenizer.ggml.tokens": []string{"a", "b", "ab", "<|im_end|>"}, "tokenizer.ggml.add_bos_token": true,
		"tokenizer.ggml.token_type": []float64{1, 1, 1, 3}, "tokenizer.ggml.scores": []float64{0, 0, 0, 0}, "tokenizer.ggml.eos_token_id": 1,
	}
	tinyTensors = []gguftest.Tensor{
		{Name: "token_embd.weight", Type: ops.BlockQ80, Shape: []int{4, 32}, Data: make([]byte, 4*34)},
		{Name: "blk.0.attn_norm.weight", Shape: []int{32}, Data: make([]byte, 128)},
	}
)

func changed(changes object) object {
	all := maps.Clone(tinyMetadata)
	maps.Copy(all, changes)
	return all
}

func wantError(t *testing.T, err error, want string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), want) {
		t.Errorf("got %v, want an error with %q", err, want)
	}
}

// modelOf is Open for a file in memory.
func modelOf(file []byte) (*Model, error) {
	h, err := ReadHeader(bytes.NewReader(file))
	if err != nil {
		return nil, err
	}
	m := &Model{tensors: map[string]Tensor{}}
	return m, m.add(Part{Header: h}, 0, 1)
}

func TestEveryCutOfAHeaderIsRefused(t *testing.T) {
	file := gguftest.File(tinyMetadata, tinyTensors...)
	h, err := ReadHeader(bytes.NewReader(file))
	if err != nil || h.End != int64(len(file)) {
		t.Fatalf("a file of %d bytes gives %+v, %v", len(file), h, err)
	}
	for length := range h.Length {
		_, err := ReadHeader(bytes.NewReader(file[:length]))
		wantError(t, err, "ends within its header")
	}
}

func TestLiesTakeLittleMemory(t *testing.T) {
	file := gguftest.File(tinyMetadata, tinyTensors...)
	var before, after runtime.MemStats
	for _, lie := range []uint64{maxElements - 20, maxHeaderBytes, 1 << 40, math.MaxUint64} {
		for at := range len(file) - 8 {
			lying := slices.Clone(file)
			binary.LittleEndian.PutUint64(lying[at:], lie)
			runtime.ReadMemStats(&before)
			_, _ = ReadHeader(bytes.NewReader(lying)) // some lies are only other values
			if runtime.ReadMemStats(&after); after.TotalAlloc-before.TotalAlloc > 1<<20 {
				t.Fatalf("%d at byte %d takes %d bytes", lie, at, after.TotalAlloc-before.TotalAlloc)
			}
		}
	}
}

// The limits are those of docs/gguf.md.
func TestLimitsOfAHeader(t *testing.T) {
	counts := func(tensors, keys uint64) []byte {
		return binary.LittleEndian.AppendUint64(binary.LittleEndian.AppendUint64([]byte("GGUF\x03\x00\x00\x00"), tensors), keys)
	}
	for want, file := range map[string][]byte{
		"65537 tensors":    counts(65537, 0),
		"4097 keys":        counts(0, 4097),
		"2097153 elements": gguftest.File(object{"a": make([]float64, 1<<21), "b": make([]float64, 1<<21+1)}),
		"64 MiB":           gguftest.File(object{"a": strings.Repeat("x", 64<<20)}),
	} {
		_, err := ReadHeader(bytes.NewReader(file))
		wantError(t, err, want)
	}
}

func TestRefusals(t *testing.T) {
	tensor := func(kind ops.BlockType, shape ...int) []byte {
		return gguftest.File(nil, gguftest.Tensor{Name: "t", Type: kind, Shape: shape}, tinyTensors[1])
	}
	with := func(changes object) []byte { return gguftest.File(changed(changes), tinyTensors...) }
	for want, file := range map[string][]byte{
		"not a GGUF file":           []byte("version https://git-lfs"),
		"version is 1":              []byte("GGUF\x01\x00\x00\x00"),
		"type IQ3_S":                tensor(21, 256),
		"type number 99":            tensor(99, 256),
		"not whole blocks":          tensor(ops.BlockQ4K, 32),
		"is empty":                  tensor(ops.BlockF32, 0),
		"has 5 axes":                tensor(ops.BlockF32, 1, 1, 1, 1, 1),
		"entries of a tensor's":     tensor(ops.BlockF32, 1<<32, 1<<32),
		"is at offset 0":            tensor(ops.BlockF32, 8),
		"twice":                     gguftest.File(nil, tinyTensors[1], tinyTensors[1]),
		"power of two":              with(object{"general.alignment": 0}),
		"part 1 of 2":               with(object{"split.count": 2}),
		`architecture is "phi3"`:    with(object{"general.architecture": "phi3"}),
		"attn_logit_softcapping":    with(object{"qwen3moe.attn_logit_softcapping": 30}),
		"only true is implemented":  with(object{"qwen3moe.expert_weights_norm": false}),
		"finetuned is false":        with(object{"general.architecture": "granitemoe", "granitemoe.rope.scaling.finetuned": false}),
		`kind "bert"`:               with(object{"tokenizer.ggml.model": "bert"}),
		`pre-tokenizer is "viking"`: with(object{"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "viking"}),
		"lists of one length":       with(object{"tokenizer.ggml.token_type": []float64{1}}),
	} {
		m, err := modelOf(file)
		if err == nil {
			_, err = m.Config()
		}
		if err == nil {
			_, err = m.Tokenizer()
		}
		wantError(t, err, want)
	}
}

func TestParts(t *testing.T) {
	dir := t.TempDir()
	write := func(name string, metadata object, tensors ...gguftest.Tensor) string {
		path := filepath.Join(dir, name)
		if err := os.WriteFile(path, gguftest.File(metadata, tensors...), 0o644); err != nil {
			t.Fatal(err)
		}
		return path
	}
	first := write("my model-00001-of-00002.GGUF", changed(object{"split.count": 2, "split.tensors.count": 2}), tinyTensors[0])
	_, err := Open(first)
	wantError(t, err, "00002-of-00002.GGUF: this part of the model is missing")
	write("my model-00002-of-00002.GGUF", object{"split.no": 1, "split.count": 2})
	_, err = Open(first)
	wantError(t, err, "counts 2 tensors")
	m, err := Open(write("my model-00002-of-00002.GGUF", object{"split.no": 1, "split.count": 2}, tinyTensors[1]))
	if err != nil || !slices.Equal(m.endTokens(), []int{1, 3}) {
		t.Errorf("by its second part: %+v, %v", m, err)
	}
}

// TestDeepSeekYaRN covers what the tiny checkpoints cannot, since their two mscales differ.
func TestDeepSeekYaRN(t *testing.T) {
	m, _ := modelOf(gguftest.File(object{
		"general.architecture": "deepseek2", "deepseek2.rope.scaling.type": "yarn", "deepseek2.rope.scaling.factor": 40,
		"deepseek2.rope.scaling.original_context_length": 4096, "deepseek2.rope.scaling.yarn_log_multiplier": 0.1,
	}))
	config, err := m.Config()
	got, _ := config["rope_scaling"].(object)
	want := object{"rope_type": "yarn", "factor": 40.0, "original_max_position_embeddings": 4096.0, "mscale": 1.0, "mscale_all_dim": 1.0}
	if err != nil || !maps.Equal(got, want) {
		t.Errorf("got %v, %v", got, err)
	}
}

// The values are those of the published configs.
func TestWhatOlderConvertersDrop(t *testing.T) {
	for _, c := range []struct {
		keys                    object
		groups, taken, betaFast any
	}{
		{object{"tokenizer.ggml.pre": "deepseek-v3"}, 8, 4, nil},
		{object{"tokenizer.ggml.pre": "deepseek-v3", "deepseek2.expert_group_count": 1}, 1, 1, nil},
		{object{"tokenizer.ggml.pre": "kimi-k2"}, 1, 1, 1.0},
		{object{"tokenizer.ggml.pre": "kimi-k2", "deepseek2.rope.scaling.yarn_beta_fast": 32}, 1, 1, 32.0},
	} {
		maps.Copy(c.keys, object{"general.architecture": "deepseek2", "deepseek2.expert_count": 256, "deepseek2.rope.scaling.type": "yarn"})
		m, _ := modelOf(gguftest.File(c.keys))
		config, err := m.Config()
		scaling, _ := config["rope_scaling"].(object)
		if err != nil || config["n_group"] != c.groups || config["topk_group"] != c.taken || scaling["beta_fast"] != c.betaFast {
			t.Errorf("%v: got %v, %v", c.keys, config, err)
		}
	}
}

func TestVocabulariesThatWouldSwellAreRefused(t *testing.T) {
	refused := func(count int, kind float64, token func(int) string, want string) {
		tokens := make([]string, count)
		for id := range tokens {
			tokens[id] = token(id)
		}
		m := &Model{metadata: changed(object{
			"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.token_type": slices.Repeat([]float64{kind}, count),
			"tokenizer.ggml.scores": make([]float64, count),
		})}
		_, err := m.Tokenizer()
		wantError(t, err, want)
	}
	refused(maxAddedTokens+1, controlToken, strconv.Itoa, "control and user-defined tokens")
	// Every cut of a run of one letter gives two other runs.
	refused(4*256, normalToken, func(id int) string { return strings.Repeat("abcd"[id%4:][:1], 1+id/4) }, "MiB of merges")
}

func FuzzHeader(f *testing.F) {
	for name := range architectures {
		metadata := object{}
		for key, value := range tinyMetadata {
			metadata[strings.Replace(key, "qwen3moe", name, 1)] = value
		}
		metadata["general.architecture"] = name
		f.Add(gguftest.File(metadata, tinyTensors...))
	}
	f.Fuzz(func(t *testing.T, file []byte) {
		m, err := modelOf(file)
		if err != nil {
			return
		}
		for _, tensor := range m.tensors {
			if m.Rename(tensor.Name); tensor.Offset < m.Parts[0].Length || tensor.Size <= 0 || tensor.Offset+tensor.Size > m.Parts[0].End {
				t.Errorf("%+v lies outside the data", tensor)
			}
		}
		for _, translate := range []func() (object, error){m.Config, m.Tokenizer, m.TokenizerConfig, m.GenerationConfig} {
			_, _ = translate() // it may refuse, and must not panic
		}
	})
}
