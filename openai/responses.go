package openai

import (
	"context"
	"encoding/json"
	"errors"
	"math"
	"time"

	"github.com/shunt/shunt/engine"
	"github.com/shunt/shunt/generate"
	"github.com/shunt/shunt/internal/wire"
)

// InputTokens answers /v1/responses/input_tokens: the length of the prompt that [Service.Start] would make of a body.
func (s *Service) InputTokens(ctx context.Context, tenant string, data []byte) (json.RawMessage, error) {
	prompts, err := s.prompts(ctx, Request{Endpoint: Responses, Body: data, Caller: generate.Caller{Tenant: tenant}})
	if err != nil {
		return nil, err
	}
	return wire.Encode(dict{"object": "response.input_tokens", "input_tokens": len(prompts[0])}), nil
}

func (s *Service) readResponse(body wire.Object, past recalled) (generate.Request, generate.Encoding) {
	if f := body.Get("conversation"); f.Present() && !f.Empty() {
		f.Unsupported("is not supported; use previous_response_id, or send the whole history as input")
	}
	body.Reject("background", "prompt", "moderation", "context_management")
	body.Get("n").Integer(1, 1, 1)
	r := s.readRequest(body, body.Get("max_output_tokens"), math.MaxInt32)
	r.TopLogprobs = body.Get("top_logprobs").Integer(0, 0, engine.MaxTopLogprobs)
	r.Logprobs = r.TopLogprobs > 0
	for item := range body.Get("include").Items(wire.MaxMembers) {
		r.Logprobs = r.Logprobs || item.Text() == "message.output_text.logprobs"
	}
	encoder := &responseEncoder{
		response: s.responseHead(body, s.model().Resolve(r.Sampling)), speller: s.readSpeller(body, r.Logprobs), callees: map[string]callee{},
	}

	given := body.Get("input")
	if past.previous == nil && given.Required().Value.IsArray() && given.Empty() {
		given.Refuse("is empty")
	}
	history, input := past.history(body), past.resolve(given)
	said := newTranscript(body.Get("instructions").Text(), body.Get("tools"))
	said.read(history)
	said.read(input)
	r.Messages = said.messages
	offered := said.tools.offered
	readTemplateArgs(&r, body)
	readTurn(&r, body, input, body.Get("text").Object().Get("format"), offered)

	for _, t := range offered {
		encoder.callees[t.Name] = t.callee
	}
	if body.Get("store").Flag(true) && s.store != nil {
		encoder.keeper, encoder.response["store"] = &keeper{s.store, past.tenant, past.previous, input.Value.Raw}, true
	}
	footprint := generate.Footprint{RepeatedBytes: encoder.repeatedBytes(), KeepsOutput: true}
	history.Measure(&footprint)
	if len(past.referenced) > 0 {
		input.Measure(&footprint)
	}
	return r, generate.Encoding{Encoder: encoder, Footprint: footprint}
}

// blameTruncation names the field that asked for a prompt to be cut, if the prompt is refused for its length.
// Clients send it with every request, and a prompt that fits needs no cutting, so it is not refused sooner.
func blameTruncation(err error, body wire.Object) error {
	if e, ok := errors.AsType[*generate.Error](err); ok && e.Code == generate.CodeTooLong && body.Get("truncation").Value.Str == "auto" {
		e.Message += `; truncation "auto" is not supported, so shorten the input`
	}
	return err
}

// responseHead returns the fields of a response that are known from the start. Most repeat the request.
func (s *Service) responseHead(body wire.Object, sampling engine.Sampling) dict {
	head := dict{
		"id": newID("resp_"), "object": "response", "created_at": time.Now().Unix(), "model": s.model().Name,
		"status": "in_progress", "output": []any{}, "error": nil, "incomplete_details": nil,
		"store": false, "truncation": "disabled",
		"temperature": sampling.Temperature, "top_p": sampling.TopP,
	}
	for name, otherwise := range map[string]string{
		"instructions": "null", "max_output_tokens": "null", "metadata": "{}", "reasoning": "null", "parallel_tool_calls": "true",
		"previous_response_id": "null", "tools": "[]", "tool_choice": `"auto"`, "text": `{"format":{"type":"text"}}`,
	} {
		head[name] = json.RawMessage(otherwise)
		if body.Get(name).Present() {
			head[name] = json.RawMessage(body.Get(name).Value.Raw)
		}
	}
	return head
}
