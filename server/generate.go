package server

import (
	"bytes"
	"context"

	"github.com/shunt/shunt/openai"
)

// generate hands a request to the service, and sends its reply whole or as a stream. A client that leaves cancels it.
func generate(x *exchange) error {
	body, err := x.body()
	if err != nil {
		return err
	}
	// fasthttp's own context ends at shutdown, when running requests must go on.
	ctx, cancel := context.WithCancel(context.Background())
	stop := x.conn.watch(cancel)
	x.release = func() {
		cancel()
		stop()
	}
	request := openai.Request{Endpoint: openai.Endpoint(x.route), Body: body, Observe: x.metrics.observe}
	if x.reply, err = x.service.Start(ctx, request); err != nil {
		return err
	}
	if x.reply.Streamed() {
		x.stream()
		return nil
	}
	return x.send(x.reply.Collect())
}

// stream replies with server-sent events.
func (x *exchange) stream() {
	r := &x.http.Response
	r.Header.SetContentType("text/event-stream; charset=utf-8")
	r.Header.Set("Cache-Control", "no-cache")
	r.Header.Set("X-Accel-Buffering", "no") // for nginx
	r.ImmediateHeaderFlush = true
	r.SetBodyStream(&eventStream{x: x}, -1)
}

// eventStream is a streamed reply's body. fasthttp sends what each Read returns at once, and always calls Close.
type eventStream struct {
	x       *exchange
	pending bytes.Buffer
	ended   bool
}

func (s *eventStream) Read(p []byte) (int, error) {
	for s.pending.Len() == 0 {
		events, err := s.x.reply.Next()
		if s.ended = err != nil; s.ended {
			return 0, err
		}
		for _, e := range events {
			if e.Name != "" {
				s.pending.WriteString("event: " + e.Name + "\n")
			}
			s.pending.WriteString("data: ")
			s.pending.Write(e.Data)
			s.pending.WriteString("\n\n")
		}
	}
	return s.pending.Read(p)
}

func (s *eventStream) Close() error {
	if err := s.x.reply.Err(); err != nil {
		s.x.failure = openai.AsError(err)
	} else if !s.ended {
		s.x.failure = openai.AsError(context.Canceled)
	}
	s.x.finish()
	return nil
}
