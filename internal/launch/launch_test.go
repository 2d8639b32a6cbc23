package launch

import (
	"encoding/json"
	"fmt"
	"log/slog"
	"math"
	"os"
	"path/filepath"
	"reflect"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/tidwall/gjson"

	"github.com/shunt/shunt/cuda"
	"github.com/shunt/shunt/engine"
	"github.com/shunt/shunt/internal/cluster"
)

const tinyModel = "../../models/testdata/olmoe"

func TestMain(m *testing.M) {
	if !IsWorker() {
		m.Run()
		return
	}
	installFakeTransport()
	if err := (WorkerProgram{}).Run(); err != nil {
		fmt.Println(err)
		os.Exit(1)
	}
}

// records keeps a log, which any goroutine may write.
type records struct {
	mu    sync.Mutex
	lines []string
}

// slowLine takes long to log, as any line may on a busy host.
const slowLine = "the last words of a worker"

func (r *records) Write(p []byte) (int, error) {
	if strings.Contains(string(p), slowLine) {
		time.Sleep(400 * time.Millisecond)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.lines = append(r.lines, string(p))
	return len(p), nil
}

func (r *records) log() *slog.Logger {
	return slog.New(slog.NewJSONHandler(r, &slog.HandlerOptions{Level: slog.LevelDebug}))
}

// values returns an attribute of each record whose message begins with a text.
func (r *records) values(message, attribute string) (values []string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, line := range r.lines {
		if strings.HasPrefix(gjson.Get(line, "msg").Str, message) {
			values = append(values, gjson.Get(line, attribute).String())
		}
	}
	return values
}

// onCPUWorkers returns the options for two workers, which are this test binary.
func onCPUWorkers(log *records) Options {
	return Options{Device: Device{Kind: CPU}, Threads: 1, EPSize: 2, Processes: true, Program: &Program{Path: os.Args[0]}, Log: log.log()}
}

// generate returns a few greedy tokens.
func generate(t *testing.T, e *engine.Engine) []int32 {
	t.Helper()
	stream, err := e.Submit(t.Context(), engine.Request{Prompt: []int32{1, 42, 7}, MaxTokens: 4, MinTokens: 4})
	var tokens []int32
	for event := (engine.Event{}); err == nil && event.Finish == ""; {
		event, err = stream.Next()
		for _, token := range event.Tokens {
			tokens = append(tokens, token.ID)
		}
	}
	if err != nil {
		t.Fatal(err)
	}
	return tokens
}

func TestWorkersOutliveAnUpgradeOfTheFile(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("only Linux keeps a way to a replaced binary")
	}
	replaced := filepath.Join(t.TempDir(), "shunt")
	if err := os.WriteFile(replaced, []byte("#!/bin/sh\nexit 1\n"), 0o700); err != nil {
		t.Fatal(err)
	}
	for _, path := range []string{replaced, replaced + "-removed"} {
		o := onCPUWorkers(&records{})
		o.Program.Path = path
		e, err := Start(t.Context(), tinyModel, o)
		if err != nil {
			t.Fatal(err)
		}
		generate(t, e)
		e.Close()
	}
}

func TestStartNeedsNoOptions(t *testing.T) {
	e, err := Start(t.Context(), tinyModel, Options{})
	if err != nil {
		t.Fatal(err)
	}
	defer e.Close()
	if tokens := generate(t, e); len(tokens) != 4 {
		t.Errorf("got the tokens %v", tokens)
	}
}

func TestOptionsAreRefusedByName(t *testing.T) {
	for says, o := range map[string]Options{
		"need the shunt command":                     {Processes: true},
		"worker processes and every transport":       {Transport: "tcp", EPSize: 2},
		"Options.Transport is \"mpi\"":               {Transport: "mpi"},
		"Options.Speculate is \"oracle\"":            {Speculate: "oracle"},
		"Options.EPSize is -1":                       {EPSize: -1},
		"at most 512 ranks":                          {EPSize: 513},
		"is 129, and must be from 0 to 128":          {TensorParallelSize: 129},
		"Options.Threads is -1":                      {Threads: -1},
		"each of the 3 nodes needs a rank":           {EPSize: 2, Nodes: cluster.Nodes{Count: 3}},
		"must list the numbers of cards, each once":  {Device: Device{Kind: CUDA, Cards: []int{1, 1}}},
		"no kind of device 7":                        {Device: Device{Kind: 7}},
		"tp is 2, and must divide Options.EPSize":    {EPSize: 3, TensorParallelSize: 2, FieldNames: map[string]string{"TensorParallelSize": "tp"}},
		"Options.CPUExperts joins one GPU and its h": {CPUExperts: 2, Nodes: cluster.Nodes{Count: 2}},
	} {
		if _, err := Start(t.Context(), tinyModel, o); !strings.Contains(fmt.Sprint(err), says) {
			t.Errorf("got %v, want %q", err, says)
		}
	}
}

