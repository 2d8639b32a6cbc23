package cli

import (
	"bytes"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/shunt/shunt/batch"
	"github.com/shunt/shunt/generate"
	"github.com/shunt/shunt/internal/e2e/scripted"
)

type ran struct {
	status         int
	stdout, stderr string
}

func runLine(t *testing.T, stdin string, args ...string) ran {
	t.Setenv("HF_HUB_OFFLINE", "1")
	t.Setenv("SHUNT_DEVICE", "cpu")
	var stdout, stderr bytes.Buffer
	status := run(t.Context(), args, &environment{stdin: strings.NewReader(stdin), stdout: &stdout, stderr: &stderr})
	return ran{status, stdout.String(), stderr.String()}
}

func (r ran) expect(t *testing.T, status int, says string) {
	t.Helper()
	if r.status != status || !strings.Contains(r.stdout+r.stderr, says) {
		t.Errorf("got %+v, want status %d and %q", r, status, says)
	}
}

func TestExitStatuses(t *testing.T) {
	taken, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer taken.Close()
	model, broken := scripted.Folder(t, nil), scripted.Folder(t, map[string]string{"tokenizer.json": "{"})
	for _, c := range []struct {
		args   []string
		status int
		says   string
	}{
		{[]string{"--help"}, exitDone, "batch"},
		{[]string{"batch", "--help"}, exitDone, "$SHUNT_MAX_MODEL_LEN"},
		{[]string{"--version"}, exitDone, version()},
		{nil, exitUsage, "Usage: shunt <command>"},
		{[]string{"serv"}, exitUsage, "Run shunt --help"},
		{[]string{"bench", "ep", "--prot"}, exitUsage, "Run shunt bench ep --help"},
		{[]string{"serve", "--prot", "1"}, exitUsage, "--prot"},
		{[]string{"serve", "--port", "70000"}, exitUsage, "--port"},
		{[]string{"serve", "--api-key", ""}, exitUsage, "--api-key"},
		{[]string{"serve", "--ssl-keyfile", "k"}, exitUsage, "--ssl-certfile"},
		{[]string{"serve", "--max-queued", "0"}, exitUsage, "--max-queued"},
		{[]string{"chat", "--ep-timeout", "0"}, exitUsage, "--ep-timeout"},
		{[]string{"bench", "model", "--gpu-memory-utilization", "0"}, exitUsage, "--gpu-memory-utilization"},
		{[]string{"bench", "model", filepath.Join(model, "absent"), "--repeat", "0"}, exitUsage, "must be at least 1"},
		{[]string{"bench", "model", filepath.Join(model, "absent"), "--prompt-len", "0"}, exitUsage, "must be at least 1"},
		{[]string{"bench", "model", filepath.Join(model, "absent"), "--output-len", "0"}, exitUsage, "must be at least 1"},
		{[]string{"serve", "--ep-size", "3", "--tensor-parallel-size", "2"}, exitUsage, "must divide --ep-size"},
		{[]string{"serve", "--ep-size", "513"}, exitUsage, "at most 512 ranks"},
		{[]string{"bench", "ep", "--ep-size", "513"}, exitUsage, "at most 512 ranks"},
		{[]string{"bench", "ep", "--tokens", "100000000"}, exitUsage, "at most 131072"},
		{[]string{"chat", "--tensor-parallel-size", "600"}, exitUsage, "must be from 0 to"},
		{[]string{"plan", model, "--decode", "1,2", "--prefill", "8", "--prompt-len", "8", "--output-len", "8"}, exitDone, "Estimates"},
		{[]string{"plan", model, "--gpu", "h900"}, exitUsage, "h100"},
		{[]string{"plan", model, "--gpus", "513"}, exitUsage, "--gpus"},
		{[]string{"plan", model, "--nic-gbps", "0"}, exitUsage, "--nic-gbps"},
		{[]string{"batch", "-i", "-"}, exitUsage, "--output"},
		{[]string{"serve", model, "--port", strconv.Itoa(taken.Addr().(*net.TCPAddr).Port)}, exitFailed, "--port"},
		{[]string{"serve", broken, "--port", "0"}, exitFailed, "tokenizer.json"},
		{[]string{"batch", model, "-i", filepath.Join(model, "absent"), "-o", "-"}, exitFailed, "absent"},
		{[]string{"chat", filepath.Join(model, "absent")}, exitFailed, "absent"},
	} {
		runLine(t, "", c.args...).expect(t, c.status, c.says)
	}

	t.Setenv("SHUNT_API_KEY", "")
	runLine(t, "", "serve", broken, "--port", "0").expect(t, exitUsage, "--api-key is empty")
}

