package openai

import (
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/tidwall/gjson"

	"github.com/shunt/shunt/engine"
	"github.com/shunt/shunt/generate"
	"github.com/shunt/shunt/internal/e2e/scripted"
	"github.com/shunt/shunt/internal/wire"
)

func TestCompletionEnds(t *testing.T) {
	q := scripted.Tokenizer().Encode("Q")[0]
	for name, c := range map[string]struct{ says, fields, text, finish, stop string }{
		"by itself":            {"xyz", ``, "xyz", "stop", ""},
		"at OpenAI's default":  {strings.Repeat("x", 40), ``, strings.Repeat("x", 16), "length", ""},
		"at once":              {"xyz", `"max_tokens":0,`, "", "length", ""},
		"at a string":          {"xyQQ!z", `"stop":["zz","Q!"],`, "xyQ", "stop", `"Q!"`},
		"keeping the string":   {"xyQ!z", `"stop":"Q!","include_stop_str_in_output":true,`, "xyQ!", "stop", `"Q!"`},
		"releasing held text":  {"xyQ", `"stop":"Q!",`, "xyQ", "stop", ""},
		"releasing at length":  {"xQ!", `"stop":"Q!","max_tokens":2,`, "xQ", "length", ""},
		"after min_tokens":     {"QxyQz", `"stop":"Q","min_tokens":2,`, "Qxy", "stop", `"Q"`},
		"at an id":             {"xQz", fmt.Sprintf(`"stop_token_ids":[%d],`, q), "x", "stop", fmt.Sprint(q)},
		"at a special token":   {"x<|endoftext|>y", `"stop":"<|endoftext|>",`, "x", "stop", "0"},
		"past its end of turn": {"x<|im_end|>yz", `"ignore_eos":true,"max_tokens":3,`, "xy", "length", ""},
		"showing specials":     {"x<|im_start|>y", `"skip_special_tokens":false,`, "x<|im_start|>y", "stop", ""},
		"inside a character":   {"x🙂", `"max_tokens":2,`, "x\uFFFD", "length", ""},
	} {
		t.Run(name, func(t *testing.T) {
			e := scripted.Saying(c.says)
			expect(t, whole(t, serve(e), Completions, c.fields+`"prompt":"go"`).Get("choices.0"),
				"text", quote(c.text), "finish_reason", quote(c.finish), "stop_reason", c.stop)
			awaitIdle(t, e)
		})
	}
}

func TestChoicesGoByPromptThenN(t *testing.T) {
	e := &scripted.Engine{Script: func(r engine.Request) ([]int32, error) {
		return []int32{r.Prompt[0], int32(r.Sampling.Seed), scripted.End}, nil
	}}
	reply := whole(t, serve(e), Completions, `"prompt":[[70,71],[80,81,82,83]],"n":2,"seed":50,"return_token_ids":true`)
	expect(t, reply,
		"choices.#.index", "[0,1,2,3]",
		"choices.#.token_ids", "[[70,50,2],[70,51,2],[80,50,2],[80,51,2]]",
		"choices.3.prompt_token_ids", "[80,81,82,83]",
		"usage.prompt_tokens", "6", "usage.completion_tokens", "12", "usage.total_tokens", "18",
		"usage.prompt_tokens_details.cached_tokens", "3")
}

func TestSeeds(t *testing.T) {
	e := scripted.Saying("")
	seed := func(value string) uint64 {
		whole(t, serve(e), Completions, `"prompt":"x","seed":`+value)
		return e.Last().Sampling.Seed
	}
	for value, want := range map[string]uint64{"0": 0, "7.0": 7, "18446744073709551615": math.MaxUint64, "-2": math.MaxUint64 - 1} {
		if got := seed(value); got != want {
			t.Errorf("seed %s became %d", value, got)
		}
	}
	for _, none := range []string{"null", "-1"} {
		if first, second := seed(none), seed(none); first == second {
			t.Errorf("with seed %s, two requests both drew with %d", none, first)
		}
	}
}

