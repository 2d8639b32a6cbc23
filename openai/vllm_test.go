package openai

import (
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/tidwall/gjson"

	"github.com/shunt/shunt/engine"
	"github.com/shunt/shunt/generate"
	"github.com/shunt/shunt/internal/e2e/scripted"
)

func TestPromptLogprobs(t *testing.T) {
	s := serve(scripted.Writing(70, scripted.End))
	entry := func(id int32, logprob, rank string) string {
		return `{"logprob":` + logprob + `,"rank":` + rank + `,"decoded_token":` + quote(string(tiny().Bytes(id))) + "}"
	}
	reply := whole(t, s, Completions, `"prompt":[50,60],"prompt_logprobs":2,"logprobs":1,"n":2`)
	scores := `[null,{"60":` + entry(60, "-0.6", "1") + `,"61":` + entry(61, "-0.61", "2") + "}]"
	expect(t, reply, "choices.#.prompt_logprobs", list(scores, 2), "choices.0.logprobs.top_logprobs.0|@keys|#", "1", "choices.0.logprobs.tokens.#", "2")

	reply = whole(t, s, Completions, `"prompt":[[50,60],[50]],"prompt_logprobs":0,"logprobs":3,"max_tokens":1`)
	expect(t, reply, "choices.#.prompt_logprobs", `[[null,{"60":`+entry(60, "-0.6", "1")+"}],[null]]", "choices.0.logprobs.top_logprobs.0|@keys|#", "3")

	reply = whole(t, s, ChatCompletions, hello+`,"prompt_logprobs":1`)
	expect(t, reply, "prompt_logprobs.#", reply.Get("usage.prompt_tokens").Raw, "prompt_logprobs.0", "null", "choices.0.logprobs", "null")
	expect(t, whole(t, s, ChatCompletions, hello), "prompt_logprobs", "")

	// A token that is not the likeliest still comes first, and has a rank only if it is among those that the engine ranked.
	top := []engine.Candidate{{ID: 70, Logprob: -1}, {ID: 71, Logprob: -2}}
	got, _ := promptLogprobs{&promptScorer{speller{model: tiny()}, 2}, []engine.Token{{ID: 71, Logprob: -2, Top: top}, {ID: 72, Logprob: -9, Top: top}}}.MarshalJSON()
	expect(t, gjson.ParseBytes(got), "1|@keys", `["71","70"]`, "1.71.rank", "2", "2|@keys", `["72","70","71"]`, "2.72", entry(72, "-9", "null"))
}

func TestBansReachTheEngine(t *testing.T) {
	e, encode := scripted.Saying("x"), scripted.Tokenizer().Encode
	whole(t, serve(e), ChatCompletions, hello+`,"allowed_token_ids":[70,2],"bad_words":["the","  <think>","\n"]`)
	want := [][]int32{encode("the"), encode(" the"), encode("<think>"), encode(" <think>"), encode("\n")}
	if got := e.Last(); !slices.Equal(got.AllowedTokens, []int32{70, 2}) || !reflect.DeepEqual(got.BadWords, want) {
		t.Errorf("the engine got %v and %v", got.AllowedTokens, got.BadWords)
	}

	e = scripted.Writing()
	e.Failure = engine.ErrNoTokenLeft
	_, err := start(t, serve(e), Completions, `"prompt":"x","allowed_token_ids":[70]`).Collect()
	if expectCode(t, err, 400, ""); err != nil && generate.AsError(err).Param != "allowed_token_ids" {
		t.Error(err)
	}
}

func TestTokenizerInfo(t *testing.T) {
	model, err := LoadModel(scripted.Folder(t, map[string]string{
		"tokenizer_config.json": `{"eos_token":{"content":"<|im_end|>","lstrip":false},"pad_token":null,"bos_token":null,"vocab_file":"/home/a/v",
			"added_tokens_decoder":{"2":{"content":"<|im_end|>"}},"model_max_length":1000000000000000019884624838656,"chat_template":"old"}`,
		"special_tokens_map.json": `{"pad_token":{"content":"<pad>"},"eos_token":"other"}`,
		"chat_template.jinja":     "{% for m in messages %}{{ m.content }}{% endfor %}",
	}))
	if err != nil {
		t.Fatal(err)
	}
	info, err := NewService(model, scripted.Writing()).TokenizerInfo()
	if err != nil || !strings.Contains(string(info), ":1000000000000000019884624838656") {
		t.Fatalf("got %s and %v", info, err)
	}
	expect(t, gjson.ParseBytes(info), "eos_token", `"<|im_end|>"`, "pad_token", `"<pad>"`, "bos_token", "null", "vocab_file", "",
		"added_tokens_decoder", `{"2":"<|im_end|>"}`, "tokenizer_class", `"PreTrainedTokenizerFast"`,
		"chat_template", `"{% for m in messages %}{{ m.content }}{% endfor %}"`)
}
