package server

import (
	"bufio"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/valyala/fasthttp"
	"golang.org/x/sync/semaphore"

	"github.com/shunt/shunt/generate"
	"github.com/shunt/shunt/internal/budget"
	"github.com/shunt/shunt/internal/e2e/scripted"
)

// padded is a completion request of about so many bytes.
func padded(size int) string { return `{"prompt":"x"` + strings.Repeat(" ", size) + "}" }

func TestRefusalNeedsNoBody(t *testing.T) {
	f := listen(t, Config{APIKeys: []string{"k"}, AllowedHosts: []string{"localhost"}}).with(scripted.Saying("x"))
	const key, host, length = "Authorization: Bearer k\r\n", "Host: localhost\r\n", "Content-Length: 1000000\r\n"
	for headers, status := range map[string]int{
		host + length: 401,
		host + length + "Expect: 100-continue\r\n":                        401,
		host + "Transfer-Encoding: chunked\r\n":                           401,
		key + host + length + "Origin: https://page.example\r\n":          403,
		key + length + "Host: rebound.example\r\n":                        403,
		key + host + "Content-Length: 99999999\r\n":                       413,
		key + host + length + strings.Repeat("A: b\r\n", maxHeaderFields): 431,
	} {
		c := f.dial()
		_ = c.SetDeadline(time.Now().Add(20 * time.Second))
		fmt.Fprintf(c, "%s HTTP/1.1\r\n%s\r\n", complete, headers)
		readAnswer(bufio.NewReader(c)).expect(t, status)
		c.Close()
	}

	// A client that reads nothing until it has sent everything gets the refusal too.
	c := f.dial()
	if _, err := io.WriteString(c, raw(padded(8<<20))); err != nil {
		t.Fatal(err)
	}
	readAnswer(bufio.NewReader(c)).expect(t, 401)
	c.Close()
}

func TestBodyFraming(t *testing.T) {
	f := listen(t, Config{}).with(scripted.Saying("xy"))
	chunks := func(body string) string {
		return fmt.Sprintf("%s HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n0\r\n\r\n", complete, len(body), body)
	}
	c := f.dial()
	replies := bufio.NewReader(c)
	for _, size := range []int{20, freeBodyBytes, freeBodyBytes + 1, 4 * freeBodyBytes, 1 << 20} {
		for _, frame := range []func(string) string{raw, chunks} {
			fmt.Fprint(c, frame(padded(size-len(padded(0)))))
			readAnswer(replies).expect(t, 200, `"text":"xy"`)
		}
	}
	fmt.Fprint(c, chunks(padded(generate.MaxBodyBytes)))
	readAnswer(replies).expect(t, 413)
	c.Close()

	c = f.dial()
	fmt.Fprint(c, strings.TrimSuffix(raw(`{"prompt":"x"} `), " "))
	_ = c.(*net.TCPConn).CloseWrite()
	readAnswer(bufio.NewReader(c)).expect(t, 400, "ends early")
}

func TestIdleConnectionsKeepNoBodies(t *testing.T) {
	f := listen(t, Config{}).with(scripted.Writing(slices.Repeat([]int32{70}, 500)...))
	request := raw(`{"prompt":"x","logprobs":20,"max_tokens":500` + strings.Repeat(" ", 1<<20) + "}")
	heap := func() int64 {
		runtime.GC()
		runtime.GC() // which empties the pools
		var stats runtime.MemStats
		runtime.ReadMemStats(&stats)
		return int64(stats.HeapAlloc)
	}
	const connections = 30
	before := heap()
	for range connections {
		c := f.dial()
		fmt.Fprint(c, request)
		readAnswer(bufio.NewReader(c)).expect(t, 200)
	}
	if each := (heap() - before) / connections; each > 2*maxHeaderBytes {
		t.Errorf("an idle connection keeps %d bytes", each)
	}
	runtime.KeepAlive(request)
}

func TestBodiesWaitForRoom(t *testing.T) {
	f := listen(t, Config{}, func(s *Server) { s.intake = budget.NewIntake(1<<20, time.Minute) }).with(scripted.Saying("x"))
	plain := padded(700 << 10)
	packed := string(fasthttp.AppendGzipBytes(nil, []byte(plain)))
	var all sync.WaitGroup
	for range 20 {
		all.Go(func() { f.do(complete, plain).expect(t, 200) })
		all.Go(func() { f.do(complete, packed, "Content-Encoding", "gzip").expect(t, 200) })
	}
	all.Wait()
	if used := f.intake.Used(); used != 0 {
		t.Errorf("%d bytes are still counted", used)
	}
}

