package e2e

import (
	"bytes"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"os/exec"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/tidwall/gjson"

	"github.com/shunt/shunt/internal/e2e/scripted"
)

// deployment is vLLM's router before a prefill server and two decode servers. Each has a proxy, at which a test can act on the
// next request's way.
type deployment struct {
	url     string
	prefill peer
	decode  [2]peer
	trap    atomic.Pointer[trap]
}

// trap is sprung by the first request that reaches a phase, with the server that it goes to or comes from.
type trap struct {
	phase  string
	spring func(at peer)
}

const (
	toPrefill  = "on its way to the prefill server"
	toDecode   = "on its way to a decode server"
	fromDecode = "in a decode server's reply"
)

func (d *deployment) reach(phase string, at peer) {
	if t := d.trap.Load(); t != nil && t.phase == phase && d.trap.CompareAndSwap(t, nil) {
		t.spring(at)
	}
}

func (d *deployment) proxy(t *testing.T, to peer, arrival, reply string) string {
	target, _ := url.Parse(to.url)
	s := httptest.NewServer(&httputil.ReverseProxy{
		Rewrite: func(r *httputil.ProxyRequest) {
			if r.SetURL(target); r.In.Method == http.MethodPost {
				body, _ := io.ReadAll(r.In.Body) // a part of one is refused
				r.Out.Body = io.NopCloser(bytes.NewReader(body))
				d.reach(arrival, to)
			}
		},
		ModifyResponse: func(r *http.Response) error {
			if r.Request.Method == http.MethodPost {
				d.reach(reply, to)
			}
			return nil
		},
		ErrorHandler: func(http.ResponseWriter, *http.Request, error) { panic(http.ErrAbortHandler) }, // the router sees the connection break
	})
	t.Cleanup(s.Close)
	return s.URL
}

func deploy(t *testing.T, router, model string) *deployment {
	port := freePort(t)
	d := &deployment{
		url: "http://127.0.0.1:" + port, prefill: startPeer(t, model, "--kv-transfer", "--kv-transfer-deadline", "3s"),
		decode: [2]peer{startPeer(t, model, "--kv-transfer"), startPeer(t, model, "--kv-transfer", "--ep-size", "2")},
	}
	cmd := exec.CommandContext(t.Context(), router, "--vllm-pd-disaggregation", "--policy", "round_robin", "--log-level", "warning",
		"--host", "127.0.0.1", "--port", port, "--prometheus-host", "127.0.0.1", "--prometheus-port", freePort(t), "--worker-startup-check-interval", "1",
		"--prefill", d.proxy(t, d.prefill, toPrefill, ""),
		"--decode", d.proxy(t, d.decode[0], toDecode, fromDecode), "--decode", d.proxy(t, d.decode[1], toDecode, fromDecode))
	cmd.Env, cmd.Stdout, cmd.Stderr = append(os.Environ(), "OPENAI_API_KEY=a"), t.Output(), t.Output()
	launch(t, cmd)
	eventually(t, "the router", func() bool {
		status, _ := ask(t, d.url+"/health", "a", "")
		return status == http.StatusOK
	})
	return d
}

// sampled returns the logprobs of a chat's tokens, or nothing if its reply is not whole.
func sampled(t *testing.T, url, topic string, stream bool) (logprobs string) {
	status, reply := ask(t, url+"/v1/chat/completions", "a", fmt.Sprintf(
		`{"model":"m","messages":[{"role":"user","content":%q}],"max_tokens":200,"ignore_eos":true,"seed":1,"logprobs":true,"stream":%t}`, prose(topic), stream))
	if status != http.StatusOK || !strings.Contains(reply, `"length"`) {
		t.Logf("%s: %d %.300s", topic, status, reply)
		return ""
	}
	for line := range strings.Lines(reply) {
		for _, token := range gjson.Get(strings.TrimPrefix(line, "data: "), "choices.0.logprobs.content").Array() {
			logprobs += fmt.Sprint(token.Get("bytes").Raw, token.Get("logprob").Num)
		}
	}
	return logprobs
}

