package engine_test

import (
	"fmt"
	"reflect"
	"slices"
	"testing"

	"github.com/shunt/shunt/engine"
	"github.com/shunt/shunt/internal/backendtest"
	"github.com/shunt/shunt/models"
	"github.com/shunt/shunt/ops"
)

// withPromptForms asks to be told of prompts, as a deterministic Hopper card does, so that a CPU's tests take that path too.
type withPromptForms struct{ ops.Backend }

func (b withPromptForms) Info() ops.Info {
	info := b.Backend.Info()
	info.PromptForms = true
	return info
}

// The fixtures' heads are too narrow to have a form for prompts, so these models have published ones, and random weights.
func TestSameBitsWithPromptForms(t *testing.T) {
	backendtest.Each(t, true, func(t *testing.T, open backendtest.Open) {
		if open(t).Info().Host {
			open = func(t *testing.T) ops.Backend { return withPromptForms{backendtest.CPU(t)} }
		}
		for family, overrides := range map[string]string{
			"deepseek_v3": `{"kv_lora_rank": 64, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "rms_norm_eps": 1e-6}`,
			"qwen3_5_moe": `{"linear_key_head_dim": 128, "rms_norm_eps": 1e-6}`,
		} {
			t.Run(family, func(t *testing.T) { testPromptForms(t, open, family, overrides) })
		}
	})
}

func testPromptForms(t *testing.T, open backendtest.Open, family, overrides string) {
	if m, err := models.OpenOverridden(target(family), overrides, models.Precision{}); err != nil || m.PromptTile == 0 {
		t.Fatalf("the model has no form for prompts: %v", err)
	}
	begin := func(t *testing.T, ranks int, c engine.Config) *engine.Engine {
		c.Model, c.Overrides, c.RandomWeights, c.MaxNumSeqs = target(family), overrides, true, 4
		return start(t, open, ranks, c)
	}
	alone := begin(t, 1, engine.Config{})
	var want []engine.Event
	var known hindsight
	var requests []engine.Request
	add := func(r engine.Request) {
		requests = append(requests, r)
		r.CacheSalt = fmt.Sprint(len(want))
		want = append(want, generate(t, alone, r)...)
		known = append(known, slices.Concat(r.Prompt, ids(want[len(want)-1])))
	}
	for i, length := range []int{48, 33, 77} {
		r := engine.Request{MaxTokens: 24, Logprobs: true, TopLogprobs: 3, Sampling: engine.Sampling{Temperature: 1, Seed: uint64(i)}}
		for j := range length {
			r.Prompt = append(r.Prompt, int32(j*j%alone.Limits().Vocab))
		}
		add(r)
	}
	// A later turn has an output in its prompt, whose cache it must not take.
	add(engine.Request{Prompt: append(slices.Clone(known[0]), 5), MaxTokens: 4, Logprobs: true, TopLogprobs: 3})

	for name, c := range map[string]struct {
		ranks int
		engine.Config
	}{
		"chunked":      {1, engine.Config{MaxNumBatchedTokens: 8, Drafter: known}},
		"draft layers": {1, drafting(family, engine.Config{MaxNumBatchedTokens: 64})},
		"preempted":    {1, engine.Config{CacheTokens: 160}},
		"overlap":      {2, overlapping(engine.Config{MaxNumBatchedTokens: 128})},
	} {
		t.Run(name, func(t *testing.T) {
			e := begin(t, c.ranks, c.Config)
			got := slices.Concat(generate(t, e, requests[:3]...), generate(t, e, requests[3]))
			for i := range got {
				if !reflect.DeepEqual(got[i], want[i]) {
					t.Errorf("request %d:\n got %v\nwant %v", i, got[i], want[i])
				}
			}
			wantOverlap(t, e, c.Config)
			if s := e.Stats(); s.CachedTokens == 0 || name == "preempted" && s.Preemptions == 0 || c.Drafter != nil && s.AcceptedTokens == 0 {
				t.Errorf("afterwards: %+v", s)
			}
		})
	}
}
