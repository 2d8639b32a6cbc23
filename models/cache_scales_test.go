package models

import (
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/shunt/shunt/internal/backendtest"
	"github.com/shunt/shunt/ops"
	"github.com/shunt/shunt/weights"
)

func scaleBytes(scale float32) []byte { return ops.Bytes([]ops.BFloat16{ops.ToBF16(scale)}) }

// withFP8Cache runs a fixture, with the scales in all its layers unless they are 0. It returns the logits, and the most
// channels that saturated for a token.
func withFP8Cache(t *testing.T, open backendtest.Open, name string, keys, values float32) (*fixture, []float32, int32) {
	t.Helper()
	m := must(Open(filepath.Join("testdata", name), Precision{Cache: "fp8"}))
	scales, original := map[string][]byte{}, must(weights.Open(filepath.Join("testdata", name)))
	defer original.Close()
	for _, b := range m.needs.scaled {
		if out := m.newLoader(original).parts(b.out.weight)[0].Module; keys != 0 {
			scales[strings.TrimSuffix(out, filepath.Ext(out))+".k_proj.k_scale"] = scaleBytes(keys)
			scales[strings.TrimSuffix(out, filepath.Ext(out))+".v_scale"] = scaleBytes(values)
		}
	}
	f := loadModel(t, m, name, withTensors(t, name, scales), []ops.Backend{open(t)})
	n, counts := len(f.tokens), must(f.backend.Alloc(ops.I32, len(f.tokens)))
	run := func(start, end int) []float32 {
		return f.runOnAll(end-start, func(r loaded) []ops.Op {
			step, all := f.step(r, start, end)
			step.Saturated = counts
			head, _ := r.shard.Logits(step.Batch.Tokens, all)
			return slices.Concat(must(r.shard.Forward(step)), head)
		})
	}
	logits := slices.Concat(run(0, n-1), run(n-1, n))
	return f, logits, slices.Max(must(ops.Download[int32](f.backend, counts)))
}

// Powers of two move only the least numbers, so scales that fit change next to nothing. Those that are too small show that each
// is applied.
func TestCacheScales(t *testing.T) {
	backendtest.Each(t, false, func(t *testing.T, open backendtest.Open) {
		for _, name := range []string{
			"qwen3-fp8-cache", "gpt_oss", "deepseek_v2-fp8-cache", // a QK norm; a window and biases; MLA
			"deepseek_v32", "deepseek_v4", "minimax_m3_vl_text", "qwen4_exp",
		} {
			t.Run(name, func(t *testing.T) {
				fit := [][2]float32{{0, 0}, {0.2, 0.1}}
				if name == "deepseek_v4" { // the least numbers matter to it, so both runs keep those
					fit = [][2]float32{{0.025, 0.025}, {0.0125, 0.0125}}
				}
				f, plain, _ := withFP8Cache(t, open, name, fit[0][0], fit[0][1])
				_, scaled, saturated := withFP8Cache(t, open, name, fit[1][0], fit[1][1])
				if ratio := f.ratioOf(scaled, plain); !(ratio < 1) || saturated != 0 {
					t.Errorf("scales that fit moved the logprobs by %.2f of BF16's error, and %d channels saturated", ratio, saturated)
				}
				tooSmall := [][2]float32{{0x1p-14, 1}, {1, 0x1p-14}}
				if strings.HasPrefix(name, "deepseek") { // one row is both
					tooSmall = [][2]float32{{0x1p-14, 0x1p-14}}
				}
				for _, scales := range tooSmall {
					if _, _, saturated := withFP8Cache(t, open, name, scales[0], scales[1]); saturated == 0 {
						t.Errorf("nothing saturated with the scales %v", scales)
					}
				}
			})
		}
	})
}

func TestCacheScalesThatCannotBeAppliedAreRefused(t *testing.T) {
	const attention, indexer = "model.layers.0.self_attn.v_scale", "model.layers.0.attn.indexer.k_scale"
	for _, c := range []struct {
		name, tensor string
		scale        float32
		cache, want  string
	}{
		{"qwen3", attention, 4, "fp8", ""},
		{"qwen3", attention, 0, "", ""},
		{"qwen3", attention, 0, "fp8", attention + " is 0, which is no scale"},
		{"deepseek_v32", "model.layers.0.self_attn.indexer.k_scale", 4, "fp8", "is 4, so"},
		{"deepseek_v4", indexer, 0.02, "fp8", ""},
		{"deepseek_v4", indexer, 4, "fp8", indexer + " is 4, so"},
	} {
		dir := withTensors(t, c.name, map[string][]byte{c.tensor: scaleBytes(c.scale)})
		checkpoint, err := must(Open("testdata/"+c.name, Precision{Cache: c.cache})).AsStored(dir).OpenCheckpoint(dir)
		if wantError(t, err, c.want); err == nil {
			must(0, checkpoint.Close())
		}
	}
}

func TestCacheScalesAreNeverLeftOut(t *testing.T) {
	withScale := func(scale float32) string {
		return withTensors(t, "qwen3", map[string][]byte{"model.layers.0.self_attn.v_scale": scaleBytes(scale)})
	}
	m, dir := must(Open("testdata/qwen3", Precision{Cache: "fp8"})), withScale(4)
	for _, other := range []*Model{m, m.AsStored(withScale(16))} {
		_, err := other.OpenCheckpoint(dir)
		wantError(t, err, "are not the model's")
	}
	must(0, must(must(m.AsStored(dir).Part(1, 2)).OpenCheckpoint(dir)).Close())
}

func TestEveryFP8CacheIsChecked(t *testing.T) {
	for _, name := range []string{"deepseek_v32", "deepseek_v4", "minimax_m3_vl_text", "qwen4_exp", "gemma4_text"} {
		f, _, saturated := withFP8Cache(t, backendtest.CPU, name, 0, 0)
		step, _ := f.step(f.loaded, 0, len(f.tokens))
		step.Saturated = must(f.backend.Alloc(ops.I32, len(f.tokens)))
		for _, kind := range []CacheKind{Paged, Window} {
			for i, cache := range f.shard.CacheTensors(kind) {
				if cache.DType != ops.U8 {
					continue
				}
				copy(cache.Host, slices.Repeat([]byte{0xfe}, len(cache.Host)))
				must(0, ops.Run(f.backend, f.shard.countSaturated(step)...))
				if count := slices.Max(ops.Elems[int32](step.Saturated.Host)); count == 0 || saturated != 0 {
					t.Errorf("%s: %d channels saturated in its own run, and %d in cache %d of kind %d", name, saturated, count, i, kind)
				}
				clear(cache.Host)
				clear(step.Saturated.Host)
			}
		}
	}
}
