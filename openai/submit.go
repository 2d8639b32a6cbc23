package openai

import (
	"context"
	"time"

	"github.com/shunt/shunt/engine"
	"github.com/shunt/shunt/grammar"
)

// submit starts all of a task's choices, or none. Each has a goroutine, which sends its deltas to the reply.
func (s *Service) submit(ctx context.Context, t *task, o observer) (*Reply, error) {
	if err := t.checkSize(); err != nil {
		return nil, err
	}
	for _, p := range t.prompts {
		if err := s.check(t.request(p, 0)); err != nil {
			return nil, err
		}
	}
	r := &Reply{task: t, deltas: make(chan delta), running: len(t.prompts) * t.n}
	r.ctx, r.cancel = context.WithCancelCause(ctx)
	for i := range r.running {
		c := newChoice(s.model, t, i)
		ctx, release := context.WithCancel(r.ctx)
		request := t.request(c.prompt, i%t.n)
		stream, err := s.engine.Submit(ctx, request)
		if err != nil {
			release()
			r.Close()
			return nil, err
		}
		go func() {
			if err := r.follow(c, stream, release, o); err != nil {
				r.cancel(t.explain(err, request.Constraint))
			}
		}()
	}
	return r, nil
}

// check asks whether the engine would take a request.
func (s *Service) check(request engine.Request) error {
	err := s.limits.Check(request)
	if err == nil {
		return nil
	}
	e := AsError(err)
	if e.Param == "prompt" && len(request.Prompt) >= s.limits.MaxModelLen {
		e.Code = codeTooLong
	}
	return e
}

// follow passes on one choice's output. release gives up its place in the engine.
func (r *Reply) follow(c *choice, stream engine.Stream, release func(), o observer) (err error) {
	defer contain(&err)
	defer release()
	for finished := false; !finished; {
		event, err := stream.Next()
		if err != nil {
			return err
		}
		d := c.advance(event)
		if finished = d.finish != ""; finished {
			release()
		}
		o.saw(d)
		select {
		case r.deltas <- d:
		case <-r.ctx.Done():
			return nil
		}
	}
	return nil
}

// explain lays a choice's failure at its grammar's door, if that gave up. The engine sees only an empty mask.
func (t *task) explain(err error, constraint engine.Constraint) error {
	matcher, ok := constraint.(*grammar.Matcher)
	if ok && AsError(err).Code == codeFailed && matcher.Err() != nil { // in other failures the engine may still hold it
		return invalid(t.formed, "cannot be enforced: %v", matcher.Err())
	}
	return err
}

// observer times the output of one choice.
type observer struct {
	last    time.Time
	observe func(Progress)
}

func (o *observer) saw(d delta) {
	if o.observe != nil && len(d.tokens) > 0 {
		now := time.Now()
		o.observe(Progress{Tokens: len(d.tokens), First: d.first, Waited: now.Sub(o.last)})
		o.last = now
	}
}
