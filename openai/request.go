package openai

import (
	"cmp"
	"math"
	"strconv"

	"github.com/tidwall/gjson"

	"github.com/shunt/shunt/generate"
	"github.com/shunt/shunt/internal/wire"
)

// foreignFields are those of vLLM and SGLang that would change the result, and that shunt lacks.
var foreignFields = []string{
	"use_beam_search", "logits_processors", "truncate_prompt_tokens", "vllm_xargs",
	"lora_request", "repetition_detection", "logprob_token_ids",

	"lora_path", "stop_regex", "custom_logit_processor", "custom_params", "session_params", "return_hidden_states",
	"input_ids", "input_embeds", "extra_key",
}

// readRequest reads the fields that all endpoints share. The engine checks the ranges of its own settings.
// maxTokens is the endpoint's field for the output's length, and otherwise is OpenAI's default for it.
func (s *Service) readRequest(body wire.Object, maxTokens wire.Field, otherwise int) generate.Request {
	body.Reject(foreignFields...)
	least := body.Get("min_tokens").Or(body.Get("min_new_tokens"))
	r := wire.ReadSettings(body)
	readSampling(&r.Sampling, body)
	r.N = body.Get("n").Integer(1, 1, maxN)
	r.IncludeStop = body.Get("include_stop_str_in_output").Or(body.Get("no_stop_trim")).Flag(false)
	r.ShowSpecialTokens = !body.Get("skip_special_tokens").Flag(true)
	r.RoutedExperts = body.Get("return_routed_experts").Flag(false)
	r.MinTokens = least.Integer(0, 0, s.generator.Limits().MaxModelLen)
	r.StopTokens = body.Get("stop_token_ids").TokenIDs(maxStopTokens)
	r.IgnoreEOS = body.Get("ignore_eos").Flag(false)
	r.Stop = body.Get("stop").Texts(wire.MaxStops)
	r.AllowedTokens = body.Get("allowed_token_ids").TokenIDs(maxBiases)
	r.BadWords = body.Get("bad_words").Texts(maxBadWords)
	if f := body.Get("allowed_token_ids"); f.Empty() {
		f.Refuse("is empty; leave it out to allow all tokens")
	}
	readReasoningBudget(&r, body)
	wire.ReadTransfer(s.generator, &r, body)
	if bestOf := body.Get("best_of"); bestOf.Integer(r.N, 1, math.MaxInt32) > r.N {
		bestOf.Unsupported("is not supported above n")
	}
	maxTokens = maxTokens.Or(body.Get("max_new_tokens"))
	r.MaxTokens = new(maxTokens.Length(max(cmp.Or(s.model().MaxTokens(), otherwise), r.MinTokens)))
	if r.MinTokens > *r.MaxTokens {
		least.MustBe("at most " + maxTokens.Path)
	}
	return r
}

// readReasoningBudget reads any of the fields that clients have for it. As in vLLM, -1 asks for none.
func readReasoningBudget(r *generate.Request, body wire.Object) {
	f := body.Get("thinking_token_budget").Or(body.Get("thinking_budget")).Or(body.Get("reasoning").Object().Get("max_tokens"))
	if thinking := body.Get("thinking"); thinking.Value.IsObject() {
		f = f.Or(thinking.Object().Get("budget_tokens"))
	}
	if f.Present() && f.Value.Num != -1 {
		r.ReasoningBudget, r.FieldNames["reasoning_budget"] = new(f.Length(0)), f.Path
	}
}

// readSampling adds what wire.ReadSettings leaves.
func readSampling(s *generate.Sampling, body wire.Object) {
	s.MinP = body.Get("min_p").Number()
	s.RepetitionPenalty = body.Get("repetition_penalty").Number()
	s.PresencePenalty = body.Get("presence_penalty").Number()
	s.FrequencyPenalty = body.Get("frequency_penalty").Number()
	s.Seed = body.Get("seed").Or(body.Get("sampling_seed")).Seed()
	s.LogitBias = readBiases(body.Get("logit_bias"))
}

func readBiases(f wire.Field) map[int32]float32 {
	if !f.Is(f.Value.IsObject(), "an object") || f.Empty() {
		return nil
	}
	biases := map[int32]float32{}
	f.Each(maxBiases, func(key, value gjson.Result) bool {
		id, err := strconv.ParseInt(key.Str, 10, 32)
		if err != nil {
			f.Refuse("has the key %s, which is not a token id", f.With(key).Describe())
		}
		f.With(value).Is(value.Type == gjson.Number, "a number")
		biases[int32(id)] = float32(value.Num)
		return true
	})
	return biases
}
