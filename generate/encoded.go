package generate

import (
	"context"
	"io"
)

// Encoder gives one reply the shape of a wire format, through either Events and one of the three ends, or Whole.
type Encoder interface {
	// Events returns those of a stream for a delta. There may be none.
	Events(d Delta) []Event
	// End returns the last events of a stream.
	End(u Usage) []Event
	// Fail returns the last events of a stream that has failed.
	Fail(e *Error) []Event
	// Abort takes the place of Fail if there is no memory to repeat the request or the output. Its events are short.
	Abort(e *Error) []Event
	// Whole returns the body of a reply that is not streamed, given the sum of each choice's deltas.
	Whole(choices []Delta, u Usage) []byte
}

// Event is a server-sent event.
type Event struct {
	Name string // may be empty
	Data []byte // one line
}

// Encoding is a wire format's part in a request.
type Encoding struct {
	Encoder  Encoder
	Streamed bool // the client asked for a stream
	// Parsed, unless nil, gives back the memory of [Generator.Parsing] early. It is called before the request waits for another
	// server's caches.
	Parsed func()
	Footprint
}

// Footprint is what the memory budgets need to know of a wire format's request and reply.
type Footprint struct {
	BodyBytes     int  // of the body that the request was read from
	BodyItems     int  // its strings, arrays and objects
	RepeatedBytes int  // of the body, that the reply repeats
	PromptIDs     bool // the reply holds the prompt's token ids
	KeepsOutput   bool // a stream ends with all of its output once more, which the encoder therefore keeps
}

// EncodedReply is a [Reply] in a wire format. What its encoder builds counts against the generator's memory too.
// Read it from one goroutine, with either Next or Collect.
type EncodedReply struct {
	reply    *Reply
	encoding Encoding

	sending  int64 // the bytes of the events that Next returned last
	finished bool
	err      error
}

// StartEncoded is [Generator.Start] for a wire format.
func (g *Generator) StartEncoded(ctx context.Context, r Request, e Encoding) (*EncodedReply, error) {
	reply, err := g.start(ctx, &r, &e)
	if err != nil {
		return nil, err
	}
	return &EncodedReply{reply: reply, encoding: e}, nil
}

// Streamed reports whether the request asked for a stream.
func (r *EncodedReply) Streamed() bool { return r.encoding.Streamed }

// Next waits for the stream's next events, and returns io.EOF after the last. A failure is told in the stream's
// last events, as the format's clients expect it, and then by [EncodedReply.Err].
// The events count as the reply's memory until the next call, or Close.
func (r *EncodedReply) Next() ([]Event, error) {
	if r.finished {
		r.Close()
		return nil, io.EOF
	}
	r.reply.hold.Add(-r.sending)
	r.sending = 0
	events, err := r.nextEvents()
	if err != nil {
		r.reply.stop()
		events = r.send(events, r.failure(AsError(err)))
	}
	r.err, r.finished = err, err != nil || r.reply.running == 0
	return events, nil //nolint:nilerr // the events tell of the failure
}

// failure returns the events that end a stream which has failed. They may repeat its request and its output. If that is
// much and the reply has been given up, its memory must go at once, and it gets a bare error instead.
func (r *EncodedReply) failure(e *Error) (events []Event) {
	if r.encode(r.totalCost(), func() { events = r.encoding.Encoder.Fail(e) }) != nil {
		return r.encoding.Encoder.Abort(e)
	}
	return events
}

// nextEvents waits for one event, and adds those that are ready up to the size of a write, so that a reader that has
// fallen behind catches up.
func (r *EncodedReply) nextEvents() (events []Event, err error) {
	const writeBytes = 4 << 10
	defer Contain(&err)
	reply, encoder := r.reply, r.encoding.Encoder
	for reply.running > 0 && (len(events) == 0 || r.sending < writeBytes && reply.backlog.atHand()) {
		d, err := reply.next()
		if err == nil {
			err = r.pass(d)
		}
		if d.First {
			d.cost.encoding += reply.headCost()
		}
		if err == nil {
			err = r.encode(d.cost.encoding, func() { events = r.send(events, encoder.Events(d.Delta)) })
		}
		if err != nil {
			return events, err
		}
	}
	if reply.running == 0 {
		err = r.encode(r.totalCost(), func() { events = r.send(events, encoder.End(reply.usage)) })
	}
	return events, err
}

// send counts more events, and appends them.
func (r *EncodedReply) send(events, more []Event) []Event {
	var bytes int64
	for _, e := range more {
		bytes += int64(cap(e.Data))
	}
	r.sending += bytes
	r.reply.hold.Add(bytes)
	if events == nil {
		return more
	}
	return append(events, more...)
}

// pass accounts for a delta that goes to the encoder of a stream, which forgets it unless it keeps the output.
func (r *EncodedReply) pass(d costed) error {
	if !r.encoding.KeepsOutput {
		r.reply.hold.Add(-d.cost.kept)
		return nil
	}
	r.reply.hold.Add(d.cost.encoding/2 - d.cost.kept) // it is kept spelled out, but not yet encoded
	return r.reply.keep(d)
}

// totalCost returns the cost of encoding what the reply repeats of its request, and all the output that is kept.
func (r *EncodedReply) totalCost() int64 { return r.reply.headCost() + r.reply.wholeCost }

// encode calls f, which takes so many bytes to encode some output, within the work budget if they are many.
func (r *EncodedReply) encode(bytes int64, f func()) error {
	const few = 256 << 10
	if bytes > few {
		end, err := r.reply.memory.beginWork(r.reply.ctx, bytes)
		if err != nil {
			return err
		}
		defer end()
	}
	f()
	return nil
}

// Err returns what cut the stream short, if anything did.
func (r *EncodedReply) Err() error { return r.err }

// Collect waits for the whole reply and returns its body, whether or not the request asked for a stream.
func (r *EncodedReply) Collect() (body []byte, err error) {
	defer Contain(&err)
	defer r.Close()
	choices, err := r.reply.sum()
	if err != nil {
		return nil, err
	}
	err = r.encode(r.totalCost(), func() { body = r.encoding.Encoder.Whole(choices, r.reply.usage) })
	return body, err
}

// Usage counts what has been read so far.
func (r *EncodedReply) Usage() Usage { return r.reply.Usage() }

// Close gives up whatever is still running. It may be called more than once.
func (r *EncodedReply) Close() { r.reply.Close() }
