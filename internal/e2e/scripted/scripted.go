// Package scripted is an engine that says what a test tells it to, and the tiny model that tests serve with it.
package scripted

import (
	"cmp"
	"context"
	"io"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/shunt/shunt/engine"
	"github.com/shunt/shunt/tokenizer"
)

// End is the tiny tokenizer's end of turn.
const End = 2

// Limits are an Engine's, unless it has a MaxModelLen of its own.
var Limits = engine.Limits{Vocab: 323, MaxModelLen: 4096, MaxNumSeqs: 8}

// Engine plays a script. It honours a request's length, stop tokens and logprobs.
type Engine struct {
	// Script returns a request's output, or why Submit refuses it. An output that runs out before the request ends
	// gives Failure, or with none waits for the request's context.
	Script  func(engine.Request) ([]int32, error)
	Failure error
	// Group returns the number of tokens in the next event. If it is nil, each has one.
	Group func() int
	// Logprob gives every token's score. If it is nil, that is minus a hundredth of the id.
	Logprob func(id int32) float32
	// MaxModelLen, if set, takes the place of that in [Limits].
	MaxModelLen int

	active atomic.Int64
	last   atomic.Pointer[engine.Request]
}

// Saying returns an engine that answers everything with text, and ends its turn.
func Saying(text string) *Engine { return Writing(append(Tokenizer().Encode(text), End)...) }

// Writing returns an engine that answers everything with ids.
func Writing(ids ...int32) *Engine {
	return &Engine{Script: func(engine.Request) ([]int32, error) { return ids, nil }}
}

// Limits returns [Limits], with the engine's context.
func (e *Engine) Limits() engine.Limits {
	limits := Limits
	limits.MaxModelLen = cmp.Or(e.MaxModelLen, limits.MaxModelLen)
	return limits
}

// Active counts the requests that have neither finished nor been cancelled.
func (e *Engine) Active() int { return int(e.active.Load()) }

// Last returns the latest request that was admitted.
func (e *Engine) Last() engine.Request { return *e.last.Load() }

// Submit is [engine.Engine.Submit].
func (e *Engine) Submit(ctx context.Context, r engine.Request) (engine.Stream, error) {
	if err := e.Limits().Check(r); err != nil {
		return nil, err
	}
	output, err := e.Script(r)
	if err != nil {
		return nil, err
	}
	e.last.Store(&r)
	e.active.Add(1)
	s := &stream{Engine: e, ctx: ctx, request: r, output: output, leave: sync.OnceFunc(func() { e.active.Add(-1) })}
	context.AfterFunc(ctx, s.leave)
	return s, nil
}

type stream struct {
	*Engine
	ctx      context.Context
	leave    func()
	request  engine.Request
	output   []int32
	written  int
	finished bool
}

func (s *stream) Next() (engine.Event, error) {
	if s.finished {
		return engine.Event{}, io.EOF
	}
	r, group := s.request, 1
	e := engine.Event{CachedTokens: len(r.Prompt) / 2}
	if s.written == 0 && r.PromptLogprobs {
		for _, id := range r.Prompt[1:] {
			e.Prompt = append(e.Prompt, s.token(id))
		}
	}
	if s.Group != nil {
		group = s.Group()
	}
	for ; group > 0 && s.written < min(r.MaxTokens, len(s.output)) && e.Finish == ""; group-- {
		id := s.output[s.written]
		s.written++
		e.Tokens = append(e.Tokens, s.token(id))
		if slices.Contains(r.StopTokens, id) {
			e.Finish = engine.FinishStop
		}
	}
	if e.Finish == "" && s.written == r.MaxTokens {
		e.Finish = engine.FinishLength
	}
	s.finished = e.Finish != ""
	if s.finished {
		s.leave()
	} else if len(e.Tokens) == 0 && s.Failure != nil {
		return e, s.Failure
	} else if len(e.Tokens) == 0 {
		<-s.ctx.Done()
	}
	if !s.finished && s.ctx.Err() != nil {
		return engine.Event{}, s.ctx.Err()
	}
	return e, nil
}

// token ranks id first, and then the ids that follow it.
func (s *stream) token(id int32) engine.Token {
	t, score := engine.Token{ID: id}, s.Logprob
	if score == nil {
		score = func(id int32) float32 { return float32(-id) / 100 }
	}
	if s.request.Logprobs || s.request.PromptLogprobs {
		t.Logprob = score(id)
	}
	for i := range int32(s.request.TopLogprobs) {
		t.Top = append(t.Top, engine.Candidate{ID: id + i, Logprob: score(id + i)})
	}
	return t
}

// Path returns the place of a file, given its path from the repository's root.
func Path(name string) string {
	dir, _ := os.Getwd() // a test starts in its package's folder
	for dir != filepath.Dir(dir) {
		if _, err := os.Stat(filepath.Join(dir, "go.mod")); err == nil {
			break
		}
		dir = filepath.Dir(dir)
	}
	return filepath.Join(dir, filepath.FromSlash(name))
}

// TextDir is the folder of the tiny tokenizer and its chat template.
var TextDir = Path("tokenizer/testdata/tiny")

// Tokenizer returns the tiny tokenizer.
var Tokenizer = sync.OnceValue(func() *tokenizer.Tokenizer {
	t, err := tokenizer.Load(TextDir)
	if err != nil {
		panic(err)
	}
	return t
})

// FolderOf returns a whole model: the tiny tokenizer, and a checkpoint in models/testdata. Most have fewer tokens than the tokenizer.
func FolderOf(t testing.TB, checkpoint string) string {
	t.Helper()
	dir := t.TempDir()
	for _, from := range []string{TextDir, Path("models/testdata/" + checkpoint)} {
		if err := os.CopyFS(dir, os.DirFS(from)); err != nil {
			t.Fatal(err)
		}
	}
	return dir
}

// Folder returns a whole model that has all of the tiny tokenizer's tokens, and then files, by name and content.
func Folder(t testing.TB, files map[string]string) string {
	t.Helper()
	dir := FolderOf(t, "granitemoe")
	for name, content := range files {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	return dir
}
