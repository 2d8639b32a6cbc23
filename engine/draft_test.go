package engine_test

import (
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/shunt/shunt/engine"
	"github.com/shunt/shunt/ep/peer"
	"github.com/shunt/shunt/internal/backendtest"
	"github.com/shunt/shunt/ops"
)

const draftFixtures = "../models/testdata/drafts/"

// draftTraffic adds constraints, stop tokens and hot sampling to the usual. The tiny drafters have learnt nothing, but they sample
// with the model's noise, so their tokens are often right where that decides.
func draftTraffic(limits engine.Limits) []engine.Request {
	requests := within(traffic(), limits)[:6]
	for i := range requests {
		r := &requests[i]
		r.MaxTokens, r.Sampling.Temperature = 24+i, 4*r.Sampling.Temperature
		r.RoutedExperts = r.RoutedExperts && limits.SparseLayers > 0
	}
	requests[1].Constraint = &blocking{}
	requests[5].MinTokens, requests[5].StopTokens = 9, []int32{3, 5, 8, 13, 21, 34, 55}
	return requests
}

// target returns the folder of a fixture's model. The draft models all have the same.
func target(fixture string) string {
	if strings.HasPrefix(fixture, "eagle3") || strings.HasPrefix(fixture, "dflash") {
		fixture = "qwen3_5_moe"
	}
	return draftFixtures + fixture
}

// drafting returns settings under which a fixture's drafter always proposes three tokens.
func drafting(fixture string, c engine.Config) engine.Config {
	c.Model, c.DraftTokens = target(fixture), 3
	if c.DraftLayers = c.Model == draftFixtures+fixture; !c.DraftLayers {
		c.DraftModel = draftFixtures + fixture
	}
	return engine.WithFixedDrafts(c)
}

func wantRightAndWrongDrafts(t *testing.T, e *engine.Engine) {
	t.Helper()
	if s := e.Stats(); s.AcceptedTokens == 0 || s.AcceptedTokens == s.DraftedTokens || s.CacheUsage != 0 {
		t.Errorf("afterwards: %+v", s)
	}
}

// TestSameBitsWithDrafters compares tokens, logprobs and routing with those of an engine that drafts nothing.
func TestSameBitsWithDrafters(t *testing.T) {
	backendtest.Each(t, true, func(t *testing.T, open backendtest.Open) {
		for _, fixture := range []string{
			"deepseek_v3", "qwen3_5_moe", "deepseek_v4-fp4", "glm4_moe", "glm5_next", "minimax_m3_vl", "nemotron_h", "qwen4_exp_text", "eagle3", "dflash",
		} {
			t.Run(fixture, func(t *testing.T) { testDrafter(t, open, fixture) })
		}
	})
}

func testDrafter(t *testing.T, open backendtest.Open, fixture string) {
	plain := start(t, open, 1, engine.Config{Model: target(fixture)})
	want := generate(t, plain, draftTraffic(plain.Limits())...)
	for name, c := range map[string]struct {
		ranks int
		engine.Config
	}{
		"one rank":  {1, engine.Config{}},
		"preempted": {1, engine.Config{CacheTokens: 208, MaxNumBatchedTokens: 13}},
		"overlap":   {2, overlapping(engine.Config{MaxNumBatchedTokens: 45})},
		"tiers":     {3, engine.Config{CacheTokens: 208, HostCacheBytes: tierBytes, MaxNumBatchedTokens: 64}},
	} {
		t.Run(name, func(t *testing.T) {
			e := start(t, open, c.ranks, drafting(fixture, c.Config))
			for range 2 { // the second time from the cache
				wantSame(t, generate(t, e, draftTraffic(e.Limits())...), want)
			}
			wantRightAndWrongDrafts(t, e)
			wantOverlap(t, e, c.Config)
		})
	}
	t.Run("attention groups", func(t *testing.T) {
		grouped := engine.Config{Model: target(fixture), TensorParallelSize: 2, MaxNumBatchedTokens: 64}
		want := generate(t, start(t, open, 2, grouped), draftTraffic(plain.Limits())...)
		for _, c := range []engine.Config{grouped, overlapping(grouped)} {
			e := start(t, open, 4, drafting(fixture, c))
			wantSame(t, generate(t, e, draftTraffic(e.Limits())...), want)
			wantRightAndWrongDrafts(t, e)
			wantOverlap(t, e, c)
		}
	})
}

