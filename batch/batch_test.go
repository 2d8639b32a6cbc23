package batch

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/tidwall/gjson"
	"go.uber.org/goleak"

	"github.com/shunt/shunt/engine"
	"github.com/shunt/shunt/generate"
	"github.com/shunt/shunt/internal/e2e/scripted"
	"github.com/shunt/shunt/internal/e2e/spec"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var tiny = sync.OnceValue(func() *generate.Model {
	m, err := generate.LoadModel(scripted.TextDir)
	if err != nil {
		panic(err)
	}
	return m
})

// parrot answers with the prompt, so that a result shows what was read.
func parrot() *scripted.Engine {
	return &scripted.Engine{Script: func(r engine.Request) ([]int32, error) {
		return append(slices.Clone(r.Prompt), scripted.End), nil
	}}
}

var tinyModel = Model{Name: "tiny", Content: "weights", Settings: []string{"a", "b"}}

func runJob(ctx context.Context, config Config, e *scripted.Engine) (Progress, error) {
	return runAs(ctx, tinyModel, config, e)
}

func runAs(ctx context.Context, model Model, config Config, e *scripted.Engine) (Progress, error) {
	return runOn(ctx, model, config, generate.New(tiny(), e))
}

func runOn(ctx context.Context, model Model, config Config, generator *generate.Generator) (Progress, error) {
	job, err := Open(config)
	if err != nil {
		return Progress{}, err
	}
	err = job.Resume(model)
	if err == nil && !job.Complete() {
		err = job.Run(ctx, generator)
	}
	return job.Progress(), errors.Join(err, job.Close())
}

// finish runs a job that must reach its end.
func finish(t *testing.T, config Config, e *scripted.Engine) Progress {
	t.Helper()
	p, err := runJob(t.Context(), config, e)
	if err != nil {
		t.Fatal(err)
	}
	return p
}

// outputNames has a name for each codec.
var outputNames = []string{"out.jsonl", "out.jsonl.gz", "out.jsonl.zst"}

// pipe runs an input through standard input and output.
func pipe(t *testing.T, input string, e *scripted.Engine) []gjson.Result {
	t.Helper()
	return serve(t, input, generate.New(tiny(), e))
}

func serve(t *testing.T, input string, generator *generate.Generator) []gjson.Result {
	t.Helper()
	var out bytes.Buffer
	config := Config{Input: "-", Output: "-", Stdin: strings.NewReader(input), Stdout: &out}
	if _, err := runOn(t.Context(), tinyModel, config, generator); err != nil {
		t.Fatal(err)
	}
	return parseLines(t, out.String())
}

// numbered returns n requests, each with its number as its id and its prompt.
func numbered(n int) string {
	var b strings.Builder
	for i := range n {
		fmt.Fprintf(&b, `{"custom_id":"%d","method":"POST","url":"/v1/completions","body":{"prompt":"%[1]d"}}`+"\n", i)
	}
	return b.String()
}

func checkNumbered(t *testing.T, results []gjson.Result, n int) {
	t.Helper()
	if len(results) != n {
		t.Fatalf("%d results, want %d", len(results), n)
	}
	for i, r := range results {
		if want := fmt.Sprint(i); r.Get("custom_id").Str != want || r.Get("response.body.choices.0.text").Str != want {
			t.Fatalf("result %d is %s", i, r.Raw)
		}
	}
}

// files returns the config of a job over a new input file, and an output that does not exist yet.
func files(t *testing.T, input, output string) Config {
	dir := t.TempDir()
	config := Config{Input: filepath.Join(dir, "in.jsonl"), Output: filepath.Join(dir, output)}
	write(t, config.Input, input)
	return config
}

func write(t *testing.T, path, content string) {
	t.Helper()
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
}

func read(t *testing.T, path string) string {
	t.Helper()
	data, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(data)
}

func results(t *testing.T, path string) []gjson.Result {
	t.Helper()
	content := read(t, path)
	if content == "" {
		return nil
	}
	r, err := codecFor(path).reader(strings.NewReader(content))
	if err != nil {
		t.Fatal(err)
	}
	defer r.Close()
	text, err := io.ReadAll(r)
	if err != nil {
		t.Fatal(err)
	}
	return parseLines(t, string(text))
}

