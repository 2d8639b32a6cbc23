// Package generate is the typed way from messages or text to text, reasoning and tool calls. It joins the text side of a
// checkpoint, a [Model], to an engine that runs its weights. Package shunt makes both from a model's name.
//
//	Request -> template -> tokenize -> engine -> detokenize -> stop strings -> parser -> Deltas
//
// A [Request] is checked and becomes a task (task.go), which is one request to the engine for each choice (submit.go).
// A choice turns the engine's events into deltas (choice.go), which wait in the [Reply] until they are read. What all
// requests hold together is bounded (memory.go).
//
// The package knows no wire format. One, such as package openai, reads a body into a Request, and gives
// [Generator.StartEncoded] an [Encoder] for the reply. Tenants, memory budgets and timings then work alike for all.
package generate

import (
	"context"
	"errors"
	"io"
	"iter"
	"net/http"
	"time"

	"github.com/shunt/shunt/engine"
)

// Engine is what a Generator needs of an [engine.Engine].
type Engine interface {
	Submit(ctx context.Context, request engine.Request) (engine.Stream, error)
	Limits() engine.Limits
}

// Generator answers requests with one model. It is safe for concurrent use.
type Generator struct {
	model   *Model
	engine  Engine
	limits  engine.Limits
	memory  *memory
	created time.Time
}

// New joins a model's text side to the engine that runs its weights. The engine stays the caller's to close.
func New(model *Model, e Engine) *Generator {
	limits := e.Limits()
	return &Generator{model: model, engine: e, limits: limits, memory: newMemory(defaultBudget(limits)), created: time.Now()}
}

// Model returns the text side of the model.
func (g *Generator) Model() *Model { return g.model }

// Limits returns the engine's.
func (g *Generator) Limits() engine.Limits { return g.limits }

// Created returns when [New] was called.
func (g *Generator) Created() time.Time { return g.created }

// Stream starts a request and yields its output as it comes. An error is the last thing that it yields. Leaving the loop
// gives the request up.
func (g *Generator) Stream(ctx context.Context, r Request) iter.Seq2[Delta, error] {
	return func(yield func(Delta, error) bool) {
		reply, err := g.Start(ctx, r)
		if err != nil {
			yield(Delta{}, err)
			return
		}
		defer reply.Close()
		for {
			d, err := reply.Next()
			if errors.Is(err, io.EOF) && reply.running == 0 || !yield(d, err) || err != nil {
				return
			}
		}
	}
}

// Generate returns the whole output of a request that has one choice. For several, use [Reply.Collect].
func (g *Generator) Generate(ctx context.Context, r Request) (Delta, error) {
	if r.N > 1 || len(r.Prompts) > 1 {
		return Delta{}, r.FieldNames.invalid("n", "times the number of prompts is more than 1, and Generate returns one choice; use Start and Collect")
	}
	reply, err := g.Start(ctx, r)
	if err != nil {
		return Delta{}, err
	}
	choices, err := reply.Collect()
	if err != nil {
		return Delta{}, err
	}
	return choices[0], nil
}

// Start checks a request and hands it to the engine. A request that is refused leaves nothing running. The work goes on
// until the reply is read to its end or closed, or ctx ends. See [AsError] for the errors.
func (g *Generator) Start(ctx context.Context, r Request) (*Reply, error) {
	return g.start(ctx, &r, nil)
}

// start takes the request's encoding, if it has one.
func (g *Generator) start(ctx context.Context, r *Request, e *Encoding) (_ *Reply, err error) {
	defer Contain(&err)
	if r.Caller.Arrived.IsZero() {
		r.Caller.Arrived = time.Now()
	}
	t, err := g.newTask(r)
	if err != nil {
		return nil, err
	}
	if e != nil {
		t.encoded, t.footprint, t.parsed = true, e.Footprint, e.Parsed
		t.footprint.KeepsOutput = e.KeepsOutput || !e.Streamed
	}
	return g.submit(ctx, t, r.Caller)
}

// Tokenize returns the ids that the engine would read for a request's messages, or for its one prompt.
func (g *Generator) Tokenize(r Request) ([]int32, error) {
	if len(r.Prompts) > 1 {
		return nil, r.FieldNames.invalid("prompt", "has %d entries, and Tokenize takes one", len(r.Prompts))
	}
	prompts, err := g.TokenizeAll(r)
	if err != nil {
		return nil, err
	}
	return prompts[0], nil
}

// TokenizeAll is [Generator.Tokenize] for any number of prompts.
func (g *Generator) TokenizeAll(r Request) (prompts [][]int32, err error) {
	defer Contain(&err)
	t := &task{FieldNames: r.FieldNames}
	if err := g.addPrompts(t, &r); err != nil {
		return nil, err
	}
	for _, p := range t.prompts {
		prompts = append(prompts, p.tokens)
	}
	return prompts, nil
}

// ResetPrefixCache drops the cached prefixes of a [Caller]'s tenant, if the engine has a method of this name, as [engine.Engine] has.
func (g *Generator) ResetPrefixCache(ctx context.Context, tenant string) error {
	e, ok := g.engine.(interface {
		ResetPrefixCache(ctx context.Context, tenant string) error
	})
	if !ok {
		return &Error{Status: http.StatusNotImplemented, Code: CodeUnsupported, Message: "this engine cannot reset its cache"}
	}
	return e.ResetPrefixCache(ctx, tenant)
}