// TestDraftsAgreeWithScoring holds the kernels that verify drafts, which need not give the same bits, to those for prompts.
func TestDraftsAgreeWithScoring(t *testing.T) {
	backendtest.Each(t, false, func(t *testing.T, open backendtest.Open) {
		for _, fixture := range []string{"deepseek_v3", "qwen3_5_moe"} {
			t.Run(fixture, func(t *testing.T) {
				e := start(t, open, 1, drafting(fixture, engine.Config{MaxNumBatchedTokens: 64}))
				requests := draftTraffic(e.Limits())[1:4]
				agreesWithOneRank(t, e, requests, generate(t, e, requests...))
				wantRightAndWrongDrafts(t, e)
			})
		}
	})
}

// withPlainOutput runs a test on a family with MLA, one with recurrent layers, and a draft model, given their output for draftTraffic.
func withPlainOutput(t *testing.T, test func(t *testing.T, fixture string, want []engine.Event)) {
	for _, fixture := range []string{"deepseek_v3", "qwen3_5_moe", "dflash"} {
		t.Run(fixture, func(t *testing.T) {
			plain := start(t, backendtest.CPU, 1, engine.Config{Model: target(fixture)})
			test(t, fixture, generate(t, plain, draftTraffic(plain.Limits())...))
		})
	}
}

func TestDraftersRecover(t *testing.T) {
	const gap = 9 // the steps between failures
	withPlainOutput(t, func(t *testing.T, fixture string, want []engine.Event) {
		var steps atomic.Int32
		all, _ := workers(t, 2, peer.Open)
		all.model = target(fixture)
		e := start(t, nil, 0, drafting(fixture, engine.Config{
			Cluster: failingIf(all, func() bool { return steps.CompareAndSwap(gap, 0) }), MaxRestarts: 999, Exact: true,
			RedundantExperts: 2, RebalanceEvery: 1, OnStep: func(engine.StepInfo) { steps.Store(min(steps.Load()+1, gap)) },
		}))
		wantSame(t, generate(t, e, draftTraffic(e.Limits())...), want)
		if wantRightAndWrongDrafts(t, e); e.Status().Recoveries == 0 {
			t.Error("nothing failed")
		}
	})
}

func TestWorkersNeedTheLeadersDraftModel(t *testing.T) {
	all, _ := workers(t, 1, peer.Open)
	all.model, all.draftModel = target("eagle3"), t.TempDir()
	if err := os.CopyFS(all.draftModel, os.DirFS(draftFixtures+"eagle3")); err != nil {
		t.Fatal(err)
	}
	settings := drafting("eagle3", engine.Config{Cluster: all})
	start(t, nil, 0, settings)

	all.draftModel = draftFixtures + "eagle3-speculators"
	settings.Cluster = all
	if _, err := engine.Start(t.Context(), configure(t, nil, 0, settings)); err == nil || !strings.Contains(err.Error(), "eagle3-speculators/config.json is not") {
		t.Errorf("with another draft model: %v", err)
	}
}