func parseLines(t *testing.T, text string) (all []gjson.Result) {
	t.Helper()
	for line := range strings.Lines(text) {
		if !gjson.Valid(line) {
			t.Fatalf("the output holds %q", line)
		}
		all = append(all, gjson.Parse(line))
	}
	return all
}

var mixed = []struct{ line, id, want string }{
	{`{"custom_id":"a","method":"POST","url":"/v1/chat/completions","body":{"messages":[{"role":"user","content":"x"}],"stream":true}}`, "a", "chat.completion"},
	{`{"custom_id":"b","url":"/v1/responses","body":{"input":"x"}}`, "b", "response"},
	{`{"custom_id":7,"prompt":"x"}`, "7", "text_completion"},
	{`{"messages":[{"role":"user","content":"x"}]}`, "auto-4", "chat.completion"},
	{`{"custom_id":"a","prompt":"x"}`, "a", "duplicate_custom_id"},
	{`{"custom_id":"c","prompt":"x"`, "c", "invalid_json_line"},
	{`"text"`, "auto-7", "invalid_json_line"},
	{"{\"prompt\":\"caf\xe9\"}", "auto-8", "invalid_encoding"},
	{`{"custom_id":"d","url":"/v1/embeddings","body":{"input":"x"}}`, "d", "invalid_url"},
	{`{"custom_id":"e","method":"GET","body":{"input":"x"}}`, "e", "invalid_method"},
	{`{"custom_id":"f","prompt":"x","top_p":9}`, "f", "invalid_request"},
	{`{"custom_id":"g","text":"x"}`, "g", "invalid_request"},
	{`{"custom_id":"h","prompt":"x","unknown":` + strings.Repeat("[", 20000) + `}`, "h", "invalid_json_line"},
	{`{"custom_id":"j","method":" post ","url":" /v1/completions/ ","body":{"prompt":"x"}}`, "j", "text_completion"},
	{`{"custom_id":"i","prompt":"x"}`, "i", "text_completion"},
}

func mixedResults(t *testing.T) []gjson.Result {
	var input strings.Builder
	for _, c := range mixed {
		input.WriteString(c.line + "\r\n\n")
	}
	got := pipe(t, input.String(), scripted.Saying("y"))
	if len(got) != len(mixed) {
		t.Fatalf("%d results for %d lines", len(got), len(mixed))
	}
	return got
}

func TestMessagesInEitherFormOfLine(t *testing.T) {
	const body = `{"stream":true,"messages":[{"role":"user","content":"x"}]}`
	got := pipe(t, `{"url":"/v1/messages","body":`+body+"}\n"+`{"custom_id":"a","params":`+body+"}\n"+
		`{"url":"/v1/messages","body":{}}`+"\n", scripted.Saying("y"))
	for i, want := range []string{`["message","y"]`, `["message","y"]`, `["error","invalid_request_error"]`} {
		if found := got[i].Get("response.body.[type,content.0.text,error.type]").Raw; found != want {
			t.Errorf("line %d gave %s, want %s", i+1, got[i].Raw, want)
		}
	}
}

func TestBadLinesSpoilNoOther(t *testing.T) {
	for i, r := range mixedResults(t) {
		c, e := mixed[i], r.Get("error")
		if r.Get("custom_id").Str != c.id || r.Get("response.body.object").Str+e.Get("code").Str != c.want ||
			e.IsObject() && !strings.HasPrefix(e.Get("message").Str, fmt.Sprintf("line %d: ", 2*i+1)) {
			t.Errorf("%.80s gave %s, want %s for %s", c.line, r.Raw, c.want, c.id)
		}
	}
}

func TestResultsMeetTheSpec(t *testing.T) {
	doc := spec.Load(t, "openapi-2025-03-21.yaml")
	for _, r := range mixedResults(t) {
		doc.Check(t, "BatchRequestOutput", []byte(r.Raw))
	}
}

func TestResultsKeepTheInputsOrder(t *testing.T) {
	const n = 200
	e, last := parrot(), make(chan struct{})
	answer := e.Script
	e.Script = func(r engine.Request) ([]int32, error) {
		switch scripted.Tokenizer().Decode(r.Prompt) {
		case "0":
			<-last // so the others must also run while this holds up their writing
		case fmt.Sprint(n - 1):
			close(last)
		}
		return answer(r)
	}
	checkNumbered(t, pipe(t, numbered(n), e), n)
}

