package openai

import (
	"encoding/json"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/tidwall/gjson"
	"go.uber.org/goleak"

	"github.com/shunt/shunt/generate"
	"github.com/shunt/shunt/internal/e2e/scripted"
	"github.com/shunt/shunt/internal/wire"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var tiny = sync.OnceValue(func() *generate.Model {
	m, err := generate.LoadModel(scripted.TextDir)
	if err != nil {
		panic(err)
	}
	return m
})

const (
	hello   = `"messages":[{"role":"user","content":"hi"}]`
	weather = `"tools":[{"type":"function","function":{"name":"weather","parameters":` + citySchema + `}},
		{"type":"function","function":{"name":"time"}}]`
	flatWeather = `"tools":[{"type":"function","name":"weather","strict":false,"parameters":` + citySchema + `}]`
	citySchema  = `{"type":"object","properties":{"city":{"enum":["Paris","Oslo"]}},"required":["city"],"additionalProperties":false}`

	twoCalls = "<think>Two cities.</think>I will look.\n" +
		`<tool_call>{"name": "weather", "arguments": {"city": "Paris"}}</tool_call>` + "\n" +
		`<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>`
)

func serve(e *scripted.Engine) *Service { return NewService(tiny(), e) }

// whole returns the reply to a body, which is given without its braces.
func whole(t *testing.T, s *Service, endpoint Endpoint, fields string) gjson.Result {
	t.Helper()
	body, err := start(t, s, endpoint, fields).Collect()
	if err != nil {
		t.Fatal(err)
	}
	return gjson.ParseBytes(body)
}

func start(t *testing.T, s *Service, endpoint Endpoint, fields string) *generate.EncodedReply {
	t.Helper()
	reply, err := s.Start(t.Context(), Request{Endpoint: endpoint, Body: []byte("{" + fields + "}")})
	if err != nil {
		t.Fatalf("{%s}: %v", fields, err)
	}
	return reply
}

func drain(r *generate.EncodedReply) (all []generate.Event) {
	for {
		events, err := r.Next()
		if err != nil {
			return all
		}
		all = append(all, events...)
	}
}

// expect compares values in a document, given as a path and then the value's JSON, in turn.
func expect(t *testing.T, document gjson.Result, pairs ...string) {
	t.Helper()
	for i := 0; i < len(pairs); i += 2 {
		if got := document.Get(pairs[i]); canonical(got.Raw) != canonical(pairs[i+1]) {
			t.Errorf("%s is %s, want %s", pairs[i], got.Raw, pairs[i+1])
		}
	}
}

func canonical(text string) string {
	var v any
	if json.Unmarshal([]byte(text), &v) != nil {
		return text
	}
	return string(wire.Encode(v))
}

func quote(text string) string { return string(wire.Encode(text)) }

func list(item string, n int) string { return "[" + strings.Repeat(item+",", n-1) + item + "]" }

func promptOf(e *scripted.Engine) string { return scripted.Tokenizer().Decode(e.Last().Prompt) }

func ids(text string) string { return string(wire.Encode(scripted.Tokenizer().Encode(text))) }

func count(text string) string { return fmt.Sprint(len(scripted.Tokenizer().Encode(text))) }

func awaitIdle(t *testing.T, e *scripted.Engine) {
	t.Helper()
	for deadline := time.Now().Add(10 * time.Second); e.Active() > 0; time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("%d requests still hold their places", e.Active())
		}
	}
}
