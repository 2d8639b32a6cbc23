package bench

import (
	"context"
	"errors"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/shunt/shunt/chat"
	"github.com/shunt/shunt/cpu"
	"github.com/shunt/shunt/engine"
	"github.com/shunt/shunt/ops"
	"github.com/shunt/shunt/tokenizer"
	"github.com/shunt/shunt/weights/hub"
)

// BenchmarkSpeculation runs one sequence of the default model on the CPU, without drafts and with them. It reports how
// many times less time and steps the drafts take, from the first token to the last.
//
// Where the output repeats the input, the two take turns on all cores. In open chat they differ by less than a shared host's
// memory bandwidth drifts from one turn to the next, so they run at the same time, on half of the cores each.
func BenchmarkSpeculation(b *testing.B) {
	dir, err := hub.Fetch(b.Context(), "ibm-granite/granite-3.1-1b-a400m-instruct", hub.Options{Progress: os.Stderr})
	if errors.Is(err, hub.ErrUnreachable) {
		b.Skip(err)
	}
	check(b, err)
	text := func(name string) string {
		data, err := os.ReadFile("../../scripts/accuracy_text/" + name)
		check(b, err)
		return string(data)
	}
	code, _, _ := strings.Cut(text("code.txt"), "\n// ")
	misspelt := strings.NewReplacer(" and ", " adn ", " that ", " taht ", " with ", " wiht ").Replace(text("explanation.txt"))
	for _, task := range []struct {
		name   string
		atOnce int
		prompt string
	}{
		{"correct", 1, "Correct the spelling in this passage. Reply with the whole corrected passage and nothing else.\n\n" + misspelt},
		{"edit", 1, "Rename the variable `waiting` to `missing` in this code. Reply with the whole code.\n\n```python\n" + code + "```"},
		{"chat", 2, "I am moving to a city where I know nobody. How should I go about making friends?"},
		{"story", 2, "Tell me a story about a lighthouse keeper."},
	} {
		b.Run(task.name, func(b *testing.B) {
			r, threads := chatRequest(b, dir, task.prompt), max(1, runtime.GOMAXPROCS(0)/task.atOnce)
			plain, drafting := startTimed(b, dir, threads, nil), startTimed(b, dir, threads, engine.NGram{})
			for b.Loop() {
				var runs errgroup.Group
				runs.SetLimit(task.atOnce)
				for _, e := range []*timedEngine{plain, drafting} {
					runs.Go(func() error { return e.run(b.Context(), r) })
				}
				if check(b, runs.Wait()); !slices.Equal(plain.output, drafting.output) {
					b.Fatal("the drafts changed the output")
				}
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(float64(plain.steps)/plain.time.Seconds(), "plain-tokens/s")
			b.ReportMetric(plain.time.Seconds()/drafting.time.Seconds(), "x-time")
			b.ReportMetric(float64(plain.steps)/float64(drafting.steps), "x-steps")
			b.ReportMetric(float64(drafting.Stats().DraftedTokens)/float64(b.N), "drafted/op")
			b.ReportMetric(float64(drafting.Stats().AcceptedTokens)/float64(b.N), "accepted/op")
		})
	}
}

func check(b *testing.B, err error) {
	b.Helper()
	if err != nil {
		b.Fatal(err)
	}
}

func chatRequest(b *testing.B, dir, prompt string) engine.Request {
	template, err := chat.Load(dir)
	check(b, err)
	tok, err := tokenizer.Load(filepath.Join(dir, "tokenizer.json"))
	check(b, err)
	text, err := template.Render(chat.Conversation{AddGenerationPrompt: true, Messages: []chat.Message{
		{Role: "system", Content: chat.Content{"You are a helpful assistant."}}, {Role: "user", Content: chat.Content{prompt}},
	}})
	check(b, err)
	end, ok := tok.ID("<|end_of_text|>") // with which the default model ends its turn
	if !ok {
		b.Fatal("the model has no <|end_of_text|>")
	}
	return engine.Request{Prompt: tok.Encode(text), MaxTokens: 300, StopTokens: []int32{end}}
}

// timedEngine adds up the steps of its requests, but for each one's first.
type timedEngine struct {
	*engine.Engine
	marks  chan time.Time // the end of each step
	time   time.Duration
	steps  int
	output []int32 // the last request's
}

func startTimed(b *testing.B, dir string, threads int, drafter engine.Drafter) *timedEngine {
	const context = 2048
	marks := make(chan time.Time, context)
	e, err := engine.Start(b.Context(), engine.Config{
		Model: dir, Backends: []ops.Backend{cpu.New(cpu.Options{Threads: threads})}, Drafter: drafter,
		MaxModelLen: context, MaxNumBatchedTokens: context, // a prompt takes one step
		OnStep: func(engine.StepInfo) { marks <- time.Now() },
	})
	check(b, err)
	b.Cleanup(func() { check(b, e.Close()) })
	return &timedEngine{Engine: e, marks: marks}
}

func (e *timedEngine) run(ctx context.Context, r engine.Request) error {
	for len(e.marks) > 0 { // a step that was planned before the last request stopped
		<-e.marks
	}
	stream, err := e.Submit(ctx, r)
	if err != nil {
		return err
	}
	e.output = nil
	for event, err := stream.Next(); !errors.Is(err, io.EOF); event, err = stream.Next() {
		if err != nil {
			return err
		}
		for _, token := range event.Tokens {
			e.output = append(e.output, token.ID)
		}
	}
	first := <-e.marks
	last := first
	for ; len(e.marks) > 0; e.steps++ {
		last = <-e.marks
	}
	e.time += last.Sub(first)
	return nil
}
