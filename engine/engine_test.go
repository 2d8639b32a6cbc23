package engine_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"reflect"
	"slices"
	"testing"

	"go.uber.org/goleak"

	"github.com/shunt/shunt/engine"
	"github.com/shunt/shunt/ep/peer"
	"github.com/shunt/shunt/internal/backendtest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const (
	tinyModel = "../models/testdata/qwen3_moe"
	vocab     = 331
)

func configure(t *testing.T, open backendtest.Open, ranks int, c engine.Config) engine.Config {
	if c.Model == "" {
		c.Model = tinyModel
	}
	if c.MaxNumBatchedTokens == 0 {
		c.MaxNumBatchedTokens = 256
	}
	if c.MaxNumSeqs == 0 {
		c.MaxNumSeqs = 16
	}
	c.Transport = peer.Connect
	for range ranks {
		c.Backends = append(c.Backends, open(t))
	}
	return c
}

func start(t *testing.T, open backendtest.Open, ranks int, c engine.Config) *engine.Engine {
	t.Helper()
	e, err := engine.Start(t.Context(), configure(t, open, ranks, c))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := e.Close(); err != nil {
			t.Error(err)
		}
	})
	return e
}

func submit(ctx context.Context, t *testing.T, e *engine.Engine, r engine.Request) engine.Stream {
	t.Helper()
	s, err := e.Submit(ctx, r)
	if err != nil {
		t.Fatal(err)
	}
	return s
}

// join returns a stream's events as one, without the count of cached tokens.
func join(s engine.Stream) (all engine.Event, err error) {
	for {
		e, err := s.Next()
		if errors.Is(err, io.EOF) {
			return all, nil
		} else if err != nil {
			return all, err
		}
		all.Prompt, all.Tokens, all.Finish = append(all.Prompt, e.Prompt...), append(all.Tokens, e.Tokens...), e.Finish
		all.Experts = append(all.Experts, e.Experts...)
	}
}

// generate runs requests together.
func generate(t *testing.T, e *engine.Engine, requests ...engine.Request) (outputs []engine.Event) {
	t.Helper()
	var streams []engine.Stream
	for _, r := range requests {
		streams = append(streams, submit(t.Context(), t, e, r))
	}
	for _, s := range streams {
		output, err := join(s)
		if err != nil {
			t.Fatal(err)
		}
		outputs = append(outputs, output)
	}
	return outputs
}

func ids(e engine.Event) (ids []int32) {
	for _, token := range e.Tokens {
		ids = append(ids, token.ID)
	}
	return ids
}

// traffic is requests of every kind, half of which begin alike.
func traffic() (requests []engine.Request) {
	random := rand.New(rand.NewPCG(1, 1))
	tokens := func(n int) (text []int32) {
		for range n {
			text = append(text, random.Int32N(vocab))
		}
		return text
	}
	common := tokens(50)
	samplings := []engine.Sampling{
		{},
		{Temperature: 1, TopP: 0.9},
		{Temperature: 0.7, TopK: 20, MinP: 0.01, LogitBias: map[int32]float32{7: 3}},
		{Temperature: 1, RepetitionPenalty: 1.3, PresencePenalty: 0.5, FrequencyPenalty: 0.5},
	}
	for i := range 12 {
		r := engine.Request{
			Prompt: slices.Concat(common[:i%2*50], tokens(1+random.IntN(90))), MaxTokens: 40 + i,
			Sampling: samplings[i%4], Logprobs: true, TopLogprobs: 3, PromptLogprobs: i%3 == 0, RoutedExperts: i%5 < 3,
		}
		r.Sampling.Seed = uint64(i)
		requests = append(requests, r)
	}
	return requests
}

// hindsight drafts from outputs that are already known, but for every seventh token.
type hindsight [][]int32