func TestDraftLayerThatTheQuantiserDidNotList(t *testing.T) {
	const fixture = "qwen3_next" // in FP8, but for its draft layer
	unlisted := `{"quantization_config": {"quant_method": "compressed-tensors", "format": "float-quantized", "ignore": ["lm_head"],
		"config_groups": {"all": {"targets": ["Linear"], "weights": {"num_bits": 8, "strategy": "channel", "type": "float"}}}}}`
	listed := start(t, backendtest.CPU, 1, drafting(fixture, engine.Config{}))
	request := engine.Request{Prompt: []int32{1, 2, 3}, MaxTokens: 40, Sampling: engine.Sampling{Temperature: 4, Seed: 7}}
	want := generate(t, listed, request)

	all, _ := workers(t, 2, peer.Open)
	all.model = target(fixture)
	for _, e := range []*engine.Engine{
		start(t, backendtest.CPU, 1, drafting(fixture, engine.Config{Overrides: unlisted})),
		start(t, nil, 0, drafting(fixture, engine.Config{Overrides: unlisted, Cluster: all, Exact: true})),
	} {
		wantSame(t, generate(t, e, request), want)
		if got, want := e.Stats().AcceptedTokens, listed.Stats().AcceptedTokens; got != want || got == 0 {
			t.Errorf("%d drafted tokens were accepted, and %d with the layer listed", got, want)
		}
	}
}

func TestDraftersWithExpertsOnTheCPU(t *testing.T) {
	withPlainOutput(t, func(t *testing.T, fixture string, want []engine.Event) {
		e := start(t, backendtest.CPU, 2, engine.WithBorrowCosts(drafting(fixture, engine.Config{CPUExperts: 2}), borrowHalf))
		wantSame(t, generate(t, e, draftTraffic(e.Limits())...), want)
		wantRightAndWrongDrafts(t, e)
	})
}

func TestDraftersAreHandedOver(t *testing.T) {
	withPlainOutput(t, func(t *testing.T, fixture string, _ []engine.Event) {
		prefill, _ := transferring(t, backendtest.CPU, 1, drafting(fixture, engine.Config{}), engine.KVTransfer{SameBits: true})
		decode, _ := transferring(t, backendtest.CPU, 2, drafting(fixture, engine.Config{}), engine.KVTransfer{SameBits: true})
		plain, _ := transferring(t, backendtest.CPU, 1, engine.Config{Model: target(fixture)}, engine.KVTransfer{SameBits: true})
		r := engine.Request{Prompt: text(1, 200)[:70], MaxTokens: 60, Sampling: engine.Sampling{Temperature: 2}, Logprobs: true}
		r = within([]engine.Request{r}, plain.Limits())[0]
		ticket := prefilled(t, prefill, r)
		if err := decode.TakeOver(t.Context(), r, ticket); err != nil {
			t.Fatal(err)
		}
		wantSame(t, generate(t, decode, r), generate(t, plain, r))

		// The drafter's cache has come too, so its drafts are those of the engine that computed the prompt.
		generate(t, prefill, r)
		if got, own := decode.Stats(), prefill.Stats(); got.CachedTokens == 0 || got.AcceptedTokens != own.AcceptedTokens || got.Drafts != own.Drafts {
			t.Errorf("with a cache that was taken over: %+v\nwith its own: %+v", got, own)
		}
		r.CacheSalt = "new"
		if plain.TakeOver(t.Context(), r, prefilled(t, prefill, r)) == nil {
			t.Error("an engine without a drafter took over pages that have a drafter's cache")
		}
	})
}

// Where noise decides nearly every token, a draft that has the noise of its verification is nearly always right.
func TestDraftsShareTheModelsNoise(t *testing.T) {
	for _, fixture := range []string{"qwen3_5_moe", "eagle3-speculators-whole-vocabulary", "dflash"} {
		e := start(t, backendtest.CPU, 1, drafting(fixture, engine.Config{}))
		generate(t, e, engine.Request{Prompt: []int32{1, 2, 3}, MaxTokens: 60, Sampling: engine.Sampling{Temperature: 100, Seed: 7}})
		if s := e.Stats(); s.DraftedTokens < 36 || s.AcceptedTokens < s.DraftedTokens*9/10 {
			t.Errorf("%s: %d of %d drafted tokens were accepted", fixture, s.AcceptedTokens, s.DraftedTokens)
		}
	}
}