// The limits are those of docs/batch.md: 16,384 results, or 64 MiB.
func TestResultsBehindASlowRequestAreBounded(t *testing.T) {
	model := tiny()
	for limit, refused := range map[int]string{16384: `{"custom_id":true}`, 64: `{"custom_id":"` + strings.Repeat("x", 1<<20) + `"}`} {
		lines := slices.Concat(
			[]string{`{"prompt":"slow"}`}, slices.Repeat([]string{refused}, limit-3), []string{`{"prompt":"within"}`},
			slices.Repeat([]string{refused}, 4+2*scripted.Limits.MaxNumSeqs), []string{`{"prompt":"beyond"}`})
		synctest.Test(t, func(t *testing.T) {
			e, slow, ran := parrot(), make(chan struct{}), make(chan string, 2)
			answer := e.Script
			e.Script = func(r engine.Request) ([]int32, error) {
				if prompt := scripted.Tokenizer().Decode(r.Prompt); prompt == "slow" {
					<-slow
				} else {
					ran <- prompt
				}
				return answer(r)
			}
			go func() {
				defer close(slow)
				if synctest.Wait(); len(ran) != 1 {
					t.Errorf("behind a slow request, %d of those on either side of the limit of %d ran", len(ran), limit)
				}
			}()
			if got := serve(t, strings.Join(lines, "\n"), generate.New(model, e)); len(got) != len(lines) {
				t.Errorf("%d lines have %d results", len(lines), len(got))
			}
		})
	}
}

func TestFullQueueIsWaitedOut(t *testing.T) {
	e := parrot()
	answer := e.Script
	e.Script = func(r engine.Request) ([]int32, error) {
		if e.Active() >= 3 {
			return nil, engine.ErrQueueFull
		}
		return answer(r)
	}
	e.Group = func() int {
		time.Sleep(time.Millisecond)
		return 1
	}
	input := numbered(30) + `{"prompt":"x","n":4}`
	got := serve(t, input, generate.New(tiny(), shortQueue{e}))
	checkNumbered(t, got[:30], 30)
	if !strings.Contains(got[30].Get("error.message").Str, "can never run") {
		t.Errorf("a request that can never fit gave %s", got[30].Raw)
	}
}

type shortQueue struct{ *scripted.Engine }

func (shortQueue) Limits() engine.Limits {
	limits := scripted.Limits
	limits.MaxRequests = 3
	return limits
}

func TestEvictedReplyRunsAgain(t *testing.T) {
	const n, tokens = 16, 400
	var submitted atomic.Int64
	untilEviction, evicted := context.WithTimeout(t.Context(), time.Minute)
	defer evicted()
	const last = 90
	e := &scripted.Engine{
		Script: func(engine.Request) ([]int32, error) {
			if submitted.Add(1) > n {
				evicted()
			}
			return append(slices.Repeat([]int32{70}, tokens-1), last), nil
		},
		Logprob: func(id int32) float32 {
			if id == last {
				<-untilEviction.Done() // so that all the replies are held at once
			}
			return -1
		},
	}
	generator := generate.New(tiny(), e)
	generator.SetMemory(3 << 20)
	got := serve(t, strings.Repeat(fmt.Sprintf(`{"prompt":"x","max_tokens":%d,"logprobs":5}`+"\n", tokens), n), generator)
	if len(got) != n || submitted.Load() == n {
		t.Fatalf("%d results of %d submissions", len(got), submitted.Load())
	}
	for _, r := range got {
		if r.Get("response.body.usage.completion_tokens").Int() != tokens {
			t.Errorf("got %.400s", r.Raw)
		}
	}
}

func TestOneFailedRequestIsOneResult(t *testing.T) {
	e := scripted.Writing(70)
	e.Failure = errors.New("the logits are not finite")
	got := pipe(t, `{"prompt":"x"}`+"\n"+`{"prompt":"x","max_tokens":1}`, e)
	if got[0].Get("response.status_code").Int() != 500 || got[1].Get("response.status_code").Int() != 200 {
		t.Errorf("got %v", got)
	}
}