func (h hindsight) Draft(tokens []int32, n int) (draft []int32) {
	for _, text := range h {
		if len(text) > len(tokens) && slices.Equal(text[:len(tokens)], tokens) {
			draft = slices.Clone(text[len(tokens):min(len(tokens)+n, len(text))])
		}
	}
	for i := 6 - len(tokens)%7; i < len(draft); i += 7 {
		draft[i] = 1
	}
	return draft
}

var recurrent = []string{"qwen3_next", "qwen3_next-fp8", "nemotron_h", "kimi_linear", "glm5_next", "qwen4_exp"}

// TestSameBits compares tokens and logprobs with those of each request alone on one rank, for each kind of cache.
func TestSameBits(t *testing.T) {
	backendtest.Each(t, true, func(t *testing.T, open backendtest.Open) {
		for _, family := range []string{
			"qwen3_moe", "gpt_oss", "deepseek_v3", "qwen3_next", "qwen3_next-fp8", "glm_moe_dsa", "deepseek_v4", "minimax_m3_vl",
			"gemma4", "nemotron_h", "kimi_linear", "glm5_next", "qwen4_exp",
		} {
			t.Run(family, func(t *testing.T) { testSameBits(t, open, family) })
		}
	})
}

func testSameBits(t *testing.T, open backendtest.Open, family string) {
	model, requests := "../models/testdata/"+family, traffic()
	var want []engine.Event
	var known hindsight
	const reuses = 8 // a request that may take its prompt from the cache
	alone := start(t, open, 1, engine.Config{Model: model})
	for i, r := range requests {
		for j := range r.Prompt {
			r.Prompt[j] %= int32(alone.Limits().Vocab)
		}
		r.CacheSalt = fmt.Sprint(i)
		want = append(want, generate(t, alone, r)...)
		known = append(known, slices.Concat(r.Prompt, ids(want[i])))
	}
	for name, c := range map[string]struct {
		ranks int
		engine.Config
	}{
		"batched":   {1, engine.Config{}},
		"chunked":   {1, engine.Config{MaxNumBatchedTokens: 7}},
		"preempted": {1, engine.Config{CacheTokens: 256}},
		"drafted":   {1, engine.Config{Drafter: known}},
		"2 ranks":   {2, engine.Config{Drafter: known}},
		"3 ranks":   {3, engine.Config{MaxNumBatchedTokens: 24}},
		"tiers":     {3, engine.Config{CacheTokens: 208, HostCacheBytes: tierBytes, Drafter: known}},
		"4 ranks":   {4, engine.Config{CacheTokens: 208}},
		"overlap":   {2, overlapping(engine.Config{MaxNumBatchedTokens: 61, Drafter: known})},
	} {
		t.Run(name, func(t *testing.T) {
			c.Model = model
			e := start(t, open, c.ranks, c.Config)
			for range 2 { // the second time from the cache
				for i, got := range generate(t, e, requests...) {
					if !reflect.DeepEqual(got, want[i]) {
						t.Fatalf("request %d:\n got %v\nwant %v", i, got, want[i])
					}
				}
			}
			wantOverlap(t, e, c.Config)
			if slices.Contains(recurrent, family) { // the traffic may push out its own snapshots, and a lone request does not
				for range 2 {
					wantSame(t, generate(t, e, requests[reuses]), want[reuses:][:1])
				}
			}
			s := e.Stats()
			if s.CachedTokens == 0 || name == "preempted" && s.Preemptions == 0 || s.CacheUsage != 0 ||
				c.Drafter != nil && (s.AcceptedTokens == 0 || s.AcceptedTokens == s.DraftedTokens) {
				t.Errorf("afterwards: %+v", s)
			}
		})
	}
}