func TestDraftSettingsAreRefused(t *testing.T) {
	rate, beyond := 0.5, 1.5
	model := draftFixtures + "deepseek_v3"
	for says, c := range map[string]engine.Config{
		"no draft layers":             {Model: tinyModel, DraftLayers: true},
		"two drafters":                {Model: model, DraftLayers: true, DraftModel: model},
		"Config.Drafter cannot":       {Model: model, DraftLayers: true, Drafter: engine.NGram{}},
		"from 1 to 15":                {Model: model, DraftLayers: true, DraftTokens: 16},
		"DraftTokens needs a drafter": {Model: model, DraftTokens: 2},
		"needs Config.RandomWeights":  {Model: model, DraftLayers: true, ForcedAcceptance: &rate},
		"from 0 to 1":                 {Model: model, DraftLayers: true, RandomWeights: true, ForcedAcceptance: &beyond},
	} {
		if _, err := engine.Start(t.Context(), configure(t, backendtest.CPU, 1, c)); err == nil || !strings.Contains(err.Error(), says) {
			t.Errorf("got %v, want %q", err, says)
		}
	}
}

// dawdling is a constraint some of whose masks come too late for their step.
type dawdling struct{ blocking }

func (c *dawdling) Mask(mask []uint32) {
	if c.accepted%7 == 0 {
		time.Sleep(5 * time.Millisecond)
	}
	c.blocking.Mask(mask)
}

// draftEdges returns hot requests, whose drafts are mostly right, that end in every way at every place in a draft.
func draftEdges(l engine.Limits) (requests []engine.Request) {
	random := rand.New(rand.NewPCG(2, 7))
	tokens := func(n int) (text []int32) {
		for range n {
			text = append(text, random.Int32N(int32(l.Vocab)))
		}
		return text
	}
	for i := range 18 {
		r := engine.Request{
			Prompt: tokens(1 + i%3*random.IntN(20)), MaxTokens: 1 + 4*i, Logprobs: true, TopLogprobs: 2,
			Sampling: engine.Sampling{Temperature: 30, Seed: uint64(i)},
		}
		switch i % 6 {
		case 0:
			r.StopTokens, r.MinTokens = tokens(l.Vocab/8), i
		case 1:
			r.Sampling.FrequencyPenalty, r.Sampling.RepetitionPenalty, r.Sampling.LogitBias = 2, 1.5, map[int32]float32{3: 100}
		case 2:
			r.Sampling.LogitBias, r.BadWords = map[int32]float32{4: 100, 5: 100}, [][]int32{{4, 4}, {5, 4, 5}}
		case 3:
			r.Constraint = &dawdling{}
		case 4:
			r.Sampling.TopP = 0.9
		}
		requests = append(requests, r)
	}
	return requests
}

// TestLongDraftsAtTheEdges has a context so short that many requests fill it, and goes on from each one's output in the cache.
func TestLongDraftsAtTheEdges(t *testing.T) {
	const context = 48
	converse := func(t *testing.T, c engine.Config) (*engine.Engine, []engine.Event) {
		c.MaxModelLen, c.MaxNumSeqs, c.MaxNumBatchedTokens = context, 3, 64
		e := start(t, backendtest.CPU, 1, c)
		requests := draftEdges(e.Limits())
		outputs := generate(t, e, requests...)
		for i, r := range requests {
			text := slices.Concat(r.Prompt, ids(outputs[i]))
			requests[i] = engine.Request{Prompt: text[:min(len(text), context-3)], MaxTokens: 3, Logprobs: true}
		}
		return e, append(outputs, generate(t, e, requests...)...)
	}
	for _, fixture := range []string{"deepseek_v4-fp4", "qwen4_exp_text", "glm5_next", "nemotron_h", "eagle3", "dflash"} {
		t.Run(fixture, func(t *testing.T) {
			_, want := converse(t, engine.Config{Model: target(fixture)})
			for _, cache := range []int{0, 2 * context} {
				c := drafting(fixture, engine.Config{CacheTokens: cache})
				c.DraftTokens = ops.MaxDraft
				e, got := converse(t, c)
				wantSame(t, got, want)
				wantRightAndWrongDrafts(t, e)
			}
		})
	}
}
