package openai

import (
	"github.com/tidwall/gjson"

	"github.com/shunt/shunt/engine"
	"github.com/shunt/shunt/generate"
	"github.com/shunt/shunt/internal/wire"
)

// completionLength is OpenAI's default for max_tokens at /v1/completions.
const completionLength = 16

func (s *Service) readCompletion(body wire.Object) (generate.Request, generate.Encoding) {
	body.Reject("suffix", "prompt_embeds")
	r := s.readRequest(body, body.Get("max_tokens"), completionLength)
	r.Echo = body.Get("echo").Flag(false)
	if top := body.Get("logprobs"); top.Value.IsBool() { // as a chat asks for them
		r.Logprobs = top.Flag(false)
	} else {
		r.Logprobs, r.TopLogprobs = top.Present(), top.Integer(0, 0, engine.MaxTopLogprobs)
	}
	encoder := &completionEncoder{s.readEnvelope(body, "cmpl-", "text_completion"), s.readSpeller(body, r.Logprobs), s.readPromptScorer(&r, body)}
	r.Prompts = readPrompts(body.Get("prompt").Required(), body.Get("add_special_tokens").Flag(true))
	readShape(&r, body, body.Get("response_format"))
	return r, generate.Encoding{Encoder: encoder, Footprint: generate.Footprint{PromptIDs: encoder.withIDs}}
}

// readPrompts reads a prompt, which is a text or an array of ids, or an array of prompts.
func readPrompts(f wire.Field, addSpecial bool) []generate.Prompt {
	if !f.Value.IsArray() || f.Empty() || f.Value.Get("0").Type == gjson.Number {
		return []generate.Prompt{readPrompt(f, addSpecial)}
	}
	var prompts []generate.Prompt
	tokens := 0
	for item := range f.Items(generate.MaxChoices) {
		p := readPrompt(item, addSpecial)
		tokens += len(p.Tokens)
		if tokens > generate.MaxTokenIDs {
			f.Refuse("has more than %d tokens in all, which is the limit", generate.MaxTokenIDs)
		}
		prompts = append(prompts, p)
	}
	return prompts
}

func readPrompt(f wire.Field, addSpecial bool) generate.Prompt {
	switch {
	case !f.Value.IsArray():
		f.Is(f.IsText(), "a string or an array of token ids")
		return generate.Prompt{Text: f.Text(), NoSpecialTokens: !addSpecial}
	case f.Empty():
		return generate.Prompt{Tokens: []int32{}} // nil would mean an empty text
	}
	return generate.Prompt{Tokens: f.TokenIDs(generate.MaxTokenIDs)}
}

type completionEncoder struct {
	envelope
	speller *speller
	scorer  *promptScorer
}

type completionChoice struct {
	Index    int      `json:"index"`
	Text     string   `json:"text"`
	Logprobs *columns `json:"logprobs"`
	outcome
	PromptTokenIDs []int32        `json:"prompt_token_ids,omitempty"`
	PromptLogprobs promptLogprobs `json:"prompt_logprobs,omitzero"`
}

func (f *completionEncoder) choice(d generate.Delta) completionChoice {
	c := completionChoice{Index: d.Index, Text: d.Text(), outcome: f.outcome(d), PromptLogprobs: promptLogprobs{f.scorer, d.PromptLogprobs}}
	if f.speller != nil {
		c.Logprobs = f.speller.columns(d)
	}
	if f.withIDs {
		c.PromptTokenIDs = d.Prompt
	}
	return c
}

// Events gives a chunk even for tokens that add no text, since load generators time the chunks.
func (f *completionEncoder) Events(d generate.Delta) []generate.Event { return f.chunk(f.choice(d)) }

func (f *completionEncoder) Whole(sums []generate.Delta, u generate.Usage) []byte {
	choices := make([]any, len(sums))
	for i, d := range sums {
		choices[i] = f.choice(d)
	}
	f.Transfer = wire.TransferParamsOf(sums)
	return wire.Encode(f.total(choices, u))
}