// An evaluation harness scores a text in this way.
func TestEchoScoresThePrompt(t *testing.T) {
	s := serve(scripted.Writing(scripted.End))
	reply := whole(t, s, Completions, `"prompt":[70,80,90],"echo":true,"logprobs":2,"max_tokens":0,"return_tokens_as_token_ids":true`)
	expect(t, reply, "usage.completion_tokens", "0", "choices.0.text", quote(scripted.Tokenizer().Decode([]int32{70, 80, 90})),
		"choices.0.logprobs", `{"tokens":["token_id:70","token_id:80","token_id:90"],"token_logprobs":[null,-0.8,-0.9],
			"top_logprobs":[null,{"token_id:80":-0.8,"token_id:81":-0.81},{"token_id:90":-0.9,"token_id:91":-0.91}],
			"text_offset":[0,1,2]}`)

	// It drops the last entry as the generated one, so that must be there even if it is the end of turn.
	reply = whole(t, s, Completions, `"prompt":"x🙂y","echo":true,"logprobs":0,"max_tokens":1`)
	expect(t, reply.Get("choices.0"), "text", `"x🙂y"`,
		"logprobs.tokens", `["x","bytes:\\xf0","bytes:\\x9f","bytes:\\x99","bytes:\\x82","y","<|im_end|>"]`,
		"logprobs.text_offset", "[0,1,1,1,1,2,3]", "logprobs.top_logprobs.6", `{"<|im_end|>":-0.02}`)

	reply = whole(t, s, Completions, `"prompt":[70],"echo":true,"logprobs":1,"max_tokens":0`)
	expect(t, reply, "choices.0.logprobs.token_logprobs", "[null]")
}

func TestLogprobsThatAreNotFinite(t *testing.T) {
	for _, value := range []float64{math.Inf(-1), math.NaN(), -3e38} {
		e := scripted.Writing(70, scripted.End)
		e.Logprob = func(int32) float32 { return float32(value) }
		expect(t, whole(t, serve(e), Completions, `"prompt":"x","logprobs":1`), "choices.0.logprobs.token_logprobs", "[-9999,-9999]")
		expect(t, whole(t, serve(e), ChatCompletions, hello+`,"logprobs":true,"top_logprobs":1`),
			"choices.0.logprobs.content.0.top_logprobs.0.logprob", "-9999")
	}
}

func TestSettingsReachTheEngine(t *testing.T) {
	advised, err := generate.LoadModel(scripted.Folder(t, map[string]string{
		"generation_config.json": "\uFEFF" + `{"temperature":0.6,"top_k":20,"max_new_tokens":99,"eos_token_id":[0,5,9999],"x":Infinity}`,
	}))
	if err != nil {
		t.Fatal(err)
	}
	for name, c := range map[string]struct {
		model  *generate.Model
		fields string
		want   engine.Request
	}{
		"OpenAI's": {tiny(), `"unknown":{"x":1},"temperature":null`, engine.Request{
			MaxTokens: 16, StopTokens: []int32{2}, Sampling: engine.Sampling{Temperature: 1, TopP: 1, RepetitionPenalty: 1},
		}},
		"the model's": {advised, `"model":"gpt-4o"`, engine.Request{
			MaxTokens: 99, StopTokens: []int32{0, 2, 5},
			Sampling: engine.Sampling{Temperature: 0.6, TopK: 20, TopP: 1, RepetitionPenalty: 1},
		}},
		"the request's": {advised, `"temperature":0,"top_k":-1,"top_p":0.5,"min_p":0.25,"repetition_penalty":2,"presence_penalty":-1,
			"frequency_penalty":1.5,"logit_bias":{"7":-100},"max_tokens":8.0,"min_tokens":3,"priority":-4,"cache_salt":"s",
			"ignore_eos":true,"stop_token_ids":[2],"logprobs":3`, engine.Request{
			MaxTokens: 8, MinTokens: 3, Priority: -4, CacheSalt: "s", StopTokens: []int32{2}, Logprobs: true, TopLogprobs: 3,
			Sampling: engine.Sampling{
				TopP: 0.5, MinP: 0.25, RepetitionPenalty: 2, PresencePenalty: -1, FrequencyPenalty: 1.5, LogitBias: map[int32]float32{7: -100},
			},
		}},
		"at the edges": {tiny(), `"temperature":1e-40,"top_p":0,"max_tokens":1e30`, engine.Request{
			MaxTokens: math.MaxInt32, StopTokens: []int32{2}, Sampling: engine.Sampling{TopK: 1, RepetitionPenalty: 1},
		}},
	} {
		e := scripted.Saying("")
		whole(t, NewService(c.model, e), Completions, `"prompt":[9],"seed":0,`+c.fields)
		if c.want.Prompt = []int32{9}; !reflect.DeepEqual(e.Last(), c.want) {
			t.Errorf("%s: got\n%+v, want\n%+v", name, e.Last(), c.want)
		}
	}
}

func TestBrokenConfigsAreNamed(t *testing.T) {
	for content, want := range map[string]string{
		`{"temperature":`:          "not JSON",
		`{"temperature":"hot"}`:    `temperature is "hot"`,
		`{"top_p":7}`:              "top_p is 7",
		`{"eos_token_id":["</>"]}`: "not a token id",
	} {
		_, err := generate.LoadModel(scripted.Folder(t, map[string]string{"generation_config.json": content}))
		if err == nil || !strings.Contains(err.Error(), want) || !strings.Contains(err.Error(), "generation_config.json") {
			t.Errorf("%s gave %v, want the file's name and %q", content, err, want)
		}
	}
}

