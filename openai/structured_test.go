package openai

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/tidwall/gjson"

	"github.com/shunt/shunt/chat"
	"github.com/shunt/shunt/cpu"
	"github.com/shunt/shunt/engine"
	"github.com/shunt/shunt/generate"
	"github.com/shunt/shunt/internal/e2e/scripted"
	"github.com/shunt/shunt/internal/wire"
	"github.com/shunt/shunt/ops"
)

// babbler draws at random from what a request's constraint allows, so whatever sense it makes is the grammar's doing.
// Where nearly anything is allowed it takes itself to be reasoning, and ends that with the marker.
func babbler(marker string) *scripted.Engine {
	return &scripted.Engine{Script: func(r engine.Request) ([]int32, error) {
		var output, planned []int32
		random, mask := rand.New(rand.NewPCG(r.Sampling.Seed, 0)), make([]uint32, ops.MaskWords(scripted.Limits.Vocab))
		for len(output) < r.MaxTokens && !slices.Contains(output, scripted.End) {
			r.Constraint.Mask(mask)
			var allowed []int32
			for id := range int32(scripted.Limits.Vocab) {
				if mask[id/32]>>(id%32)&1 != 0 {
					allowed = append(allowed, id)
				}
			}
			if len(planned) == 0 && mask[0]&1 != 0 { // a special token
				planned = scripted.Tokenizer().Encode("Hm." + marker)
			} else if len(planned) == 0 {
				planned = []int32{allowed[random.IntN(len(allowed))]}
			}
			if err := r.Constraint.Accept(planned[0]); err != nil {
				return nil, err
			}
			output, planned = append(output, planned[0]), planned[1:]
		}
		return output, nil
	}}
}

const city = `\{\s*"city": ?"(Paris|Oslo)"\s*\}`

func TestStructuredOutput(t *testing.T) {
	s := serve(babbler("</think>"))
	const sums = `root ::= root "+" [1-3] | [1-3]`
	const content = "choices.#.message.content"
	for _, c := range []struct {
		endpoint           Endpoint
		fields, path, want string
	}{
		{ChatCompletions, `"response_format":{"type":"json_schema","json_schema":{"name":"c","schema":` + citySchema + `}}`, content, city},
		{ChatCompletions, `"guided_json":` + quote(citySchema), content, city},
		{ChatCompletions, `"structured_outputs":{"choice":["yes","no 🙂"]},"ignore_eos":true`, content, `yes|no 🙂`},
		{ChatCompletions, `"guided_choice":["yes","no"],"reasoning_effort":"low"`, content, `yes|no`},
		{ChatCompletions, `"response_format":{"type":"json_object"}`, content, `(?s)\{.*\}`},
		{ChatCompletions, `"guided_grammar":` + quote(sums), content, `[1-3](\+[1-3])*`},
		{ChatCompletions, `"structured_outputs":{"grammar":` + quote(`start: "a"~2 /[b-d]/`) + `}`, content, `aa[b-d]`},
		{Completions, `"prompt":"x","ebnf":` + quote(sums), "choices.#.text", `[1-3](\+[1-3])*`},
		{Completions, `"prompt":"x","structured_outputs":{"regex":"[0-9]{3}-[a-c]"}`, "choices.#.text", `[0-9]{3}-[a-c]`},
		{Responses, `"n":1,"input":"x","text":{"format":{"type":"json_schema","name":"c","schema":` + citySchema + `}}`, `output.#(type=="message")#.content.0.text`, city},
	} {
		reply := whole(t, s, c.endpoint, hello+`,"seed":1,"n":6,`+c.fields)
		matchAll(t, c.fields, reply.Get(c.path), c.want)
		if strings.Contains(c.fields, "effort") && len(reply.Get("choices.#.message.reasoning").Array()) == 0 {
			t.Errorf("no choice reasoned before its answer: %s", reply.Raw)
		}
	}
}

func matchAll(t *testing.T, what string, values gjson.Result, pattern string) {
	t.Helper()
	if len(values.Array()) == 0 {
		t.Errorf("%s: nothing to match %s", what, pattern)
	}
	for _, value := range values.Array() {
		if !regexp.MustCompile(`^(?:` + pattern + `)$`).MatchString(value.Str) {
			t.Errorf("%s: %q does not match %s", what, value.Str, pattern)
		}
	}
}

