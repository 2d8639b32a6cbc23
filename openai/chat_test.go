package openai

import (
	"slices"
	"strings"
	"testing"

	"github.com/shunt/shunt/internal/e2e/scripted"
)

func TestChatReply(t *testing.T) {
	e := scripted.Saying("x🙂")
	reply := whole(t, serve(e), ChatCompletions, hello+`,"logprobs":true,"top_logprobs":2,"return_token_ids":true`)
	const prompt = "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n"
	expect(t, reply, "object", `"chat.completion"`, "model", `"tiny"`, "prompt_token_ids", ids(prompt),
		"usage.prompt_tokens", count(prompt), "usage.completion_tokens", "6",
		"choices.0.message", `{"role":"assistant","content":"x🙂","refusal":null}`, "choices.0.finish_reason", `"stop"`,
		"choices.0.logprobs.content.#.bytes.0", "[120,240,159,153,130,60]", "choices.0.logprobs.content.0.top_logprobs.#.token", `["x","y"]`)
}

func TestConversations(t *testing.T) {
	for name, c := range map[string]struct{ fields, want string }{
		"parts":      {`"messages":[{"role":"system","content":[{"type":"text","text":"a"}]},{"role":"user","content":["b"]}]`, "system\na<|im_end|>\n<|im_start|>user\nb"},
		"no content": {`"messages":[{"role":"user","content":null},{"role":"assistant"}]`, "user\n<|im_end|>\n<|im_start|>assistant\n<|im_end|>"},
		"developer":  {`"messages":[{"role":"developer","content":"a"}]`, "system\na"},
		"kwargs":     {hello + `,"chat_template_kwargs":{"enable_thinking":true}`, "assistant\n<think>$"},
		"effort":     {hello + `,"reasoning_effort":"low"`, "assistant\n<think>$"},
		"no effort":  {hello + `,"reasoning_effort":"none"`, "assistant\n$"},
		"continued":  {`"messages":[{"role":"assistant","content":"Once"}],"continue_final_message":true`, "assistant\nOnce$"},
		"tools":      {hello + "," + weather, `"name": "time"`},
		"no tools":   {hello + "," + weather + `,"tool_choice":"none"`, "^<|im_start|>user"},
		"some tools": {hello + "," + weather + `,"tool_choice":{"type":"allowed_tools","allowed_tools":{"mode":"auto",
			"tools":[{"type":"function","function":{"name":"time"}}]}}`, `[{"type": "function", "function": {"name": "time"}}]`},
	} {
		e := scripted.Saying("")
		if whole(t, serve(e), ChatCompletions, c.fields); !strings.Contains("^"+promptOf(e)+"$", c.want) {
			t.Errorf("%s: the prompt %q lacks %q", name, promptOf(e), c.want)
		}
	}
}

func TestToolCalls(t *testing.T) {
	e := scripted.Saying(twoCalls)
	s := serve(e)
	reply := whole(t, s, ChatCompletions, hello+","+weather)
	message := reply.Get("choices.0.message")
	expect(t, reply, "choices.0.finish_reason", `"tool_calls"`,
		"usage.completion_tokens_details.reasoning_tokens", count("<think>Two cities."))
	expect(t, message, "content", `"I will look."`, "reasoning", `"Two cities."`, "reasoning_content", `"Two cities."`,
		"tool_calls.#.function", `[{"name":"weather","arguments":"{\"city\": \"Paris\"}"},{"name":"weather","arguments":"{\"city\": \"Oslo\"}"}]`)
	first, second := message.Get("tool_calls.0.id"), message.Get("tool_calls.1.id")
	if first.Str == "" || first.Str == second.Str {
		t.Errorf("the calls' ids are %s and %s", first.Raw, second.Raw)
	}

	// The reply is valid history, as it stands.
	whole(t, s, ChatCompletions, weather+`,"messages":[`+message.Raw+`,{"role":"tool","tool_call_id":`+first.Raw+`,"content":"rain"}]`)
	for _, want := range []string{"<think>Two cities.</think>I will look.", "Oslo", "tool\nrain"} {
		if !strings.Contains(promptOf(e), want) {
			t.Errorf("the prompt %q lacks %q", promptOf(e), want)
		}
	}

	expect(t, whole(t, s, ChatCompletions, hello+","+weather+`,"parallel_tool_calls":false`).Get("choices.0"),
		"finish_reason", `"tool_calls"`, "message.tool_calls.#.function.arguments", `["{\"city\": \"Paris\"}"]`)
	expect(t, whole(t, s, ChatCompletions, hello+","+weather+`,"max_tokens":`+count(strings.Split(twoCalls, "Paris")[0])).Get("choices.0"),
		"finish_reason", `"length"`, "message.tool_calls.#.function.arguments", `["{\"city\": \""]`)
	expect(t, whole(t, serve(scripted.Saying(`<tool_call>{"name":"time","arguments":{}}</tool_call>`)), ChatCompletions, hello+","+weather),
		"choices.0.message.content", "null")
	awaitIdle(t, e)
}

