package server

import (
	"crypto/tls"
	"io"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/valyala/fasthttp"

	"github.com/shunt/shunt/engine"
	"github.com/shunt/shunt/generate"
	"github.com/shunt/shunt/internal/e2e/scripted"
)

func TestRoutes(t *testing.T) {
	f := listen(t, Config{Version: "v1.2.3"})
	f.do("GET /health", "").expect(t, 503, "loading")
	f.do("GET /metrics", "").expect(t, 200, "go_goroutines")
	if a := f.do(complete, `{"prompt":"x"}`).expect(t, 503, "model_loading"); a.header.Get("Retry-After") == "" {
		t.Error("no Retry-After while loading")
	}

	f.with(scripted.Saying("xy"))
	f.do("GET /health", "").expect(t, 200)
	f.do("HEAD /health", "").expect(t, 200)
	f.do("GET /version", "").expect(t, 200, `{"version":"v1.2.3"}`)
	f.do("GET /v1/models/", "").expect(t, 200, `"id":"tiny"`, `"max_model_len":4096`)
	f.do("GET /v1/models/tiny", "").expect(t, 200, `"object":"model"`)
	f.do("GET /v1/models/a/b", "").expect(t, 404, "model_not_found")
	f.do("POST /tokenize", `{"prompt":"<|im_end|>"}`).expect(t, 200, `"tokens":[2]`)
	f.do("POST /v1/completions/render", `{"prompt":["<|im_end|>",[5,6]]}`).expect(t, 200, `[{"token_ids":[2]},{"token_ids":[5,6]}]`)
	f.do("POST /detokenize", `{"tokens":[2]}`).expect(t, 200, `"prompt":"<|im_end|>"`)
	f.do("GET /tokenizer_info", "").expect(t, 200, `"eos_token":"<|im_end|>"`)
	f.do("POST /chat/completions", "{}").expect(t, 404, "should end in /v1")
	f.do("GET /v1/responses/resp_1", "").expect(t, 404, "not stored")
	f.do("GET /v1/completions", "").expect(t, 405, "takes POST")
	f.do(complete, `{"prompt":"x","n":0,"stream":true}`).expect(t, 400, `"param":"n"`, `"type":"invalid_request_error"`)
	f.do(complete, `{"prompt":"`+strings.Repeat("x", 5000)+`"}`).expect(t, 400, "5000", "4096", "context_length_exceeded")
	f.do(complete, `{"prompt":"x"}`, "Content-Type", "multipart/form-data; boundary=x").expect(t, 200, `"text":"xy"`)
	f.do(complete, `{"prompt":"x","stream":true}`).expect(t, 200, `"text":"y"`, "}\n\ndata: [DONE]\n\n")
	f.do("POST /v1/responses", `{"input":"x","stream":true}`).expect(t, 200, "event: response.completed\ndata: {")

	f.do("GET /metrics", "").expect(t, 200,
		`vllm:num_requests_waiting{model_name="tiny"} 3`, `vllm:num_requests_running{model_name="tiny"} 2`,
		`vllm:kv_cache_usage_perc{model_name="tiny"} 0.25`, `shunt_cached_tokens_total{model_name="tiny"} 7`,
		`shunt_requests_total{route="/v1/completions",status="200"} 2`, `shunt_requests_total{route="other",status="404"} 1`,
		"shunt_time_to_first_token_seconds_count 3", "shunt_time_between_tokens_seconds_count 6",
		`vllm:inter_token_latency_seconds_bucket{model_name="tiny",le="+Inf"} 6`)
}

func TestAliasesAreListed(t *testing.T) {
	model, err := generate.LoadModel(scripted.TextDir)
	if err != nil {
		t.Fatal(err)
	}
	model.Name, model.Aliases = "first", []string{"org/second"}
	f := listen(t, Config{})
	f.Ready(generate.New(model, scripted.Saying("x")), f.madeUpStatus)
	f.do("GET /v1/models", "").expect(t, 200, `"id":"first"`, `"id":"org/second"`)
	f.do("GET /v1/models/org/second", "").expect(t, 200, `"id":"org/second"`)
	f.do(complete, `{"model":"org/second","prompt":"x"}`).expect(t, 200, `"model":"first"`)
}

func TestKeys(t *testing.T) {
	f := listen(t, Config{APIKeys: []string{"first", "second"}, TLS: new(tls.Config)}).with(scripted.Saying("x"))
	for path, r := range f.routes {
		line := r.method + " " + path
		if path == "/health" || path == "/metrics" {
			f.do(line, "").expect(t, 200)
			continue
		}
		for _, header := range []string{"", "Bearer", "Bearer firs", "Bearer first2", "Basic first", "first"} {
			if a := f.do(line, "{}", "Authorization", header).expect(t, 401, codeAt(path, "invalid_api_key", "authentication_error")); strings.Contains(a.body, "tiny") {
				t.Errorf("%s names the model without a key", line)
			}
		}
	}
	f.do("GET /health/../v1/models", "").expect(t, 401)
	f.do("GET /v1/models", "", "Authorization", "Bearer first").expect(t, 200)
	f.do("GET /v1/models", "", "Authorization", "bearer second").expect(t, 200)
}

