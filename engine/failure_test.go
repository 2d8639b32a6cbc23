package engine_test

import (
	"context"
	"errors"
	"math"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/shunt/shunt/engine"
	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/ep/peer"
	"github.com/shunt/shunt/internal/backendtest"
	"github.com/shunt/shunt/ops"
)

// faulty is a back end with faults put in.
type faulty struct {
	ops.Backend
	info      *ops.Info
	allocs    int          // how many succeed, if not 0
	beforeRun func() error // of each program
}

var errInjected = errors.New("injected fault")

func (f *faulty) Info() ops.Info {
	if f.info != nil {
		return *f.info
	}
	return f.Backend.Info()
}

func (f *faulty) Alloc(dtype ops.DType, shape ...int) (ops.Tensor, error) {
	if f.allocs--; f.allocs == 0 {
		return ops.Tensor{}, errInjected
	}
	return f.Backend.Alloc(dtype, shape...)
}

func (f *faulty) Record(list ...ops.Op) (ops.Program, error) {
	p, err := f.Backend.Record(list...)
	return faultyProgram{p, f}, err
}

type faultyProgram struct {
	ops.Program
	backend *faulty
}

func (p faultyProgram) Run() error {
	if p.backend.beforeRun != nil {
		if err := p.backend.beforeRun(); err != nil {
			return err
		}
	}
	return p.Program.Run()
}

// lastIsFaulty opens back ends of which the n-th has the faults.
func lastIsFaulty(n int, faults faulty) backendtest.Open {
	return func(t *testing.T) ops.Backend {
		if n--; n > 0 {
			return backendtest.CPU(t)
		}
		faults.Backend = backendtest.CPU(t)
		return &faults
	}
}

var long = engine.Request{Prompt: []int32{1, 2, 3}, MaxTokens: 500}

func TestFailedRankEndsEveryRequestWithItsCause(t *testing.T) {
	var runs atomic.Int32
	e := start(t, lastIsFaulty(3, faulty{beforeRun: func() error {
		if runs.Add(1) == 10 {
			return errInjected
		}
		return nil
	}}), 3, engine.Config{Timeout: time.Hour})
	healthy := ids(generate(t, start(t, backendtest.CPU, 1, engine.Config{}), long)[0])

	output, err := join(submit(t.Context(), t, e, long))
	if !errors.Is(err, errInjected) || !errors.Is(err, engine.ErrClosed) || !strings.Contains(err.Error(), "rank 2") {
		t.Errorf("the request ended with %v", err)
	}
	for i, token := range ids(output) {
		if token != healthy[i] {
			t.Errorf("token %d is wrong", i)
		}
	}
	<-e.Done()
	if _, err := e.Submit(t.Context(), long); !errors.Is(err, errInjected) || !errors.Is(e.Err(), errInjected) {
		t.Errorf("afterwards Submit gives %v, and Err %v", err, e.Err())
	}
}

func TestStalledRankIsNamed(t *testing.T) {
	release := make(chan struct{})
	defer close(release)
	var serving atomic.Bool
	e := start(t, lastIsFaulty(2, faulty{beforeRun: func() error {
		if serving.Load() {
			<-release
		}
		return nil
	}}), 2, engine.Config{Timeout: time.Second})
	serving.Store(true)
	_, err := join(submit(t.Context(), t, e, long))
	if wait, ok := errors.AsType[*ops.ExchangeError](err); !ok || wait.Peer != 1 || !errors.Is(err, ops.ErrTimeout) {
		t.Errorf("the request ended with %v", err)
	}
}

func TestStartTriesTheExchange(t *testing.T) {
	config := configure(t, backendtest.CPU, 2, engine.Config{Timeout: 50 * time.Millisecond})
	config.Transport = func(members []ep.Member) ([]ep.Link, error) {
		links, err := peer.Connect(members)
		strays, strayErr := peer.Connect(members)
		links[1].Windows = strays[1].Windows
		return links, errors.Join(err, strayErr)
	}
	if _, err := engine.Start(t.Context(), config); !errors.Is(err, engine.ErrTransport) {
		t.Errorf("ranks that write past each other start with %v", err)
	}
}

// gated returns an engine that computes nothing until open is called.
func gated(t *testing.T, c engine.Config) (e *engine.Engine, open func()) {
	gate, open := context.WithCancel(t.Context())
	return start(t, lastIsFaulty(1, faulty{beforeRun: func() error {
		<-gate.Done()
		return nil
	}}), 1, c), open
}

