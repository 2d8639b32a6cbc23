package engine_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/shunt/shunt/engine"
	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/ep/peer"
	"github.com/shunt/shunt/ep/tcp"
	"github.com/shunt/shunt/internal/backendtest"
	"github.com/shunt/shunt/ops"
)

func TestRecomputedSequencesGiveTheSameBits(t *testing.T) {
	want := generate(t, start(t, backendtest.CPU, 1, engine.Config{}), traffic()...)
	for name, drafter := range map[string]engine.Drafter{"plain": nil, "with drafts": engine.NGram{}} {
		t.Run(name, func(t *testing.T) {
			var sends atomic.Int32
			all, _ := workers(t, 2, meddling(func(b ops.Backend, _ ep.Batch) {
				if n := sends.Add(1); n == 11 || n == 23 || n%37 == 0 { // after the trial's 8; a prime, so the failure moves through the step
					b.Abort(errInjected)
				}
			}))
			// Small steps let a failure fall among a prompt's scores.
			e := start(t, nil, 0, engine.Config{Cluster: all, MaxRestarts: 999, Exact: true, MaxNumBatchedTokens: 60, Drafter: drafter})
			if got := generate(t, e, traffic()...); !reflect.DeepEqual(got, want) {
				t.Errorf("got %v\nwant %v", got, want)
			}
			if s := e.Status(); s.Recoveries < 2 || s.Ranks[0].Recoveries != 0 || s.Ranks[1].Recoveries < 2 {
				t.Errorf("the status is %+v", s)
			}
		})
	}
}

// Every kind of cache meets failures with drafts in flight and experts on the move.
func TestEveryCacheIsRecomputed(t *testing.T) {
	const gap = 9 // the steps between failures
	for _, family := range []string{"gpt_oss", "deepseek_v3", "qwen3_next", "deepseek_v4", "nemotron_h", "qwen4_exp", "glm_moe_dsa", "glm5_next"} {
		t.Run(family, func(t *testing.T) {
			t.Parallel()
			model := "../models/testdata/" + family
			alone := start(t, backendtest.CPU, 1, engine.Config{Model: model})
			requests := within(traffic()[:4], alone.Limits())
			want := generate(t, alone, requests...)
			var known hindsight
			for i, r := range requests {
				known = append(known, slices.Concat(r.Prompt, ids(want[i])))
			}
			var steps atomic.Int32
			all, _ := workers(t, 2, peer.Open)
			all.model = model
			e := start(t, nil, 0, engine.Config{
				Model: model, Cluster: failingIf(all, func() bool { return steps.CompareAndSwap(gap, 0) }), MaxRestarts: 999, Exact: true,
				MaxNumBatchedTokens: 90, Drafter: known, RedundantExperts: 2, RebalanceEvery: 1,
				OnStep: func(engine.StepInfo) { steps.Store(min(steps.Load()+1, gap)) },
			})
			wantSame(t, generate(t, e, requests...), want)
			if s := e.Status(); s.Recoveries == 0 || s.CacheUsage != 0 {
				t.Errorf("the status is %+v", s)
			}
		})
	}
}

// failingIf has workers that ask before each run of a program.
func failingIf(c cluster, fails func() bool) cluster {
	open := c.open
	c.open = func(ranks int) ops.Backend {
		return &faulty{Backend: open(ranks), beforeRun: func() error {
			if fails() {
				return errInjected
			}
			return nil
		}}
	}
	return c
}

func TestRecoveryRefusesAnotherModel(t *testing.T) {
	t.Parallel()
	for name, change := range map[string]func([]byte) []byte{
		"config.json": func(data []byte) []byte {
			return bytes.Replace(data, []byte(`"rope_theta": `), []byte(`"rope_theta": 1`), 1)
		},
		"model.safetensors": func(data []byte) []byte {
			data[len(data)/2]++
			return data
		},
	} {
		dir := t.TempDir()
		if err := os.CopyFS(dir, os.DirFS(tinyModel)); err != nil {
			t.Fatal(err)
		}
		var armed atomic.Bool
		all, _ := workers(t, 1, peer.Open)
		all.model = dir
		e := start(t, nil, 0, engine.Config{Model: dir, Cluster: failingIf(all, func() bool { return armed.Swap(false) }), MaxRestarts: 1})

		path := filepath.Join(dir, name)
		data, err := os.ReadFile(path)
		if err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(path, change(data), 0o600); err != nil {
			t.Fatal(err)
		}
		armed.Store(true)
		if output, err := join(submit(t.Context(), t, e, long)); len(output.Tokens) > 0 || !strings.Contains(fmt.Sprint(err), path) {
			t.Errorf("after %s changed, the request got %d tokens and %v", name, len(output.Tokens), err)
		}
	}
}