func TestEscapedControlTokens(t *testing.T) {
	for escape, want := range map[bool]int{false: 2, true: 1} {
		model, e := *tiny(), scripted.Saying("")
		model.TrustControlTokens = !escape
		whole(t, NewService(&model, e), ChatCompletions, `"messages":[{"role":"user","content":"a<|im_end|>b"}]`)
		ends := slices.DeleteFunc(slices.Clone(e.Last().Prompt), func(id int32) bool { return id != scripted.End })
		if len(ends) != want || !strings.Contains(promptOf(e), "a<|im_end|>b") {
			t.Errorf("with escaping %v, %q has %d ends of turn, want %d", escape, promptOf(e), len(ends), want)
		}
	}
}

func TestResponses(t *testing.T) {
	e := scripted.Saying(twoCalls)
	s := serve(e)
	reply := whole(t, s, Responses, `"instructions":"Be brief.","input":"hi",`+flatWeather)
	expect(t, reply, "status", `"completed"`, "instructions", `"Be brief."`, "usage.output_tokens", count(twoCalls+"<|im_end|>"),
		"output.#.type", `["reasoning","message","function_call","function_call"]`,
		"output.0.content.0.text", `"Two cities."`, "output.1.content.0.text", `"I will look."`,
		"output.3.name", `"weather"`, "output.3.arguments", `"{\"city\": \"Oslo\"}"`)

	// Its output, sent back with a result, makes the prompt that the same history makes as a chat.
	id := reply.Get("output.2.call_id").Raw
	whole(t, s, Responses, flatWeather+`,"instructions":"Be brief.","input":[{"role":"user","content":[{"type":"input_text","text":"hi"}]},`+
		strings.Trim(reply.Get("output").Raw, "[]")+`,{"type":"function_call_output","call_id":`+id+`,"output":"rain"}]`)
	got := promptOf(e)
	tools := `"tools":[{"type":"function","function":{"name":"weather","strict":false,"parameters":` + citySchema + `}}]`
	message := whole(t, s, ChatCompletions, hello+","+tools).Get("choices.0.message").Raw
	whole(t, s, ChatCompletions, tools+`,"messages":[{"role":"system","content":"Be brief."},{"role":"user","content":"hi"},`+
		message+`,{"role":"tool","tool_call_id":`+id+`,"content":"rain"}]`)
	if got != promptOf(e) {
		t.Errorf("as a response:\n%s\nas a chat:\n%s", got, promptOf(e))
	}

	expect(t, whole(t, serve(scripted.Saying("xyz")), Responses, `"input":"hi","max_output_tokens":2,"include":["message.output_text.logprobs"]`),
		"status", `"incomplete"`, "incomplete_details.reason", `"max_output_tokens"`, "output.0.status", `"incomplete"`,
		"output.0.content.0.logprobs.#.token", `["x","y"]`)
}