func TestVLLMsRouter(t *testing.T) {
	router := os.Getenv("SHUNT_VLLM_ROUTER")
	if router == "" {
		t.Skip("SHUNT_VLLM_ROUTER does not name the program; `.ci/run router` installs it")
	}
	model := scripted.Folder(t, nil)
	alone := startPeer(t, model)
	same := func(t *testing.T, topic, got string) {
		t.Helper()
		if want := sampled(t, alone.url, topic, false); got != want || want == "" {
			t.Errorf("%s:\n got %.200s\nwant %.200s", topic, got, want)
		}
	}

	t.Run("nothing fails", func(t *testing.T) {
		d := deploy(t, router, model)
		var clients sync.WaitGroup
		for i := range 12 {
			clients.Go(func() { same(t, fmt.Sprint(i), sampled(t, d.url, fmt.Sprint(i), i%3 == 0)) })
		}
		clients.Wait()
		first, second := d.decode[0].transfers("taken"), d.decode[1].transfers("taken")
		if received := d.decode[0].transfers("received") + d.decode[1].transfers("received"); first+second != 12 || first == 0 || second == 0 || received == 0 {
			t.Errorf("the decode servers took over %d and %d prompts, in %d bytes", first, second, received)
		}
		eventually(t, "no cache to be held", func() bool { return d.prefill.transfers("held") == 0 })
	})

	// A stopped prefill server still accepts connections, so a request or a transfer is under way when the victim dies.
	kill := func(p peer) { _ = p.Process.Kill() }
	midway := func(d *deployment, victim peer) {
		_ = d.prefill.Process.Signal(syscall.SIGSTOP)
		time.AfterFunc(time.Second, func() {
			kill(victim)
			_ = d.prefill.Process.Signal(syscall.SIGCONT)
		})
	}
	for _, c := range []struct {
		name, phase      string
		midway, survives bool
		failed           int
	}{
		{"before the request", toPrefill, false, false, 0},
		{"in the request", toPrefill, true, false, 0},
		{"before the transfer", toDecode, false, true, 1},
		{"in the transfer", toDecode, true, true, 1},
		{"in the reply", fromDecode, false, true, 0},
	} {
		act := func(d *deployment, victim peer) {
			if c.midway {
				midway(d, victim)
			} else {
				kill(victim)
			}
		}
		t.Run("the prefill server dies "+c.name, func(t *testing.T) {
			d := deploy(t, router, model)
			d.trap.Store(&trap{c.phase, func(peer) { act(d, d.prefill) }})
			if got := sampled(t, d.url, "first", true); c.survives || got != "" { // without a prefill, it is for the router to say
				same(t, "first", got)
			}
			if failed := d.decode[0].transfers("failed") + d.decode[1].transfers("failed"); failed != c.failed || d.trap.Load() != nil {
				t.Errorf("%d transfers failed, want %d", failed, c.failed)
			}
			for _, decode := range d.decode {
				same(t, "second", sampled(t, decode.url, "second", false))
			}
		})
		if c.phase == toPrefill {
			continue // no decode server has seen the request
		}
		t.Run("a decode server dies "+c.name, func(t *testing.T) {
			d := deploy(t, router, model)
			d.trap.Store(&trap{c.phase, func(at peer) { act(d, at) }})
			if got := sampled(t, d.url, "first", true); got != "" { // the router may have tried again
				same(t, "first", got)
			}
			if d.trap.Load() != nil {
				t.Fatal("nothing was killed")
			}
			eventually(t, "the other decode server to answer", func() bool {
				got := sampled(t, d.url, "second", false)
				if got != "" {
					same(t, "second", got)
				}
				return got != ""
			})
			eventually(t, "no cache to be held", func() bool { return d.prefill.transfers("held") == 0 })
			if expired := d.prefill.transfers("expired"); c.phase == toDecode && expired == 0 {
				t.Error("the cache that nobody fetched has not expired")
			}
		})
	}
}