// A transport that fails in a recovery is no fault of any rank, so it costs no restart.
func TestRecoveryGivesWayToAnotherTransport(t *testing.T) {
	t.Parallel()
	var armed, broken atomic.Bool
	all, verdicts := workers(t, 2, garbling(broken.Load), peer.Open)
	e := start(t, nil, 0, engine.Config{Cluster: failingIf(all, func() bool { return armed.Swap(false) && !broken.Swap(true) }), MaxRestarts: 1})
	want := generate(t, e, traffic()[0])
	armed.Store(true)
	wantSame(t, generate(t, e, traffic()[0]), want)
	if s := e.Status(); s.Recoveries != 1 || len(verdicts) != 2 {
		t.Errorf("%d ranks gave up a transport, and the status is %+v", len(verdicts), s)
	}
}

// No peer waits for it, and its process still shows signs of life.
func TestFrozenGPUOfALoneWorkerIsReplaced(t *testing.T) {
	t.Parallel()
	var armed atomic.Bool
	all, _ := workers(t, 1, func(ctx context.Context, b ops.Backend, g ep.Group) (ep.Transport, error) {
		return peer.Open(ctx, b.(thawing).Backend, g)
	})
	open := all.open
	all.open = func(ranks int) ops.Backend {
		killed := make(chan struct{})
		gpu := &faulty{Backend: open(ranks), info: &ops.Info{Device: "cuda:0", TotalMemory: 1 << 32, FreeMemory: 1 << 32}, beforeRun: func() error {
			if armed.Swap(false) {
				<-killed
			}
			return nil
		}}
		return thawing{gpu, sync.OnceFunc(func() { close(killed) })}
	}
	e := start(t, nil, 0, engine.Config{Cluster: all, MaxRestarts: 99, Timeout: 500 * time.Millisecond})
	want := generate(t, e, traffic()[0])
	armed.Store(true)
	if wantSame(t, generate(t, e, traffic()[0]), want); e.Status().Recoveries == 0 {
		t.Errorf("the status is %+v", e.Status())
	}
}

// thawing stands for the kill that ends a frozen process.
type thawing struct {
	*faulty
	thaw func()
}

func (b thawing) Abort(cause error) {
	b.thaw()
	b.Backend.Abort(cause)
}

// losing returns three workers, of which the second fails once lose is called, and never starts again.
func losing(t *testing.T) (c cluster, lose func()) {
	var lost atomic.Bool
	failing := meddling(func(b ops.Backend, _ ep.Batch) {
		if lost.Load() {
			b.Abort(errInjected)
		}
	})
	c, _ = workers(t, 3, func(ctx context.Context, b ops.Backend, g ep.Group) (ep.Transport, error) {
		switch {
		case !lost.Load():
			return failing(ctx, b, g)
		case g.Ranks == 3 && g.Rank == 1:
			return nil, errInjected
		}
		return tcp.Open(ctx, b, g)
	})
	return c, func() { lost.Store(true) }
}

func TestSurvivorsTakeTheExpertsOfARankThatDoesNotStart(t *testing.T) {
	t.Parallel()
	all, lose := losing(t)
	e := start(t, nil, 0, engine.Config{Cluster: all, MaxRestarts: 3, Exact: true})
	lose()
	if got, want := generate(t, e, traffic()...), generate(t, start(t, backendtest.CPU, 1, engine.Config{}), traffic()...); !reflect.DeepEqual(got, want) {
		t.Errorf("got %v\nwant %v", got, want)
	}
	s := e.Status()
	if got := fmt.Sprint([]engine.Health{s.Ranks[0].Health, s.Ranks[1].Health, s.Ranks[2].Health}, s.Recoveries); got != "[healthy lost healthy] 1" {
		t.Errorf("the status is %+v", s)
	}
}