func TestOptionsSurviveJSON(t *testing.T) {
	want := Options{Device: Device{Kind: CUDA, Cards: []int{2, 0}}, EPSize: 4, Deterministic: true}
	want.Precision.Quantization = "fp8"
	var got Options
	data, _ := json.Marshal(want)
	if err := json.Unmarshal(data, &got); err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v and %v from %s", got, err, data)
	}
}

func TestThreadsKeepToTheCores(t *testing.T) {
	cores := runtime.GOMAXPROCS(0)
	for asked, want := range map[int]int{0: cores, 1: 1, cores: cores, math.MaxUint16: cores} {
		var log records
		devices, err := Options{Device: Device{Kind: CPU}, Threads: asked, Log: log.log()}.assignDevices(1)
		if warned := log.values("Options.Threads is lowered", "threads") != nil; err != nil || devices[0].Threads != want || warned != (asked > cores) {
			t.Errorf("%d threads gave %v, %v and the log %q; want %d", asked, devices, err, log.lines, want)
		}
	}
}

// Up to 16 may share one, with a warning.
func TestRanksAreDealtToCards(t *testing.T) {
	for _, ranks := range []int{0, 1, 2, 3, 32, 33} {
		var log records
		o := Options{Log: log.log()}
		devices, err := o.deal(ranks, []int{4, 7})
		o.warnOfSharedCards(devices)
		if warned := log.values("ranks share GPUs", "gpus") != nil; (err != nil) != (ranks > 32) || warned != (ranks > 2 && err == nil) {
			t.Errorf("%d ranks gave %v, %v and the log %q", ranks, devices, err, log.lines)
		}
	}
}

func TestNeedsOldGPU(t *testing.T) {
	v100, h100 := cuda.GPU{Capability: 70}, cuda.GPU{Capability: 90}
	for want, hosts := range map[bool][][]cuda.GPU{
		true:  {{v100, v100}, {h100, v100}},
		false: {nil, {h100, h100}, {v100, h100, h100}, {{}, {}}},
	} {
		for _, gpus := range hosts {
			if got := needsOldGPU(2, gpus); got != want {
				t.Errorf("two cards of %+v gave %v", gpus, got)
			}
		}
	}
}

func TestWorkersGetNoSecret(t *testing.T) {
	const key, shortKey, token = "a key of this test", "1", "the token of this test"
	secret := map[string]string{
		cluster.TokenVariable: token, "HF_TOKEN": "hf_test", "SHUNT_API_KEY": "other", "VLLM_API_KEY": "another",
		"HEADER": "Bearer " + key, "KEY": shortKey,
	}
	needed := map[string]string{"CUDA_VISIBLE_DEVICES": shortKey, "OMP_NUM_THREADS": shortKey, "SHUNT_CACHE": "/cache"}
	for _, variables := range []map[string]string{secret, needed} {
		for name, value := range variables {
			t.Setenv(name, value)
		}
	}
	o := onCPUWorkers(new(records))
	o.Program.Secrets = []string{key, shortKey}
	node, err := o.NewNode(o.engineJob(tinyModel))
	if err != nil || node.Token != token {
		t.Fatalf("got %+v and %v", node, err)
	}
	cmd := node.Command(0)
	for name, value := range secret {
		if slices.Contains(cmd.Env, name+"="+value) {
			t.Errorf("a worker gets %s", name)
		}
	}
	for name, value := range needed {
		if !slices.Contains(cmd.Env, name+"="+value) {
			t.Errorf("a worker lacks %s", name)
		}
	}
	if given := fmt.Sprint(cmd.Args, cmd.Env); len(cmd.Args) != 2 || strings.Contains(given, key) || strings.Contains(given, token) {
		t.Errorf("a worker with the arguments %q is given a secret", cmd.Args)
	}
}

func TestWorkersLinesTakeTheParentsForm(t *testing.T) {
	for line, want := range map[string]string{
		`{"time":"2030-01-02T03:04:05Z","level":"ERROR","msg":"a b","pid":1234567,"domains":[8,8],"why":"x\ny"}`: `level=ERROR msg="a b" pid=1234567 domains="[8 8]" why="x\ny"` + "\n",
		"NCCL WARN no route": `level=WARN msg="NCCL WARN no route" rank=3` + "\n",
		`{"msg":"no time"}`:  `level=WARN msg="{\"msg\":\"no time\"}" rank=3` + "\n",
	} {
		var out strings.Builder
		relayLine(slog.New(slog.NewTextHandler(&out, &slog.HandlerOptions{Level: slog.LevelError})), 3, line)
		if _, got, _ := strings.Cut(out.String(), " "); got != want {
			t.Errorf("%s became %q, want %q", line, got, want)
		}
	}
}