func TestCompressedBodies(t *testing.T) {
	f := listen(t, Config{}).with(scripted.Saying("xy"))
	swollen := make([]byte, generate.MaxBodyBytes+1)
	for encoding, c := range map[string]struct {
		pack   func(dst, src []byte) []byte
		unpack func(dst, src []byte) ([]byte, error)
	}{
		"gzip": {fasthttp.AppendGzipBytes, fasthttp.AppendGunzipBytes},
		"zstd": {fasthttp.AppendZstdBytes, fasthttp.AppendUnzstdBytes},
	} {
		body := string(c.pack(nil, []byte(`{"prompt":"x","n":128,"logprobs":1}`)))
		a := f.do(complete, body, "Content-Encoding", encoding, "Accept-Encoding", "br, "+encoding).expect(t, 200)
		if text, err := c.unpack(nil, []byte(a.body)); err != nil || a.header.Get("Content-Encoding") != encoding || !strings.Contains(string(text), `"index":127`) {
			t.Errorf("%s: the reply has %v and gave %v", encoding, a.header, err)
		}
		f.do(complete, body[:len(body)-6], "Content-Encoding", encoding).expect(t, 400, "not valid "+encoding)
		f.do(complete, string(c.pack(nil, swollen)), "Content-Encoding", encoding).expect(t, 413, "32 MiB")
	}
	f.do(complete, "x", "Content-Encoding", "br").expect(t, 415)
}

func TestOversizedRequests(t *testing.T) {
	f := listen(t, Config{}).with(scripted.Saying("x"))
	f.do("GET /health", "", "Cookie", strings.Repeat("x", 16<<10)).expect(t, 200)
	f.do("GET /health", "", "Cookie", strings.Repeat("x", maxHeaderBytes)).expect(t, 431, "32 KiB")

	// Many clients read nothing until they have sent everything.
	c := f.dial()
	if _, err := io.WriteString(c, raw(strings.Repeat(" ", generate.MaxBodyBytes+1))); err != nil {
		t.Fatal(err)
	}
	if text, err := io.ReadAll(c); err != nil || !strings.HasPrefix(string(text), "HTTP/1.1 413") {
		t.Errorf("got %q and %v", text, err)
	}
}

func TestFullQueue(t *testing.T) {
	f := listen(t, Config{}).with(&scripted.Engine{Script: func(engine.Request) ([]int32, error) { return nil, engine.ErrQueueFull }})
	a := f.do(complete, `{"prompt":"x","stream":true}`).expect(t, http.StatusTooManyRequests, "rate_limit_error")
	if a.header.Get("Retry-After") == "" {
		t.Error("no Retry-After")
	}
}

func TestPanicFailsOneRequest(t *testing.T) {
	e := scripted.Saying("x")
	e.Logprob = func(int32) float32 { panic("broken") }
	f := listen(t, Config{}).with(e)
	f.do(complete, `{"prompt":"x","logprobs":0}`).expect(t, 500, "broken")
	f.do(complete, `{"prompt":"x","logprobs":0,"stream":true}`).expect(t, 200, `data: {"error":`)
	f.do(complete, `{"prompt":"x"}`).expect(t, 200)
}

func TestQuietRouteRecordsOnlyItsFaults(t *testing.T) {
	f := listen(t, Config{})
	f.do("GET /status", "").expect(t, 503)
	model, err := tiny()
	if err != nil {
		t.Fatal(err)
	}
	var broken atomic.Bool
	f.Ready(generate.New(model, scripted.Saying("x")), func() engine.Status {
		if broken.Swap(false) {
			panic("broken")
		}
		return engine.Status{}
	})
	f.do("GET /status", "").expect(t, 200)
	broken.Store(true)
	f.do("GET /status", "").expect(t, 500, "broken")
	metrics := f.do("GET /metrics", "").expect(t, 200, `route="/status",status="500"} 1`).body
	if log := f.log.String(); strings.Count(log, "route=") != 1 || !strings.Contains(log, "route=/status status=500") || strings.Count(metrics, `route="/status",status=`) != 1 {
		t.Errorf("the log is\n%s\nand the metrics are\n%s", log, metrics)
	}
}

func TestLogHasIDsAndNoText(t *testing.T) {
	f := listen(t, Config{}).with(scripted.Saying("secret"))
	if got := f.do(complete, `{"prompt":"secret"}`, "X-Request-Id", "mine-1").header.Get("X-Request-Id"); got != "mine-1" {
		t.Errorf("the client's id came back as %q", got)
	}
	made := f.do(complete, `{"prompt":"x","n":"secret"}`, "X-Request-Id", `secret" status=1`).expect(t, 400, "secret").header.Get("X-Request-Id")
	f.do("GET /lost?secret", "").expect(t, 404)
	c := f.dial()
	_, _ = io.WriteString(c, "secret\r\n\r\n")
	_, _ = io.ReadAll(c)
	c.Close()
	f.stop()
	log := f.log.String()
	if strings.Contains(log, "secret") || !strings.Contains(log, "id=mine-1 route=/v1/completions status=200") || !strings.Contains(log, "id="+made+" ") {
		t.Errorf("the log is\n%s", log)
	}
}
