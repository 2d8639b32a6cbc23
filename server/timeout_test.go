package server

import (
	"context"
	"io"
	"net"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/valyala/fasthttp"

	"github.com/shunt/shunt/engine"
	"github.com/shunt/shunt/generate"
	"github.com/shunt/shunt/internal/e2e/scripted"
)

// pipes is a listener for a synctest bubble, in which sockets would keep the clock from moving.
type pipes chan net.Conn

func (p pipes) Addr() net.Addr { return &net.TCPAddr{IP: net.IPv4zero} }

func (p pipes) Close() error {
	close(p)
	return nil
}

func (p pipes) Accept() (net.Conn, error) {
	if c, open := <-p; open {
		return c, nil
	}
	return nil, net.ErrClosed
}

// The times are those of docs/api.md.
func TestSilentClientsAreDropped(t *testing.T) {
	model, err := tiny()
	if err != nil {
		t.Fatal(err)
	}
	_ = new(fasthttp.ResponseHeader).Header() // starts the clock of the Date header, which never ends, outside the bubble
	synctest.Test(t, func(t *testing.T) {
		s, listener, served := New(Config{}), make(pipes), make(chan error)
		s.Ready(generate.New(model, scripted.Saying("x")), func() engine.Status { return engine.Status{} })
		ctx, stop := context.WithCancel(t.Context())
		go func() { served <- s.Serve(ctx, listener) }()
		whole := raw(`{"prompt":"x"}`)
		for _, c := range []struct {
			sent, status string
			after        time.Duration
		}{
			{"GET /health HTTP/1.1\r\nHo", "408", time.Minute},
			{whole[:len(whole)-1], "408", 5 * time.Minute},
			{"GET /health HTTP/1.1\r\nHost: a\r\n\r\n", "200", 15 * time.Minute},
		} {
			client, theirs := net.Pipe()
			listener <- theirs
			began := time.Now()
			_, _ = io.WriteString(client, c.sent) // the answer shows whether it came
			answer, err := io.ReadAll(client)
			if took := time.Since(began).Round(time.Minute); err != nil || took != c.after || !strings.HasPrefix(string(answer), "HTTP/1.1 "+c.status) {
				t.Errorf("%q ended after %v with %q and %v", c.sent, took, answer, err)
			}
		}
		if stop(); <-served != nil {
			t.Error("the server has failed")
		}
		time.Sleep(time.Minute) // fasthttp's workers end by their own timer
	})
}
