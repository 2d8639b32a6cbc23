package openai

import (
	"context"
	"encoding/json"
	"io"
)

// Reply is the answer to a request, as it is being made. Read it from one goroutine, with either Next or Collect.
type Reply struct {
	*task
	ctx      context.Context
	cancel   context.CancelCauseFunc
	deltas   chan delta
	running  int // the choices whose last delta has not been read
	usage    Usage
	finished bool
	err      error
}

// Event is a server-sent event.
type Event struct {
	Name string // may be empty
	Data []byte // one line
}

// Usage counts a reply's tokens. A prompt counts once, however many choices it has.
type Usage struct {
	PromptTokens, CachedTokens    int
	OutputTokens, ReasoningTokens int
}

// format gives deltas an endpoint's shape. One serves one reply, through either its first three methods or its last.
type format interface {
	events(d delta) []Event
	end(u Usage) []Event
	fail(e *Error) []Event
	// whole returns the body of a reply that is not streamed, given the sum of each choice's deltas.
	whole(choices []delta, u Usage) any
}

// next returns the next delta of any choice.
func (r *Reply) next() (delta, error) {
	select {
	case <-r.ctx.Done():
		return delta{}, context.Cause(r.ctx)
	case d := <-r.deltas:
		if d.first && d.index%r.n == 0 {
			r.usage.PromptTokens += len(d.prompt)
			r.usage.CachedTokens += d.cached
		}
		r.usage.OutputTokens += len(d.tokens)
		if d.finish != "" {
			r.usage.ReasoningTokens += d.reasoned
			r.running--
		}
		return d, nil
	}
}

// Streamed reports whether the request asked for a stream.
func (r *Reply) Streamed() bool { return r.streamed }

// Next waits for the stream's next events, and returns io.EOF after the last. A failure is told in the stream's
// last events, as the endpoint's clients expect it, and then by [Reply.Err].
func (r *Reply) Next() ([]Event, error) {
	if r.finished {
		return nil, io.EOF
	}
	events, err := r.nextEvents()
	if err != nil {
		r.err, events = err, r.format.fail(AsError(err))
	}
	if r.finished = err != nil || r.running == 0; r.finished {
		r.Close()
	}
	return events, nil
}

func (r *Reply) nextEvents() (events []Event, err error) {
	defer contain(&err)
	for len(events) == 0 && r.running > 0 {
		d, err := r.next()
		if err != nil {
			return nil, err
		}
		events = r.format.events(d)
	}
	if r.running == 0 {
		events = append(events, r.format.end(r.usage)...)
	}
	return events, nil
}

// Err returns what cut the stream short, if anything did.
func (r *Reply) Err() error { return r.err }

// Collect waits for the whole reply and returns its body, whether or not the request asked for a stream.
func (r *Reply) Collect() (_ json.RawMessage, err error) {
	defer contain(&err)
	defer r.Close()
	choices := make([]delta, r.running)
	for r.running > 0 {
		d, err := r.next()
		if err != nil {
			return nil, err
		}
		choices[d.index].add(d)
	}
	return encode(r.format.whole(choices, r.usage)), nil
}

// Usage counts what has been read so far.
func (r *Reply) Usage() Usage { return r.usage }

// Close gives up whatever is still running. It may be called more than once.
func (r *Reply) Close() { r.cancel(nil) }