func TestBatchCommand(t *testing.T) {
	output := filepath.Join(t.TempDir(), "out.jsonl")
	t.Setenv("SHUNT_MODEL", scripted.Path("models/testdata/olmoe")) // it has no tokenizer
	t.Setenv("SHUNT_SERVED_MODEL_NAME", "small")
	const input = `{"prompt":[5,6],"max_tokens":3,"ignore_eos":true}` + "\nbroken\n"
	args := []string{"batch", "-i", "-", "-o", output, "--ep-size", "2"}
	runLine(t, input, args...).expect(t, exitDone, "results=2 failed=1 prompt_tokens=2 output_tokens=3")
	first, _ := os.ReadFile(output)
	runLine(t, input, append(args, "--log-format", "json")...).expect(t, exitDone, `already","results":2`)
	runLine(t, "other", args...).expect(t, exitFailed, "--overwrite")
	if last, err := os.ReadFile(output); err != nil || !bytes.Equal(first, last) || !bytes.Contains(last, []byte(`"model":"small"`)) {
		t.Errorf("the output was\n%s\nand is\n%s", first, last)
	}
	runLine(t, "other", append(args, "--overwrite")...).expect(t, exitDone, "results=1")
}

func TestChatKeepsItsHistory(t *testing.T) {
	model, err := generate.LoadModel(scripted.TextDir)
	if err != nil {
		t.Fatal(err)
	}
	for input, want := range map[string]string{
		"one\r\n\ntwo":                   "system\nS<|im_end|>\n<|im_start|>user\none<|im_end|>\n<|im_start|>assistant\nx\x1b[2J<|im_end|>\n<|im_start|>user\ntwo<",
		"\uFEFF/clear\none\ntwo":         "system\nS<|im_end|>\n<|im_start|>user\none<",
		"\xff\xfea\x00\r\x00\n\x00b\x00": "system\nS<|im_end|>\n<|im_start|>user\na<", // UTF-16, as PowerShell writes it
		"one\n/clear\ntwo\n":             "system\nS<|im_end|>\n<|im_start|>user\ntwo<",
	} {
		var stdout, stderr bytes.Buffer
		e, command := scripted.Saying("<think>hm</think>x\x1b[2J"), chatCmd{SystemPrompt: "S"}
		err := command.converse(t.Context(), &environment{stdin: strings.NewReader(input), stdout: &stdout, stderr: &stderr}, command.inProcess(generate.New(model, e)))
		prompt := scripted.Tokenizer().Decode(e.Last().Prompt)
		if err != nil || !strings.Contains(prompt, want) || stdout.String() != "x[2J\nx[2J\n" || !strings.HasPrefix(stderr.String(), "hm\n") {
			t.Errorf("%q gave %v, the prompt %q, and wrote %q and %q", input, err, prompt, &stdout, &stderr)
		}
	}
}

func TestStatusLine(t *testing.T) {
	for want, p := range map[string]batch.Progress{
		"60 of 100 requests, 250 tokens/s, 40s left": {Total: 100, Resumed: 50, Answered: 10, OutputTokens: 2500},
		"0 of 100 requests, 1 tokens/s":              {Total: 100, OutputTokens: 10},
		"10 requests, 0 tokens/s":                    {Total: -1, Answered: 10},
	} {
		if got := status(p, 10*time.Second); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}