func TestLongHeadersShareABudget(t *testing.T) {
	e, open := gated("x")
	f := listen(t, Config{}, func(s *Server) { s.longHeaders = semaphore.NewWeighted(maxHeaderBytes) }).with(e)
	long := func() answer { return f.do(complete, `{"prompt":"x"}`, "Cookie", strings.Repeat("x", 20<<10)) }
	var first sync.WaitGroup
	first.Go(func() { long().expect(t, 200) })
	eventually(t, "the first runs", func() bool { return e.Active() == 1 })
	long().expect(t, 429, "headers")
	open()
	first.Wait()
	long().expect(t, 200)
}

func TestSlowSenderGivesWay(t *testing.T) {
	f := listen(t, Config{}, func(s *Server) { s.intake = budget.NewIntake(1<<20, time.Second) }).with(scripted.Saying("x"))
	slow := f.dial()
	fmt.Fprint(slow, raw(padded(8 << 20))[:2<<20]) // it fills the intake, overdraws, and stalls
	eventually(t, "the intake is full", func() bool { return f.intake.Used() > 900<<10 })
	f.do(complete, `{"prompt":"x"}`).expect(t, 200)
	eventually(t, "the slow sender is cut off", func() bool {
		f.do(complete, padded(100<<10)).expect(t, 200)
		return strings.Contains(f.log.String(), "status=408")
	})
	readAnswer(bufio.NewReader(slow)).expect(t, 408, "other requests waited")
	slow.Close()
}

func TestUnreadRepliesAreEvicted(t *testing.T) {
	for _, config := range []Config{{}, {TLS: new(tls.Config)}} {
		e := scripted.Writing(slices.Repeat([]int32{70}, 4000)...)
		model, err := tiny()
		if err != nil {
			t.Fatal(err)
		}
		generator := generate.New(model, e)
		generator.SetMemory(3 * 16 << 20)
		f := listen(t, config)
		f.Ready(generator, f.madeUpStatus)
		fmt.Fprint(f.dial(), raw(`{"prompt":"x","n":128,"max_tokens":4000,"logprobs":20,"stream":true}`))
		eventually(t, "it is given up", func() bool { return e.Active() == 0 && strings.Contains(f.log.String(), "route=/v1/completions") })
		f.do(complete, `{"prompt":"x"}`).expect(t, 200)
	}
}

func TestLongestIdleConnectionMakesRoom(t *testing.T) {
	e, open := gated("xy")
	f := listen(t, Config{}, func(s *Server) { s.spareConnections = 2 }).with(e)
	busy := f.dial()
	fmt.Fprint(busy, raw(`{"prompt":"x"}`))
	eventually(t, "the request runs", func() bool { return e.Active() == 1 })
	idle := f.dial()
	f.do("GET /health", "").expect(t, 200)
	if _, err := idle.Read(make([]byte, 1)); !errors.Is(err, io.EOF) {
		t.Errorf("the idle connection gave %v", err)
	}
	open()
	readAnswer(bufio.NewReader(busy)).expect(t, 200, `"text":"xy"`)
}

// kernel stands for a socket with a full buffer of 4 MiB, whose reader takes rate bytes a second. As in Linux, a write
// takes whatever room there is, but a blocked one sleeps until a third of the buffer is free.
type kernel struct {
	net.Conn
	rate            int
	wrote, deadline time.Time
}

func (k *kernel) SetWriteDeadline(t time.Time) error {
	k.deadline = t
	return nil
}

func (k *kernel) Write(p []byte) (int, error) {
	const windowStep = 384 << 10 // a reader with a buffer of 6 MiB tells of room only in such steps
	n := 0
	if room := int(time.Since(k.wrote).Seconds()) * k.rate; room >= windowStep {
		n, k.wrote = min(room, len(p)), time.Now()
	}
	if n == len(p) {
		return n, nil
	}
	time.Sleep(time.Until(k.deadline))
	return n, os.ErrDeadlineExceeded
}

func TestSteadyReaderIsKeptAndStalledOneDropped(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		admitting, stop := context.WithCancel(t.Context())
		write := func(rate int) (time.Duration, error) {
			began := time.Now()
			s := &socket{Conn: &kernel{rate: rate, wrote: began}, stall: stallTimeout, admitting: admitting}
			_, err := s.Write(make([]byte, 16<<20))
			return time.Since(began), err
		}
		if took, err := write(8000); err != nil || took < 30*time.Minute {
			t.Errorf("at 8 kB/s, got %v after %v", err, took)
		}
		if took, err := write(0); err == nil || took != 5*time.Minute+time.Second {
			t.Errorf("with no reader, got %v after %v", err, took)
		}
		stop()
		if took, err := write(0); err == nil || took != time.Minute+time.Second {
			t.Errorf("with no reader while the server stops, got %v after %v", err, took)
		}
	})
}
