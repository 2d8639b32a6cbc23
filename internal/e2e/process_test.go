package e2e

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/tidwall/gjson"

	"github.com/shunt/shunt/internal/cli"
	"github.com/shunt/shunt/internal/e2e/scripted"
)

// asShunt makes the test binary act as shunt, which spares the tests a build.
const asShunt = "E2E_RUN_AS_SHUNT"

func TestMain(m *testing.M) {
	if os.Getenv(asShunt) != "" {
		os.Exit(cli.Main(os.Args[1:]))
	}
	m.Run()
}

type process struct {
	*exec.Cmd
	t   *testing.T
	log *bufio.Scanner
}

func shunt(t *testing.T, args ...string) *process {
	cmd := exec.CommandContext(t.Context(), os.Args[0], append(args, "--device", "cpu", "--log-format", "json")...)
	cmd.Env = append(os.Environ(), asShunt+"=1", "HF_HUB_OFFLINE=1")
	log, err := cmd.StderrPipe()
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		t.Fatal(err)
	}
	p := &process{cmd, t, bufio.NewScanner(log)}
	t.Cleanup(func() { p.exit() })
	return p
}

// launch starts another program than shunt, whose command has the test's context.
func launch(t *testing.T, cmd *exec.Cmd) {
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = cmd.Wait() }) // it is killed
}

// await returns the next log record with a message.
func (p *process) await(message string) gjson.Result {
	p.t.Helper()
	for p.log.Scan() {
		p.t.Log(p.log.Text())
		if record := gjson.Parse(p.log.Text()); strings.HasPrefix(record.Get("msg").Str, message) {
			return record
		}
	}
	p.t.Fatalf("shunt ended without logging %q", message)
	return gjson.Result{}
}

// exit waits for the process, and returns its status.
func (p *process) exit() int {
	for p.log.Scan() {
		p.t.Log(p.log.Text())
	}
	_ = p.Wait() // the status tells
	return p.ProcessState.ExitCode()
}

func (p *process) signal(s os.Signal) {
	if err := p.Process.Signal(s); err != nil {
		p.t.Fatal(err)
	}
}

func TestSIGTERMFinishesWhatRuns(t *testing.T) {
	t.Setenv("SHUNT_PORT", "tcp://127.0.0.1:1") // as Kubernetes sets it
	p := shunt(t, "serve", scripted.Folder(t, nil), "--port", "0", "--ep-size", "2", "--max-num-seqs", "2")
	response, err := http.Post(p.await("ready").Get("url").Str+"/completions", "application/json", strings.NewReader(
		`{"prompt":"x","n":4,"max_tokens":300,"ignore_eos":true,"stream":true,"stream_options":{"include_usage":true}}`))
	if err != nil {
		t.Fatal(err)
	}
	defer response.Body.Close()
	p.signal(syscall.SIGTERM)
	body, err := io.ReadAll(response.Body)
	if err != nil || !strings.Contains(string(body), `"completion_tokens":1200,`) {
		t.Errorf("the stream ended with %v after %s", err, body[max(0, len(body)-300):])
	}
	if status := p.exit(); status != 0 {
		t.Errorf("the exit status is %d", status)
	}
}

func TestBatchSurvivesSignals(t *testing.T) {
	const lines = 400
	var input strings.Builder
	for i := range lines {
		fmt.Fprintf(&input, `{"custom_id":"%d","prompt":"%[1]d","max_tokens":16,"ignore_eos":true}`+"\n", i)
	}
	dir := scripted.Folder(t, map[string]string{"in.jsonl": input.String()})
	output := filepath.Join(dir, "out.jsonl")
	args := []string{"batch", dir, "-i", filepath.Join(dir, "in.jsonl"), "-o", output, "--max-num-seqs", "2"}
	written := func() string {
		data, _ := os.ReadFile(output) // absent at first
		return string(data[:bytes.LastIndexByte(data, '\n')+1])
	}

	kept := ""
	for signal, want := range map[os.Signal]int{os.Interrupt: 1, os.Kill: -1} {
		p := shunt(t, args...)
		p.await("memory planned")
		for deadline := time.Now().Add(time.Minute); written() == kept && time.Now().Before(deadline); {
			time.Sleep(time.Millisecond)
		}
		p.signal(signal)
		if status := p.exit(); status != want || !strings.HasPrefix(written(), kept) {
			t.Fatalf("%v gave status %d, or lost results", signal, status)
		}
		kept = written()
	}
	if status := shunt(t, args...).exit(); status != 0 || !strings.HasPrefix(written(), kept) {
		t.Fatalf("the last run gave status %d, or lost results", status)
	}
	n := 0
	for line := range strings.Lines(written()) {
		if !gjson.Valid(line) || gjson.Get(line, "custom_id").Int() != int64(n) || gjson.Get(line, "response.status_code").Int() != 200 {
			t.Fatalf("result %d is %s", n, line)
		}
		n++
	}
	if n != lines {
		t.Errorf("%d results, want %d", n, lines)
	}
}