const (
	strictTools = `"tools":[{"function":{"name":"weather","strict":true,"parameters":` + citySchema + `}},{"function":{"name":"time","strict":true}}]`
	oneCall     = `(weather` + city + `|time\{\}) `
)

// checkCalls holds each choice's content, followed by its calls, to a pattern.
func checkCalls(t *testing.T, s *Service, fields, want string) {
	t.Helper()
	var got []string
	for _, choice := range whole(t, s, ChatCompletions, hello+`,"seed":1,"n":4,`+fields).Get("choices").Array() {
		text, finish := choice.Get("message.content").Str, `"stop"`
		for _, f := range choice.Get("message.tool_calls.#.function").Array() {
			text, finish = text+f.Get("name").Str+f.Get("arguments").Str+" ", `"tool_calls"`
		}
		expect(t, choice, "finish_reason", finish)
		got = append(got, text)
	}
	matchAll(t, fields, gjson.ParseBytes(wire.Encode(got)), want)
}

// checkHeldCalls takes a model, and the text with which it ends its reasoning.
func checkHeldCalls(t *testing.T, model *generate.Model, marker string) {
	for fields, want := range map[string]string{
		weather + `,"tool_choice":"required"`:                                        `(` + oneCall + `)+`,
		weather + `,"tool_choice":"required","parallel_tool_calls":false`:            oneCall,
		weather + `,"tool_choice":{"type":"function","function":{"name":"weather"}}`: `weather` + city + ` `,
		strictTools + `,"guided_choice":["yes"]`:                                     `yes|(` + oneCall + `)+`,
	} {
		checkCalls(t, NewService(model, babbler(marker)), fields, want)
	}
	markers := model.Template().NewParser(chat.Conversation{Tools: []json.RawMessage{nil}}, "").Syntax().CallMarkers
	if len(markers) == 0 {
		t.Error("nothing begins a call")
	}
	for begin := range markers {
		checkCalls(t, NewService(model, babbler(marker+begin)), strictTools, `(Hm\.(</(mm:)?think>)?)?(`+oneCall+`)+`)
	}
}

func TestHeldCalls(t *testing.T) { checkHeldCalls(t, tiny(), "</think>") }

// What the grammar makes the model write must be what the parser reads, in each family's format.
func TestHeldCallsInPublishedFormats(t *testing.T) {
	paths, _ := filepath.Glob(scripted.Path("../shared/data/*templates/*.jinja"))
	if len(paths) == 0 {
		t.Skip("the published templates are not in ../shared/data")
	}
	paths = append(paths, scripted.Path("chat/templates/deepseek_v4.jinja"), scripted.Path("chat/testdata/minimax_m3.jinja"))
	for _, path := range paths {
		t.Run(filepath.Base(path), func(t *testing.T) {
			template, err := os.ReadFile(path)
			if err != nil {
				t.Fatal(err)
			}
			model, err := generate.LoadModel(scripted.Folder(t, map[string]string{"chat_template.jinja": string(template)}))
			if err != nil {
				t.Fatal(err)
			}
			marker := "</think>"
			if strings.Contains(string(template), "<|channel|>") {
				marker = "<|end|><|start|>assistant"
			} else if strings.Contains(string(template), "</mm:think>") {
				marker = "</mm:think>"
			}
			checkHeldCalls(t, model, marker)
		})
	}
}