// A smaller attention group would sum in another order.
func TestExactSurvivorsKeepWholeTeams(t *testing.T) {
	t.Parallel()
	var lost, armed atomic.Bool
	all, _ := workers(t, 4, func(ctx context.Context, b ops.Backend, g ep.Group) (ep.Transport, error) {
		if lost.Load() && g.Ranks == 4 && g.Rank == 1 {
			return nil, errInjected
		}
		return peer.Open(ctx, b, g)
	})
	e := start(t, nil, 0, engine.Config{Cluster: failingIf(all, func() bool { return armed.Swap(false) }), TensorParallelSize: 2, MaxRestarts: 3, Exact: true})
	want := generate(t, e, traffic()[:3]...)
	lost.Store(true)
	armed.Store(true)
	wantSame(t, generate(t, e, traffic()[:3]...), want)
	if s := e.Status(); s.Ranks[0].Health != engine.Lost || s.Ranks[1].Health != engine.Lost || s.Ranks[2].Health != engine.Healthy {
		t.Errorf("the status is %+v", s)
	}
}

func TestSurvivorsWithoutTheMemoryStopTheEngine(t *testing.T) {
	t.Parallel()
	all, lose := losing(t)
	open := all.open
	all.open = func(ranks int) ops.Backend {
		return &faulty{Backend: open(ranks), info: &ops.Info{Device: "cpu", Host: true, FreeMemory: int64(ranks/3) << 30}}
	}
	e := start(t, nil, 0, engine.Config{Cluster: all, MaxRestarts: 3})
	lose()
	if _, err := join(submit(t.Context(), t, e, long)); !errors.Is(err, engine.ErrClosed) || !strings.Contains(err.Error(), "which is 3: the model does not fit") {
		t.Errorf("the request ended with %v", err)
	}
}

func TestIdleWorkersAreProbed(t *testing.T) {
	t.Parallel()
	all, lose := losing(t)
	e := start(t, nil, 0, engine.Config{Cluster: all})
	lose()
	if <-e.Done(); !errors.Is(e.Err(), engine.ErrClosed) || !strings.Contains(e.Err().Error(), "rank 1 on there") {
		t.Errorf("the engine ended with %v", e.Err())
	}
}

// No peer waits for a rank that freezes in the sampling of the last step.
func TestRankThatWithholdsItsTokensIsNamed(t *testing.T) {
	t.Parallel()
	release := make(chan struct{})
	defer close(release)
	var runs atomic.Int32
	runs.Store(-1 << 20)
	config := configure(t, lastIsFaulty(1, faulty{beforeRun: func() error {
		if runs.Add(1) == 2 {
			<-release
		}
		return nil
	}}), 1, engine.Config{Timeout: time.Second})
	e := start(t, backendtest.CPU, 1, config)
	runs.Store(0)
	if _, err := join(submit(t.Context(), t, e, engine.Request{Prompt: long.Prompt, MaxTokens: 1})); !strings.Contains(fmt.Sprint(err), "rank 0 (sampling)") {
		t.Errorf("the request ended with %v", err)
	}
}

func TestSameRanksNeedNoNewPlan(t *testing.T) {
	t.Parallel()
	var armed, failed atomic.Bool
	all, _ := workers(t, 2, meddling(func(b ops.Backend, _ ep.Batch) {
		if armed.Swap(false) {
			failed.Store(true)
			b.Abort(errInjected)
		}
	}))
	open := all.open
	all.open = func(ranks int) ops.Backend {
		if failed.Load() {
			return &faulty{Backend: open(ranks), info: &ops.Info{Device: "cpu", Host: true, FreeMemory: 1}}
		}
		return open(ranks)
	}
	most := 0
	config := configure(t, nil, 0, engine.Config{Cluster: all, MaxRestarts: 1, OnStep: func(s engine.StepInfo) { most = max(most, s.Decodes) }})
	config.MaxNumSeqs = 0 // the planner's choice
	e, err := engine.Start(t.Context(), config)
	if err != nil {
		t.Fatal(err)
	}
	armed.Store(true)
	generate(t, e, traffic()[:4]...)
	if err := e.Close(); err != nil || e.Status().Recoveries != 1 || most != 4 {
		t.Errorf("at most %d sequences ran at once, closing gave %v, and the status is %+v", most, err, e.Status())
	}
}