func TestTokenizerConfigMayHoldPythonsNumbers(t *testing.T) {
	model, err := generate.LoadModel(scripted.Folder(t, map[string]string{
		"tokenizer_config.json": `{"model_max_length": Infinity, "a": [-Infinity, NaN], "bos_token": "NaN"}`,
		"chat_template.jinja":   "{{ bos_token }} {{ messages[0].content }}",
	}))
	if err != nil {
		t.Fatal(err)
	}
	e := scripted.Saying("Hello.")
	whole(t, NewService(model, e), ChatCompletions, hello)
	if got := promptOf(e); got != "NaN hi" {
		t.Errorf("the prompt is %q", got)
	}
}

func TestModelWithoutTokenizer(t *testing.T) {
	model, err := generate.LoadModel(scripted.Path("models/testdata/granitemoe"))
	if err != nil {
		t.Fatal(err)
	}
	s := NewService(model, scripted.Writing(70, scripted.End))
	expect(t, whole(t, s, Completions, `"prompt":[5,6],"echo":true,"logprobs":0`).Get("choices.0"),
		"text", `""`, "token_ids", "[70,2]", "finish_reason", `"stop"`,
		"logprobs.tokens", `["token_id:5","token_id:6","token_id:70","token_id:2"]`)
	for body, endpoint := range map[string]Endpoint{
		`{"prompt":"x"}`: Completions, `{"prompt":[5],"stop":"x"}`: Completions, "{" + hello + "}": ChatCompletions, `{"input":"x"}`: Responses,
	} {
		if _, err := s.Start(t.Context(), Request{Endpoint: endpoint, Body: []byte(body)}); err == nil || !strings.Contains(err.Error(), "needs a tokenizer") {
			t.Errorf("%s gave %v", body, err)
		}
	}
}

func TestOneBOS(t *testing.T) {
	var file dict
	data, err := os.ReadFile(filepath.Join(scripted.TextDir, "tokenizer.json"))
	if err := errors.Join(err, json.Unmarshal(data, &file)); err != nil {
		t.Fatal(err)
	}
	file["post_processor"] = json.RawMessage(`{"type":"TemplateProcessing",
		"single":[{"SpecialToken":{"id":"<|endoftext|>","type_id":0}},{"Sequence":{"id":"A","type_id":0}}],
		"special_tokens":{"<|endoftext|>":{"id":"<|endoftext|>","ids":[0],"tokens":["<|endoftext|>"]}}}`)
	model, err := generate.LoadModel(scripted.Folder(t, map[string]string{
		"tokenizer.json": string(wire.Encode(file)), "chat_template.jinja": "<|endoftext|>{{ messages[0].content }}",
	}))
	if err != nil {
		t.Fatal(err)
	}
	e := scripted.Saying("")
	s := NewService(model, e)
	want := slices.Insert(scripted.Tokenizer().Encode("hi"), 0, 0)
	for fields, endpoint := range map[string]Endpoint{hello: ChatCompletions, `"prompt":"hi"`: Completions, `"prompt":"<|endoftext|>hi"`: Completions} {
		if whole(t, s, endpoint, fields); !slices.Equal(e.Last().Prompt, want) {
			t.Errorf("%s became %v, want %v", fields, e.Last().Prompt, want)
		}
	}
	expect(t, whole(t, s, Completions, `"prompt":"xy","echo":true,"logprobs":0,"max_tokens":0`),
		"choices.0.text", `"xy"`, "choices.0.logprobs.text_offset", "[0,0,1]")
}

func TestTokenizeAndBack(t *testing.T) {
	e := scripted.Saying("")
	s := serve(e)
	body, err := s.Tokenize([]byte(`{"prompt":"x 你好","return_token_strs":true}`))
	if err != nil {
		t.Fatal(err)
	}
	expect(t, gjson.ParseBytes(body), "tokens", ids("x 你好"), "count", count("x 你好"), "max_model_len", "4096", "token_strs.0", `"x"`)
	if body, err = s.Detokenize(body); err != nil {
		t.Fatal(err)
	}
	expect(t, gjson.ParseBytes(body), "prompt", `"x 你好"`)

	whole(t, s, ChatCompletions, hello+","+weather)
	if body, err = s.Tokenize([]byte("{" + hello + "," + weather + "}")); err != nil {
		t.Fatal(err)
	}
	expect(t, gjson.ParseBytes(body), "tokens", string(wire.Encode(e.Last().Prompt)))

	if _, err := s.Detokenize([]byte(`{"tokens":[1,323]}`)); err == nil || generate.AsError(err).Param != "tokens" {
		t.Errorf("an id outside the vocabulary gave %v", err)
	}
}
