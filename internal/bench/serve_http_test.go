package bench

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/tidwall/gjson"
)

var smallLoad = Load{Concurrency: 3, Requests: 7, PromptLen: 5, OutputLen: 10, Vocab: 100, Timeout: time.Minute}

func expectError(t *testing.T, err error, says string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), says) {
		t.Errorf("got the error %v, want one that says %q", err, says)
	}
}

func TestServeCountsShuntsTokens(t *testing.T) {
	for _, c := range []struct {
		name, dir     string
		group, events int
	}{
		{"text", withWords(t), 1, 10}, {"grouped text", withWords(t), 4, 3}, {"ids", t.TempDir(), 1, 10}, {"grouped ids", t.TempDir(), 4, 3},
	} {
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			r, err := Serve(t.Context(), Server{URL: serve(t, c.dir, instantEngine{c.group}, "key"), APIKey: "key"}, smallLoad)
			if err != nil || r.Err() != nil || r.Model != "tiny" || r.OutputTokens != 70 || r.Events != 7*c.events || r.Short != 0 {
				t.Errorf("got %+v, %v", r, err)
			}
		})
	}
}

func TestServeExplainsARefusal(t *testing.T) {
	url, wide := serve(t, t.TempDir(), instantEngine{1}, "key"), smallLoad
	_, err := Serve(t.Context(), Server{URL: url, APIKey: "other"}, smallLoad)
	expectError(t, err, "status 401")
	wide.Vocab = 1 << 24
	_, err = Serve(t.Context(), Server{URL: url, APIKey: "key"}, wide)
	expectError(t, err, "the vocabulary runs from 0 to 999")
}

func TestServeSendsWhatWasAsked(t *testing.T) {
	mock := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		got := gjson.GetBytes(body, "[model,prompt.#,max_tokens,ignore_eos,stream,stream_options.include_usage]").Raw
		if r.URL.Path != "/api/v1/completions" || got != `["named",5,1,true,true,true]` {
			t.Errorf("%s got %s", r.URL, body)
		}
		fmt.Fprint(w, `data: {"choices":[{"text":"a","finish_reason":"length"}]}`)
	}))
	defer mock.Close()
	load := smallLoad
	load.OutputLen = 1
	if r, err := Serve(t.Context(), Server{URL: mock.URL + "/api/v1", Model: "named"}, load); err != nil || r.OutputTokens != 7 {
		t.Errorf("got %+v, %v", r, err)
	}
}

func TestAPIRoot(t *testing.T) {
	for given, want := range map[string]string{
		"http://h:1": "http://h:1/v1", "http://h/": "http://h/v1", "https://h/a/v1/": "https://h/a/v1",
		"http://h/v1/completions": "http://h/v1", "http://h/completions": "http://h",
		"": "", "h:8000": "", "ftp://h": "", "http://:8000": "", "http://h/v1/chat/completions": "",
	} {
		if got, err := apiRoot(given); (err != nil) != (want == "") || err == nil && got.String() != want {
			t.Errorf("%q gave %v and %v, want %q", given, got, err, want)
		}
	}
}

func TestReadEvents(t *testing.T) {
	const (
		word    = `data: {"choices":[{"text":"a","token_ids":null,"finish_reason":null}],"usage":null,"error":null}` + "\n\n"
		silent  = `data:{"choices":[{"text":""}]}` + "\r\n\r\n"
		three   = `data: {"choices":[{"text":"","token_ids":[1,2,3]}]}` + "\n\n"
		none    = `data: {"choices":[{"text":"","token_ids":[]}]}` + "\n\n"
		closing = `data: {"choices":[{"text":"","finish_reason":"length"}]}` + "\n\n"
		usage   = `data: {"choices":[],"usage":{"completion_tokens":9}}` + "\n\n"
		done    = "data: [DONE]\n\n"
	)
	for _, c := range []struct {
		name, stream   string
		tokens, events int
		says           string
	}{
		{name: "an event a token", stream: ": ping\n\n" + word + silent + word + closing + done, tokens: 3, events: 3},
		{name: "ids", stream: none + three + three + done, tokens: 6, events: 2},
		{name: "usage has the last word", stream: word + word + usage + done, tokens: 9, events: 2},
		{name: "one token with no text", stream: closing, tokens: 1, events: 1},
		{name: "a long line", stream: strings.Replace(word, `"a"`, `"`+strings.Repeat("a", 1<<17)+`"`, 1) + done, tokens: 1, events: 1},
		{name: "cut short", stream: word, says: "not a whole stream"},
		{name: "not streamed", stream: `{"choices":[{"text":"a"}]}`, says: "not a whole stream"},
		{name: "failed", stream: word + `data: {"error":{"message":"lost\u001b"}}` + "\n\n" + done, says: `"lost\x1b"`},
	} {
		events := 0
		tokens, err := readEvents(strings.NewReader(c.stream), func() { events++ })
		if c.says != "" {
			expectError(t, err, c.says)
		} else if err != nil || tokens != c.tokens || events != c.events {
			t.Errorf("%s: got %d tokens in %d events and %v", c.name, tokens, events, err)
		}
	}
}

// BenchmarkReadEvents is what one core of the load generator can parse.
func BenchmarkReadEvents(b *testing.B) {
	const event = `data: {"id":"cmpl-ABCDEFGHIJKLMNOPQRSTUVWXYZ","object":"text_completion","created":1798209752,"model":"tiny",` +
		`"choices":[{"index":0,"text":" word","logprobs":null,"finish_reason":null}]}` + "\n\n"
	stream, events := strings.Repeat(event, 256)+"data: [DONE]\n\n", 0
	for b.Loop() {
		if _, err := readEvents(strings.NewReader(stream), func() { events++ }); err != nil {
			b.Fatal(err)
		}
	}
	b.ReportMetric(float64(events)/b.Elapsed().Seconds(), "events/s")
}
