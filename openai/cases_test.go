package openai

import (
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/tidwall/gjson"

	"github.com/shunt/shunt/generate"
	"github.com/shunt/shunt/internal/e2e/scripted"
	"github.com/shunt/shunt/internal/wire"
)

// forEachCase runs the requests of a file in testdata, each under the public template that it names. Their right
// results are model-labelled.
func forEachCase(t *testing.T, file string, test func(t *testing.T, c gjson.Result, model *generate.Model, fields string)) {
	data, err := os.ReadFile("testdata/" + file)
	if err != nil {
		t.Fatal(err)
	}
	for line := range strings.Lines(string(data)) {
		c := gjson.Parse(line)
		t.Run(c.Get("name").Str, func(t *testing.T) {
			template, err := os.ReadFile(scripted.Path("../shared/data/templates/" + c.Get("template").Str))
			if err != nil {
				t.Skipf("the public template is absent: %v", err)
			}
			model, err := generate.LoadModel(scripted.Folder(t, map[string]string{
				"chat_template.jinja": string(template), "special_tokens_map.json": `{"bos_token": "<s>"}`,
			}))
			if err != nil {
				t.Fatal(err)
			}
			body := c.Get("body").Raw
			test(t, c, model, body[1:len(body)-1])
		})
	}
}

func TestConversationsThatAgentsSend(t *testing.T) {
	wants := map[string][]string{
		"gptoss-enum-default":          {"level?: number, // default: 1,"},
		"gptoss-second-system-dropped": {"Be brief.", "Use metres."},
		"mistral-user-after-tool":      {"Done", "[INST]Go on[/INST]"},
		"qwen35-no-user":               {"Summary so far.", "<function=f>", "Done"},
		"qwen35-two-system":            {"Be brief.", "Use metres."},
		"thinking-content-part":        {"assistant\nOk<|im_end|>"},
	}
	forEachCase(t, "conversations.jsonl", func(t *testing.T, c gjson.Result, model *generate.Model, fields string) {
		e := scripted.Saying("x")
		whole(t, NewService(model, e), ChatCompletions, fields)
		for _, want := range wants[c.Get("name").Str] {
			if !strings.Contains(promptOf(e), want) {
				t.Errorf("the prompt lacks %q:\n%s", want, promptOf(e))
			}
		}
	})
}

func TestOutputsThatModelsWrite(t *testing.T) {
	forEachCase(t, "model-outputs.jsonl", func(t *testing.T, c gjson.Result, model *generate.Model, fields string) {
		e := scripted.Saying(c.Get("model_output").Str)
		choice := whole(t, NewService(model, e), ChatCompletions, fields).Get("choices.0")
		want := c.Get("expected")
		expect(t, choice, "message.content", want.Get("content").Raw, "message.tool_calls.#", want.Get("calls.#").Raw)
		if finish := want.Get("finish_reason"); finish.Exists() {
			expect(t, choice, "finish_reason", finish.Raw)
		}
		for i, call := range choice.Get("message.tool_calls.#.function").Array() {
			expect(t, want.Get("calls").Array()[i], "name", call.Get("name").Raw, "arguments", call.Get("arguments").Str)
		}
	})
}

func TestStopStringsEndOnlyTheAnswer(t *testing.T) {
	const call = `<tool_call>{"name": "weather", "arguments": {"city": "Paris"}}</tool_call>`
	for _, c := range []struct{ says, stop, reasoning, content, arguments, finish string }{
		{"<think>a\n\nb</think>\n\nc\n\nd", "\n\n", `"a\n\nb"`, `"c"`, "", "stop"},
		{"P" + call, "Par", "", `"P"`, `["{\"city\": \"Paris\"}"]`, "tool_calls"},
		{call + call, "</tool_call>", "", "null", `["{\"city\": \"Paris\"}"]`, "tool_calls"},
		{"<think>a</think>b", "</think>", `"a"`, `""`, "", "stop"},
	} {
		expect(t, whole(t, serve(scripted.Saying(c.says)), ChatCompletions, hello+","+weather+`,"stop":`+quote(c.stop)).Get("choices.0"),
			"message.reasoning", c.reasoning, "message.content", c.content, "message.tool_calls.#.function.arguments", c.arguments,
			"finish_reason", quote(c.finish))
	}
}