func TestQueueAndCancellation(t *testing.T) {
	e, open := gated(t, engine.Config{MaxNumSeqs: 1, MaxQueued: 2})
	leaving, leave := context.WithCancel(t.Context())
	running, waiting := submit(leaving, t, e, long), submit(leaving, t, e, long)
	staying := submit(t.Context(), t, e, engine.Request{Prompt: long.Prompt, MaxTokens: 3})
	if _, err := e.Submit(t.Context(), long); !errors.Is(err, engine.ErrQueueFull) {
		t.Errorf("a fourth request gives %v", err)
	}
	leave()
	for _, s := range []engine.Stream{running, waiting} {
		if _, err := join(s); !errors.Is(err, context.Canceled) {
			t.Errorf("a cancelled request ended with %v", err)
		}
	}
	open()
	if output, err := join(staying); err != nil || len(output.Tokens) != 3 {
		t.Errorf("the other request got %v, %v", output, err)
	}
	if s := e.Stats(); s.Running+s.Waiting != 0 || s.CacheUsage != 0 || s.OutputTokens >= int64(long.MaxTokens) {
		t.Errorf("afterwards: %+v", s)
	}
}

func TestCloseEndsRequests(t *testing.T) {
	e, open := gated(t, engine.Config{})
	defer open()
	s := submit(t.Context(), t, e, long)
	go e.Close()
	if _, err := join(s); !errors.Is(err, engine.ErrClosed) {
		t.Errorf("the request ended with %v", err)
	}
}

type impossible struct{}

func (impossible) Mask(mask []uint32) { clear(mask) }
func (impossible) Accept(int32) error { return nil }

func TestBadRequestsDisturbNoOther(t *testing.T) {
	e := start(t, backendtest.CPU, 1, engine.Config{})
	good := submit(t.Context(), t, e, long)
	one := []int32{1}
	for param, r := range map[string]engine.Request{
		"prompt":         {Prompt: []int32{vocab}},
		"max_tokens":     {Prompt: one, MaxTokens: -1},
		"min_tokens":     {Prompt: one, MaxTokens: 1, MinTokens: 2},
		"top_logprobs":   {Prompt: one, TopLogprobs: 21},
		"stop_token_ids": {Prompt: one, StopTokens: []int32{-1}},
		"temperature":    {Prompt: one, Sampling: engine.Sampling{Temperature: float32(math.NaN())}},
		"logit_bias":     {Prompt: one, Sampling: engine.Sampling{LogitBias: map[int32]float32{1: 101}}},
	} {
		_, err := e.Submit(t.Context(), r)
		if refusal, ok := errors.AsType[*engine.RequestError](err); !ok || refusal.Param != param {
			t.Errorf("%s: got %v", param, err)
		}
	}
	if output, err := join(submit(t.Context(), t, e, engine.Request{Prompt: one, MaxTokens: 5, Constraint: impossible{}})); err == nil {
		t.Errorf("a constraint that allows nothing gave %v", output)
	}
	if output, err := join(good); err != nil || len(output.Tokens) != long.MaxTokens {
		t.Errorf("the good request got %d tokens and %v", len(output.Tokens), err)
	}
}

func TestStartRefuses(t *testing.T) {
	const large = "../scripts/shapes/qwen3-30b-a3b"
	card := faulty{info: &ops.Info{Device: "cuda:0", Name: "a small card", TotalMemory: 24 << 30, FreeMemory: 23 << 30}, allocs: 1}
	for name, c := range map[string]struct {
		open   backendtest.Open
		ranks  int
		config engine.Config
		want   []string
	}{
		"too large":    {lastIsFaulty(1, card), 1, engine.Config{Model: large}, []string{"a small card", "need 57.", "22.06 GiB of its 24.00", "Config.MaxModelLen"}},
		"long context": {backendtest.CPU, 1, engine.Config{MaxModelLen: 513}, []string{"513", "512"}},
		"many ranks":   {backendtest.CPU, 12, engine.Config{}, []string{"11 experts over 12 ranks"}},
		"no memory":    {lastIsFaulty(2, faulty{allocs: 9}), 2, engine.Config{}, []string{"rank 1", errInjected.Error()}},
		"no model":     {backendtest.CPU, 1, engine.Config{Model: t.TempDir()}, []string{"config.json"}},
	} {
		_, err := engine.Start(t.Context(), configure(t, c.open, c.ranks, c.config))
		for _, want := range c.want {
			if err == nil || !strings.Contains(err.Error(), want) {
				t.Errorf("%s: got %v, want %q in it", name, err, want)
			}
		}
	}
}

func TestContextShrinksToTheMemoryUnlessItWasSet(t *testing.T) {
	small := faulty{info: &ops.Info{Device: "cpu", Host: true, TotalMemory: 1 << 30, FreeMemory: 1 << 30}}
	config := engine.Config{Model: "../models/testdata/qwen3_moe", CacheTokens: 64}
	if got := start(t, lastIsFaulty(1, small), 1, config).Limits().MaxModelLen; got != 64 {
		t.Errorf("the context is %d, with a cache of 64 tokens", got)
	}
	config.MaxModelLen = 100
	if _, err := engine.Start(t.Context(), configure(t, lastIsFaulty(1, small), 1, config)); err == nil {
		t.Error("a context of 100 was accepted, with a cache of 64 tokens")
	}
}
