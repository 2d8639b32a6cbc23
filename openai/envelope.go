package openai

import (
	"time"

	"github.com/shunt/shunt/generate"
	"github.com/shunt/shunt/internal/wire"
)

// envelope is what chat completions and completions have in common: a list of choices, and a stream of such lists.
type envelope struct {
	ID      string `json:"id"`
	Object  string `json:"object"`
	Created int64  `json:"created"`
	Model   string `json:"model"`
	Choices []any  `json:"choices"`
	Usage   dict   `json:"usage,omitempty"`
	// These are a chat's. A completion has them in each choice.
	PromptTokenIDs []int32        `json:"prompt_token_ids,omitempty"`
	PromptLogprobs promptLogprobs `json:"prompt_logprobs,omitzero"`

	Transfer *wire.TransferParams `json:"kv_transfer_params,omitempty"`

	withUsage bool // a stream ends with its usage
	withIDs   bool
}

// outcome is the fields that end a choice of either endpoint.
type outcome struct {
	FinishReason *string `json:"finish_reason"`
	StopReason   any     `json:"stop_reason,omitempty"`
	TokenIDs     []int32 `json:"token_ids,omitzero"`
	Routing      routing `json:"routed_experts,omitzero"`
}

func (s *Service) readEnvelope(body wire.Object, idPrefix, kind string) envelope {
	return envelope{
		ID: newID(idPrefix), Object: kind, Created: time.Now().Unix(), Model: s.model().Name,
		withUsage: body.Get("stream_options").Object().Get("include_usage").Flag(false),
		withIDs:   body.Get("return_token_ids").Flag(s.model().Tokenizer() == nil), // with no text, ids are all there is
	}
}

func (e envelope) outcome(d generate.Delta) outcome {
	o := outcome{FinishReason: wire.OrNull(string(d.Finish)), Routing: routing(d.Routing)}
	if d.StopString != "" {
		o.StopReason = d.StopString
	} else if d.StopToken != nil {
		o.StopReason = *d.StopToken
	}
	if e.withIDs {
		o.TokenIDs = make([]int32, len(d.Tokens))
		for i, t := range d.Tokens {
			o.TokenIDs[i] = t.ID
		}
	}
	return o
}

func (e envelope) chunk(choice any) []generate.Event {
	e.Choices = []any{choice}
	return []generate.Event{{Data: wire.Encode(e)}}
}

var done = generate.Event{Data: []byte("[DONE]")}

func (e envelope) End(u generate.Usage) []generate.Event {
	if !e.withUsage {
		return []generate.Event{done}
	}
	return []generate.Event{{Data: wire.Encode(e.total([]any{}, u))}, done}
}

func (envelope) Fail(e *generate.Error) []generate.Event {
	return []generate.Event{{Data: ErrorBody(e)}, done}
}

func (e envelope) Abort(err *generate.Error) []generate.Event { return e.Fail(err) }

func (e envelope) total(choices []any, u generate.Usage) envelope {
	e.Choices = choices
	e.Usage = dict{
		"prompt_tokens": u.PromptTokens, "completion_tokens": u.OutputTokens, "total_tokens": u.PromptTokens + u.OutputTokens,
		"prompt_tokens_details":     withCacheHits(dict{}, u),
		"completion_tokens_details": dict{"reasoning_tokens": u.ReasoningTokens},
	}
	return e
}

// withCacheHits completes the details of a prompt's usage. A tier is named only if it had some.
func withCacheHits(details dict, u generate.Usage) dict {
	details["cached_tokens"] = u.CachedTokens
	if u.FromTiers.Host > 0 {
		details["host_cached_tokens"] = u.FromTiers.Host
	}
	if u.FromTiers.Disk > 0 {
		details["disk_cached_tokens"] = u.FromTiers.Disk
	}
	return details
}