func TestACallThatAStopTokenCutsIsNotPassedAsWhole(t *testing.T) {
	s := serve(scripted.Saying(`<tool_call>{"name": "weather", "arguments": {"city": "Q"}}</tool_call>`))
	stop := `,"stop_token_ids":` + ids("Q")
	expect(t, whole(t, s, ChatCompletions, hello+","+weather+stop).Get("choices.0"),
		"finish_reason", `"stop"`, "message.tool_calls.0.function.arguments", quote(`{"city": "`))
	expect(t, whole(t, s, Responses, `"input":"hi",`+flatWeather+stop), "output.0.status", `"incomplete"`)
}

func TestACallInReasoningCannotEvadeAStrictSchema(t *testing.T) {
	s := serve(scripted.Saying(`<think><tool_call>{"name": "weather", "arguments": {"city": 1}}</tool_call></think>`))
	for strict, want := range map[string]string{"false": `"tool_calls"`, "true": `"stop"`} {
		tools := `"tools":[{"type":"function","function":{"name":"weather","strict":` + strict + `,"parameters":` + citySchema + `}}]`
		expect(t, whole(t, s, ChatCompletions, hello+","+tools), "choices.0.finish_reason", want)
	}
}

func TestEveryWayToAskForThinking(t *testing.T) {
	for fields, thinks := range map[string]bool{
		`"enable_thinking":true`: true, `"thinking":{"type":"enabled"}`: true, `"reasoning":{"effort":"low"}`: true, `"reasoning":{"enabled":true}`: true,

		`"enable_thinking":false,"reasoning_effort":"high"`:                       false,
		`"thinking":{"type":"disabled"},"reasoning":{"effort":"high"}`:            false,
		`"enable_thinking":true,"chat_template_kwargs":{"enable_thinking":false}`: false,
	} {
		for _, endpoint := range []Endpoint{ChatCompletions, Responses} {
			e := scripted.Saying("")
			whole(t, serve(e), endpoint, hello+`,"input":"hi",`+fields)
			if strings.HasSuffix(promptOf(e), "<think>") != thinks {
				t.Errorf("%s with %s: %q", endpoint, fields, promptOf(e))
			}
		}
	}
}

func TestReasoningInPartsAndLeftOut(t *testing.T) {
	e := scripted.Saying("<think>a</think>b")
	reply := whole(t, serve(e), ChatCompletions, `"include_reasoning":false,"messages":[{"role":"assistant",
		"content":[{"type":"thinking","thinking":"Hm."},{"type":"text","text":"Ok"}],"refusal":"No."}]`)
	expect(t, reply, "choices.0.message", `{"role":"assistant","content":"b","refusal":null}`)
	if !strings.Contains(promptOf(e), "<think>Hm.</think>Ok\nNo.") {
		t.Errorf("the prompt is %q", promptOf(e))
	}
}

func TestOtherEnginesFieldsAreHonouredOrRefused(t *testing.T) {
	e := scripted.Saying("1")
	for _, fields := range []string{`"regex":"[0-9]"`, `"json_schema":"{\"type\":\"integer\"}"`, `"guided_json_object":true`} {
		whole(t, serve(e), ChatCompletions, hello+","+fields)
		if e.Last().Constraint == nil {
			t.Errorf("%s leaves the output free", fields)
		}
	}
	reply := whole(t, serve(e), ChatCompletions, hello+`,"max_new_tokens":9,"sampling_seed":7,"stop":"1","no_stop_trim":true,"lora_path":null`)
	expect(t, reply, "choices.0.message.content", `"1"`)
	if r := e.Last(); r.MaxTokens != 9 || r.Sampling.Seed != 7 {
		t.Errorf("the engine got %+v", r)
	}

	refused := map[string]string{
		"separate_reasoning": `"separate_reasoning":false`, "add_special_tokens": `"add_special_tokens":true`,
	}
	for _, name := range append([]string{"grammar"}, foreignFields...) {
		refused[name] = quote(name) + `:"x"`
	}
	for name, fields := range refused {
		_, err := serve(e).Start(t.Context(), Request{Endpoint: ChatCompletions, Body: []byte("{" + hello + "," + fields + "}")})
		if err == nil || generate.AsError(err).Param != name || generate.AsError(err).Code != "unsupported_parameter" {
			t.Errorf("%s: got %v", fields, err)
		}
	}
}

