package cli

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/tidwall/gjson"

	"github.com/shunt/shunt/internal/e2e/scripted"
)

func killWorker(pid int) { _ = syscall.Kill(pid, syscall.SIGKILL) } // its group may have been ended

func TestBatchGoesOnAfterALostWorker(t *testing.T) {
	t.Parallel()
	r, input := newRig(t), filepath.Join(t.TempDir(), "in.jsonl")
	must(0, os.WriteFile(input, []byte(strings.Join(requests(), "}\n")+"}\n"), 0o600))
	run := func() string {
		s := r.start("", "batch", scripted.Folder(t, nil), "-i", input, "-o", "-", "--ep-size", "2", "--ep-processes", "--deterministic")
		r.exits(s, 0)
		return gjson.Get(s.stdout.String(), "..#.response.body.choices").Raw
	}
	want := run()
	r.at("combine", 30, killWorker)
	if got := run(); got != want || strings.Count(got, "finish_reason") != len(requests()) || len(r.logged("recovered")) != 1 {
		t.Errorf("got %s\nwant %s", got, want)
	}
}

// A scheduler signals every node. A fault at that moment must cost no request, no node and no exit status.
func TestNodesDrainThroughARecovery(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	_, port := freeAddress()
	serve := []string{"serve", scripted.Folder(t, nil), "--port", "0", "--deterministic", "--nnodes", "2", "--master-addr", "127.0.0.1", "--master-port", port}
	nodes := []*nodeProcess{r.start("", append(serve, "--node-rank", "0")...), r.start("", append(serve, "--node-rank", "1")...)}
	want := must(stream(t.Context(), r.url(1), requests()[0], func() {}))
	got, err := stream(t.Context(), r.url(1), requests()[0], sync.OnceFunc(func() {
		for _, node := range nodes {
			must(0, node.Process.Signal(syscall.SIGTERM))
		}
		r.at("combine", 9, killWorker)
	}))
	for _, node := range nodes {
		r.exits(node, 0)
	}
	if recoveries := r.logged("recovered"); got != want || len(recoveries) == 0 || len(r.logged("joined")) < 2 {
		t.Errorf("after %v, got %s (%v)\nwant %s", recoveries, got, err, want)
	}
}

func TestImpossibleRecoveryEndsTheServer(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	s := r.start("", "serve", scripted.Folder(t, nil), "--port", "0", "--ep-processes", "--max-restarts", "2")
	url := r.url(1)
	var broken atomic.Bool
	r.trap.Store(new(func(a arrival) {
		if broken.Load() {
			killWorker(a.PID)
		}
	}))
	_, err := stream(t.Context(), url, `{"prompt":"x","max_tokens":500,"ignore_eos":true`, func() { broken.Store(true) })
	if text := fmt.Sprint(err); !strings.Contains(text, "engine_stopped") || !strings.Contains(text, "giving up after --max-restarts, which is 2: rank 0 on ") {
		t.Errorf("the stream ended with %v", err)
	}
	r.exits(s, 1)
	if n := len(r.logged("a rank has failed")); n != 3 {
		t.Errorf("%d groups have failed", n)
	}
}
