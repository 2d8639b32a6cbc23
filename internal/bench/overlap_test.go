package bench

import (
	"errors"
	"io"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/shunt/shunt/cpu"
	"github.com/shunt/shunt/cuda"
	"github.com/shunt/shunt/engine"
	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/ep/paced"
	"github.com/shunt/shunt/ep/peer"
	"github.com/shunt/shunt/ops"
)

// overlapCase is some of DeepSeek-V3's sparse layers on two ranks, each of which reads a prompt in every step.
type overlapCase struct {
	open      func() (ops.Backend, error)
	overrides string
	tokens    int
}

const (
	overlapRanks, overlapSteps = 2, 11

	fourLayers = `{"num_hidden_layers": 4, "first_k_dense_replace": 0, "vocab_size": 1024`
	narrowed   = `, "hidden_size": 512, "num_attention_heads": 8, "num_key_value_heads": 8, "q_lora_rank": 128, "kv_lora_rank": 128,
		"moe_intermediate_size": 128, "n_routed_experts": 32, "n_group": 2, "topk_group": 2`
)

// schedule is an order of a step's work.
type schedule string

const (
	serial schedule = "serial" // the control: its rounds share one buffer, so only the shared expert runs beside the wire
	whole  schedule = "whole"  // its rounds are pipelined
	halves schedule = "halves" // two-batch overlap
)

// BenchmarkOverlap paces the wire between the ranks so that it would take a third of a step in which nothing overlapped. It reports
// the share of the wire's time by which a step is not slower than one without a wire, for each schedule. So what the halves
// cost counts against them. On either device a half is still exchanged in throughput mode. It needs idle cores.
func BenchmarkOverlap(b *testing.B) {
	b.Run("cpu", overlapCase{func() (ops.Backend, error) { return cpu.New(cpu.Options{Threads: 1}), nil }, fourLayers + narrowed + "}", 1024}.run)
	b.Run("cuda", overlapCase{func() (ops.Backend, error) { return cuda.New(cuda.Options{}) }, fourLayers + "}", 8192}.run)
}

func (c overlapCase) run(b *testing.B) {
	results := map[string][]float64{}
	note := func(unit string, value float64) { results[unit] = append(results[unit], value) }
	for b.Loop() {
		direct, bytes := c.timeStep(b, 0, whole)
		note("ms-without-wire", 1e3*direct)
		wire := direct / 2
		for _, s := range []schedule{serial, whole, halves} {
			step, _ := c.timeStep(b, bytes/wire, s)
			note("%hidden-"+string(s), 100*(1-(step-direct)/wire))
		}
	}
	b.ReportMetric(0, "ns/op")
	for unit, values := range results {
		b.ReportMetric(middle(values), unit)
	}
}

func middle(values []float64) float64 { return slices.Sorted(slices.Values(values))[len(values)/2] }

// timeStep returns the median seconds of a full step, and the bytes that a rank sends in one. With a rate of 0 there is no wire:
// the ranks write to each other's memory.
func (c overlapCase) timeStep(b *testing.B, bytesPerSecond float64, order schedule) (seconds, bytes float64) {
	var times []float64
	last, wire := time.Now(), paced.New(bytesPerSecond)
	wire.Lockstep = true
	config := engine.Config{
		Model: "../../scripts/shapes/deepseek-v3-8-layers-fp8", Overrides: c.overrides, RandomWeights: true,
		Transport: wire.Connect, DomainSize: 1, Overlap: engine.OverlapOff, OverlapDecodeTokens: c.tokens, OverlapPrefillTokens: c.tokens,
		MaxNumBatchedTokens: c.tokens, MaxModelLen: c.tokens + 1, MaxNumSeqs: 4 * overlapRanks, CacheTokens: 4 * c.tokens,
		OnStep: func(s engine.StepInfo) {
			if s.PrefillTokens == overlapRanks*c.tokens {
				times = append(times, time.Since(last).Seconds())
			}
			last = time.Now()
		},
	}
	switch {
	case bytesPerSecond == 0:
		config.Transport = peer.Connect
	case order == halves:
		config.Overlap = engine.OverlapOn
	case order == serial:
		config.Transport = func(members []ep.Member) ([]ep.Link, error) {
			for i := range members {
				members[i].Config.RoundBuffers = 1
			}
			return wire.Connect(members)
		}
	}
	for range overlapRanks {
		backend, err := c.open()
		if err != nil {
			b.Skip(err)
		}
		config.Backends = append(config.Backends, backend)
	}
	e, err := engine.Start(b.Context(), config)
	check(b, err)
	defer func() { check(b, errors.Join(e.Close(), wire.Close())) }()
	c.readPrompts(b, e)

	for { // the ranks' meters are read when the engine falls idle
		if ranks := e.Status().Ranks; ranks[0].Tokens+ranks[1].Tokens == int64(overlapSteps*overlapRanks*c.tokens) {
			return middle(times), float64(ranks[0].SentBytes+ranks[1].SentBytes) / (overlapRanks * overlapSteps)
		}
		check(b, e.Err())
		time.Sleep(time.Millisecond)
	}
}

func (c overlapCase) readPrompts(b *testing.B, e *engine.Engine) {
	var streams []engine.Stream
	random := rand.New(rand.NewPCG(1, 2))
	for range overlapRanks * overlapSteps {
		r := engine.Request{MaxTokens: 1}
		for range c.tokens {
			r.Prompt = append(r.Prompt, random.Int32N(int32(e.Limits().Vocab)))
		}
		stream, err := e.Submit(b.Context(), r)
		check(b, err)
		streams = append(streams, stream)
	}
	for _, stream := range streams {
		for _, err := stream.Next(); !errors.Is(err, io.EOF); _, err = stream.Next() {
			check(b, err)
		}
	}
}
