package openai

import (
	"net/http"
	"strconv"
	"strings"
	"testing"

	"github.com/shunt/shunt/generate"
	"github.com/shunt/shunt/internal/e2e/scripted"
)

// numbered joins n copies of a text, in each of which N is its number.
func numbered(text string, n int) string {
	items := make([]string, n)
	for i := range items {
		items[i] = strings.ReplaceAll(text, "N", strconv.Itoa(i))
	}
	return strings.Join(items, ",")
}

// The figures are those of docs/api.md and docs/agents.md, each passed by one. TestRefusals has the limits that take small bodies.
func TestStatedLimits(t *testing.T) {
	limits := scripted.Limits
	limits.Vocab, limits.MaxModelLen, limits.SparseLayers, limits.TopK = 1<<19, 1<<22, 64, 8
	s := NewService(tiny(), limited{scripted.Saying("x"), limits})
	text := func(bytes int) string { return `"` + strings.Repeat("x", bytes) + `"` }
	const call, tool = `{"id":"c","function":{"name":"f","arguments":"{}"}}`, `{"function":{"name":"fN"}}`
	for _, c := range []refusal{
		{Completions, `"prompt":` + list("5", 1<<18+1) + `,"n":128`, "n", "limit is 33554432"},
		{Completions, `"prompt":[` + list("5", 1<<22) + `,[5]]`, "prompt", "more than 4194304 tokens in all"},
		{Completions, `"prompt":` + list("5", 1<<17+1) + `,"return_routed_experts":true`, "return_routed_experts", "limit is 67108864"},
		{Completions, `"prompt":"x","n":128,"logit_bias":{` + numbered(`"N":1`, 1<<15+1) + "}", "logit_bias", "more than 4194304"},
		{Completions, `"prompt":"x","logit_bias":{` + numbered(`"N":1`, 1<<18+1) + "}", "logit_bias", "more than 262144"},
		{Completions, `"prompt":"x","allowed_token_ids":` + list("5", 1<<18+1), "allowed_token_ids", "more than 262144"},
		{Completions, `"prompt":"x","stop_token_ids":` + list("5", 1025), "stop_token_ids", "more than 1024"},
		{Completions, `"prompt":"x","stop":` + text(1025), "stop", "limit is 1024"},
		{Completions, `"prompt":"x","bad_words":` + list(`"a"`, 1025), "bad_words", "more than 1024"},
		{Completions, `"prompt":"x","bad_words":[` + text(1025) + "]", "bad_words", "limit is 1024"},
		{Completions, `"prompt":"x","cache_salt":` + text(1025), "cache_salt", "limit is 1024"},
		{ChatCompletions, `"messages":` + list(`{"role":"user","content":""}`, 32769), "messages", "more than 32768"},
		{ChatCompletions, `"messages":[{"role":"user","content":` + list(`{"type":"text","text":""}`, 32769) + "}]", "messages[0].content", "more than 32768"},
		{ChatCompletions, `"messages":[{"role":"assistant","tool_calls":` + list(call, 1025) + "}]", "messages[0].tool_calls", "more than 1024"},
		{ChatCompletions, hello + `,"tools":[` + numbered(tool, 1025) + "]", "tools", "more than 1024"},
		{ChatCompletions, hello + `,"tools":[{"function":{"name":"f","description":` + text(4<<20) + "}}]", "tools", "limit is 4194304"},
		{ChatCompletions, hello + `,"chat_template_kwargs":{"a":` + text(4<<20) + "}", "chat_template_kwargs", "limit is 4194304"},
		{Responses, `"input":` + list(`{"role":"user","content":""}`, 32769), "input", "more than 32768"},
		{Responses, `"input":"x","tools":[` + numbered(`{"name":"fN"}`, 1025) + "]", "tools", "more than 1024"},
	} {
		_, err := tryStart(t, s, c.endpoint, c.body)
		if err == nil {
			t.Fatalf("%.80s was taken", c.body)
		} else if e := generate.AsError(err); e.Status != http.StatusBadRequest || e.Param != c.param || !strings.Contains(e.Message, c.says) {
			t.Errorf("%.80s gave %+v, want 400 for %q with %q", c.body, *e, c.param, c.says)
		}
	}
}

func TestLimitsOfDetokenize(t *testing.T) {
	longest := strconv.Itoa(scripted.End) // <|im_end|>
	for says, tokens := range map[string]string{"more than 4194304": list("5", 1<<22+1), "more than 32 MiB": list(longest, 1<<22)} {
		if _, err := serve(scripted.Saying("")).Detokenize([]byte(`{"tokens":` + tokens + "}")); err == nil || !strings.Contains(err.Error(), says) {
			t.Errorf("got %v, want %q", err, says)
		}
	}
}