func TestStrictToolLeavesTheRestFree(t *testing.T) {
	const tools = `,"tools":[{"function":{"name":"weather","strict":true,"parameters":` + citySchema + `}},
		{"function":{"name":"loose","parameters":{"not":{}}}}]`
	call := func(name, arguments string) string {
		return "<tool_call>\n" + `{"name": "` + name + `", "arguments": ` + arguments + "}\n</tool_call>"
	}
	for text, want := range map[string]bool{
		"":                       true,
		"1 < 2 <tool_calls> <to": true,
		"<think>A <tool_call> will do.</think>Wait.\n" + call("weather", `{"city": "Oslo"}`): true,
		call("loose", `{"x": [1]}`) + "\n" + call("weather", `{"city": "Oslo"}`):             true,
		call("loose", `{"x": [1]}`) + "\n" + call("weather", `{"city": "Rome"}`):             false,
		"<" + call("weather", `{}`): false,
		call("other", `{}`):         false,
		"<tool_call>":               false,
	} {
		e := scripted.Saying("")
		whole(t, serve(e), ChatCompletions, hello+tools)
		refused := slices.ContainsFunc(append(scripted.Tokenizer().Encode(text), scripted.End), func(id int32) bool {
			return e.Last().Constraint.Accept(id) != nil
		})
		if refused == want {
			t.Errorf("%q is allowed: %v", text, !refused)
		}
	}
}

func TestAToolThatIsNotStrictNeverFailsARequest(t *testing.T) {
	tool := func(parameters string) string {
		return `"tool_choice":"required","parallel_tool_calls":false,"tools":[{"function":{"name":"f","parameters":` + parameters + `}}]`
	}
	partly := `{"properties":{"city":{"enum":["Paris","Oslo"],"pattern":"(?<=a)b"}},"required":["city"],"unevaluatedProperties":false}`
	checkCalls(t, serve(babbler("</think>")), tool(partly), `f`+city+` `)
	for _, parameters := range []string{`{"type":"array"}`, `{"not":{}}`, `{"$ref":"#/absent"}`, `{"properties":7}`} {
		whole(t, serve(scripted.Saying("")), ChatCompletions, hello+","+tool(parameters))
	}
}

func TestSchemasOfARequestShareALimit(t *testing.T) {
	request := func(tools int, schema string) error {
		list := make([]string, tools)
		for i := range list {
			list[i] = fmt.Sprintf(`{"function":{"name":"f%d","strict":true,"parameters":%s}}`, i, schema)
		}
		reply, err := tryStart(t, serve(scripted.Saying("")), ChatCompletions, hello+`,"tools":[`+strings.Join(list, ",")+"]")
		if err == nil {
			reply.Close()
		} else if generate.AsError(err).Code == generate.CodeTooLong {
			return nil // the schemas were compiled, and only then did the prompt outgrow the tiny context
		}
		return err
	}
	const usual = `{"properties":{"from":{"format":"date-time"},"to":{"format":"date-time"},"who":{"format":"email"},
		"n":{"type":"integer","minimum":-9007199254740991,"maximum":9007199254740991},"unit":{"enum":["C","F"]}}}`
	if err := request(128, usual); err != nil {
		t.Error(err)
	}
	costly := `{"properties":{"x":{"allOf":` + list(`{"anyOf":[{"minLength":1},{"maxLength":9}]}`, 10) + `}}}`
	if err := request(1, costly); err != nil {
		t.Error(err)
	}
	if err := request(128, costly); err == nil || !strings.Contains(err.Error(), "parts together") {
		t.Errorf("128 costly schemas gave %v", err)
	}
}

func TestGrammarHoldsARealEngine(t *testing.T) {
	e, err := engine.Start(t.Context(), engine.Config{
		Model: scripted.Path("models/testdata/granitemoe"), Backends: []ops.Backend{cpu.New(cpu.Options{Threads: 1})},
	})
	if err != nil {
		t.Fatal(err)
	}
	defer e.Close()
	reply := whole(t, NewService(tiny(), e), Completions, `"prompt":"x","n":8,"seed":1,"max_tokens":200,"guided_json":`+citySchema)
	matchAll(t, "random weights", reply.Get("choices.#.text"), city)

	ambiguous := `"prompt":"x","guided_regex":` + quote(`x`+strings.Repeat(`(?:\pL?){1000}`, 400))
	_, err = start(t, NewService(tiny(), e), Completions, ambiguous).Collect()
	if err == nil || generate.AsError(err).Param != "guided_regex" || !strings.Contains(err.Error(), "too ambiguous") {
		t.Errorf("a grammar that gave up is reported as %v", err)
	}
}