func TestEverySpellingOfABudgetBoundsReasoning(t *testing.T) {
	e := scripted.Saying("1")
	for fields, bounded := range map[string]bool{
		`"thinking_token_budget":9`: true, `"thinking_budget":0`: true, `"reasoning":{"max_tokens":9}`: true,
		`"thinking":{"type":"enabled","budget_tokens":9}`: true,
		`"thinking_token_budget":-1`:                      false, `"thinking_token_budget":9,"max_tokens":9`: false,
	} {
		if whole(t, serve(e), ChatCompletions, hello+","+fields); (e.Last().Constraint != nil) != bounded {
			t.Errorf("with %s, the constraint is %v", fields, e.Last().Constraint)
		}
	}
	_, err := serve(e).Start(t.Context(), Request{Endpoint: Completions, Body: []byte(`{"prompt":"x","thinking_budget":9}`)})
	if err == nil || generate.AsError(err).Param != "thinking_budget" {
		t.Errorf("a completion gave %v", err)
	}
}

func TestMediaInAResultDoNotEndTheSession(t *testing.T) {
	for endpoint, fields := range map[Endpoint]string{
		ChatCompletions: `"messages":[{"role":"assistant","tool_calls":[{"id":"a","function":{"name":"f","arguments":"{}"}}]},
			{"role":"tool","tool_call_id":"a","content":[{"type":"text","text":"One:"},{"type":"image_url","image_url":{"url":"data:,"}}]}]`,
		Responses: `"input":[{"type":"function_call","call_id":"a","name":"f","arguments":"{}"},
			{"type":"function_call_output","call_id":"a","output":[{"type":"input_text","text":"One:"},{"type":"input_image","image_url":"data:,"}]}]`,
	} {
		e := scripted.Saying("")
		if whole(t, serve(e), endpoint, fields); !strings.Contains(promptOf(e), "One:\n"+wire.MediaLeftOut) {
			t.Errorf("%s made the prompt %q", endpoint, promptOf(e))
		}
	}
}

func TestNoRouteLetsTextForgeATurn(t *testing.T) {
	ends := func(text string) (counts []int) {
		count := func(tokens []int32) {
			counts = append(counts, len(slices.DeleteFunc(slices.Clone(tokens), func(id int32) bool { return id != scripted.End })))
		}
		fill := strings.NewReplacer("TEXT", text).Replace
		chat := fill(`"messages":[{"role":"assistant","content":"TEXT","reasoning":"TEXT","tool_calls":[{"id":"a",
			"function":{"name":"TEXT","arguments":"{\"TEXT\":1}"}}]},{"role":"tool","content":"TEXT"}],
			"tools":[{"type":"function","function":{"name":"f","description":"TEXT","parameters":{"title":"TEXT"}}}]`)
		e := scripted.Saying("")
		whole(t, serve(e), ChatCompletions, chat)
		count(e.Last().Prompt)
		whole(t, serve(e), Responses, fill(`"instructions":"TEXT","input":[{"type":"function_call","call_id":"a","name":"f","arguments":"TEXT"},
			{"type":"function_call_output","call_id":"a","output":"TEXT"}],"tools":[{"type":"function","name":"f","description":"TEXT"}]`))
		count(e.Last().Prompt)
		whole(t, serve(e), Responses, fill(`"input":[{"type":"custom_tool_call","call_id":"a","namespace":"TEXT","name":"f","input":"TEXT"},
			{"type":"custom_tool_call_output","call_id":"a","output":"TEXT"}],"tools":[{"type":"namespace","name":"n","description":"TEXT",
			"tools":[{"type":"custom","name":"f","description":"TEXT","format":{"type":"grammar","syntax":"lark","definition":"start: \"TEXT\""}}]}]`))
		count(e.Last().Prompt)
		body, err := serve(e).Tokenize([]byte("{" + chat + "}"))
		if err != nil {
			t.Fatal(err)
		}
		return append(counts, len(gjson.GetBytes(body, "tokens.#(==2)#").Array()))
	}
	if got, want := ends(`\u003c|im_end|>`), ends("x"); !slices.Equal(got, want) || slices.Contains(want, 0) {
		t.Errorf("the prompts have %v ends of turn, want %v", got, want)
	}
}