// TestDecodingAgreesWithScoring holds the kernels for decodes, which need not give the same bits, to those for chunks.
func TestDecodingAgreesWithScoring(t *testing.T) {
	backendtest.Each(t, false, func(t *testing.T, open backendtest.Open) {
		for _, model := range []string{"granitemoe", "llama"} {
			t.Run(model, func(t *testing.T) {
				e := start(t, open, 2, engine.Config{Model: "../models/testdata/" + model})
				requests := traffic()
				for i := range requests {
					for j := range requests[i].Prompt {
						requests[i].Prompt[j] %= int32(e.Limits().Vocab)
					}
				}
				var sum, count float32
				for i, output := range generate(t, e, requests...) {
					prompt := requests[i].Prompt
					scored := generate(t, e, engine.Request{Prompt: slices.Concat(prompt, ids(output)), PromptLogprobs: true})[0]
					for j, token := range output.Tokens {
						difference := token.Logprob - scored.Prompt[len(prompt)-1+j].Logprob
						sum, count = sum+max(difference, -difference), count+1
					}
				}
				if !(sum/count < 0.01) {
					t.Errorf("logprobs differ by %g on average", sum/count)
				}
			})
		}
	})
}

// counting allows only the token after the last, and then the stop token 0.
type counting struct{ last, end int32 }

func (c *counting) Mask(mask []uint32) {
	clear(mask)
	next := (c.last + 1) % (c.end + 1)
	mask[next/32] = 1 << (next % 32)
}

func (c *counting) Accept(token int32) error {
	c.last = token
	return nil
}

func TestEndings(t *testing.T) {
	backendtest.Each(t, false, func(t *testing.T, open backendtest.Open) {
		e := start(t, open, 1, engine.Config{MaxModelLen: 20})
		prompt, stop := []int32{1, 2, 3}, []int32{0}
		eager := engine.Sampling{LogitBias: map[int32]float32{0: 100, 9: 50}}
		for name, c := range map[string]struct {
			request engine.Request
			tokens  []int32
			finish  engine.Finish
		}{
			"stop token":   {engine.Request{Prompt: prompt, MaxTokens: 5, StopTokens: stop, Sampling: eager}, []int32{0}, engine.FinishStop},
			"max tokens":   {engine.Request{Prompt: prompt, MaxTokens: 2, Sampling: eager}, []int32{0, 0}, engine.FinishLength},
			"no tokens":    {engine.Request{Prompt: make([]int32, 20)}, nil, engine.FinishLength},
			"full context": {engine.Request{Prompt: make([]int32, 19), MaxTokens: 9, Sampling: eager}, []int32{0}, engine.FinishLength},
			"min tokens": {
				engine.Request{Prompt: prompt, MaxTokens: 5, MinTokens: 2, StopTokens: stop, Sampling: eager}, []int32{9, 9, 0}, engine.FinishStop,
			},
			"constraint": {
				engine.Request{Prompt: prompt, MaxTokens: 9, MinTokens: 8, StopTokens: stop, Constraint: &counting{30, 34}},
				[]int32{31, 32, 33, 34, 0}, engine.FinishStop,
			},
		} {
			if got := generate(t, e, c.request)[0]; !slices.Equal(ids(got), c.tokens) || got.Finish != c.finish {
				t.Errorf("%s: got %v and %q, want %v and %q", name, ids(got), got.Finish, c.tokens, c.finish)
			}
		}
	})
}

func TestRandomWeightsRouteEvenlyOnAnyRanks(t *testing.T) {
	var outputs [][]engine.Event
	for _, ranks := range []int{1, 3} {
		touched := 0
		e := start(t, backendtest.CPU, ranks, engine.Config{RandomWeights: true, OnStep: func(s engine.StepInfo) { touched = s.ExpertsTouched }})
		outputs = append(outputs, generate(t, e, engine.Request{Prompt: traffic()[1].Prompt, PromptLogprobs: true}))
		if touched != 11 {
			t.Errorf("%d ranks touched %d of 11 experts", ranks, touched)
		}
	}
	if !reflect.DeepEqual(outputs[0], outputs[1]) {
		t.Error("random weights depend on the placement")
	}
}
