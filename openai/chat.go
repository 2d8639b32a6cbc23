package openai

import (
	"math"

	"github.com/shunt/shunt/engine"
	"github.com/shunt/shunt/generate"
	"github.com/shunt/shunt/internal/wire"
)

func (s *Service) readChat(body wire.Object) (generate.Request, generate.Encoding) {
	body.Reject("audio", "functions", "function_call", "web_search_options", "moderation", "echo")
	for modality := range body.Get("modalities").Items(wire.MaxMembers) {
		modality.Supported("text")
	}
	r := s.readRequest(body, body.Get("max_completion_tokens").Or(body.Get("max_tokens")), math.MaxInt32)
	top := body.Get("top_logprobs")
	r.Logprobs, r.TopLogprobs = body.Get("logprobs").Flag(false), top.Integer(0, 0, engine.MaxTopLogprobs)
	if r.TopLogprobs > 0 && !r.Logprobs {
		top.Refuse("needs logprobs to be true")
	}
	encoder := &chatEncoder{s.readEnvelope(body, "chatcmpl-", "chat.completion.chunk"), s.readSpeller(body, r.Logprobs), s.readPromptScorer(&r, body)}

	if f := body.Get("add_special_tokens"); f.Flag(false) {
		f.Unsupported("is not supported in a chat, whose template adds those that the model needs")
	}
	readMessages(&r, body)
	readTurn(&r, body, body.Get("messages"), body.Get("response_format"), readFunctions(body))
	return r, generate.Encoding{Encoder: encoder, Footprint: generate.Footprint{PromptIDs: encoder.withIDs}}
}

type chatEncoder struct {
	envelope
	speller *speller
	scorer  *promptScorer
}

type chatChoice struct {
	Index    int          `json:"index"`
	Message  *chatMessage `json:"message,omitempty"`
	Delta    *chatMessage `json:"delta,omitempty"`
	Logprobs dict         `json:"logprobs"`
	outcome
}

// chatMessage is a whole message or a piece of one. Clients know reasoning by either of two names.
type chatMessage struct {
	Role             string     `json:"role,omitempty"`
	Content          any        `json:"content,omitempty"`
	ReasoningContent string     `json:"reasoning_content,omitempty"`
	Reasoning        string     `json:"reasoning,omitempty"`
	ToolCalls        []chatCall `json:"tool_calls,omitempty"`
	Refusal          any        `json:"refusal,omitempty"`
}

type chatCall struct {
	Index    *int   `json:"index,omitempty"` // in a stream only
	ID       string `json:"id,omitempty"`
	Type     string `json:"type,omitempty"`
	Function struct {
		Name      string `json:"name,omitempty"`
		Arguments string `json:"arguments"`
	} `json:"function"`
}

func (f *chatEncoder) choice(d generate.Delta) (chatChoice, *chatMessage) {
	c := chatChoice{Index: d.Index, outcome: f.outcome(d)}
	if d.AwaitsResults() {
		c.FinishReason = new("tool_calls")
	}
	if f.speller != nil {
		c.Logprobs = dict{"content": f.speller.list(d.Tokens), "refusal": nil}
	}
	reasoning := d.Reasoning()
	m := &chatMessage{Reasoning: reasoning, ReasoningContent: reasoning}
	if d.First {
		m.Role = "assistant"
	}
	if text := d.Text(); text != "" || d.Finish != "" && d.CallCount == 0 {
		m.Content = text // so the content is null only beside calls, streamed or whole
	}
	for _, p := range d.Runs() {
		if p.Kind != generate.CallPart {
			continue
		}
		call := chatCall{Index: &p.Call, ID: p.ID}
		call.Function.Name, call.Function.Arguments = p.Name, p.Text
		if p.ID != "" {
			call.Type = "function"
		}
		m.ToolCalls = append(m.ToolCalls, call)
	}
	return c, m
}

func (f *chatEncoder) Events(d generate.Delta) []generate.Event {
	if !d.First && len(d.Parts) == 0 && d.Finish == "" && f.speller == nil && !f.withIDs && routing(d.Routing).IsZero() {
		return nil
	}
	c, m := f.choice(d)
	c.Delta = m
	return f.withPrompt(d).chunk(c)
}

func (f *chatEncoder) Whole(sums []generate.Delta, u generate.Usage) []byte {
	choices := make([]any, len(sums))
	for i, d := range sums {
		c, m := f.choice(d)
		for j := range m.ToolCalls {
			m.ToolCalls[j].Index = nil
		}
		if m.Content == nil {
			m.Content = null
		}
		m.Refusal, c.Message = null, m
		choices[i] = c
	}
	e := f.withPrompt(sums[0])
	e.Object, e.PromptLogprobs = "chat.completion", promptLogprobs{f.scorer, sums[0].PromptLogprobs}
	e.Transfer = wire.TransferParamsOf(sums)
	return wire.Encode(e.total(choices, u))
}

func (f *chatEncoder) withPrompt(d generate.Delta) envelope {
	e := f.envelope
	if f.withIDs {
		e.PromptTokenIDs = d.Prompt
	}
	return e
}
