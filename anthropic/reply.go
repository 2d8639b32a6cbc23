package anthropic

import (
	"crypto/rand"
	"strings"

	"github.com/shunt/shunt/engine"
	"github.com/shunt/shunt/generate"
	"github.com/shunt/shunt/internal/wire"
)

// encoder writes a message, whole or as events. Each run of text, of reasoning or of one call is a content block.
type encoder struct {
	model         string
	context       int // in tokens
	omitsThinking bool

	blocks  int             // those that are closed
	open    *generate.Part  // the first part of the block after them
	omitted strings.Builder // its reasoning, if that is not shown
	silent  int             // deltas since the last event
	last    generate.Delta
}

// pingAfter is how many deltas in a row may give no event, as those of hidden reasoning do. Clients give up a silent stream.
const pingAfter = 64

func (e *encoder) Whole(sums []generate.Delta, u generate.Usage) []byte {
	content := []dict{}
	for _, p := range sums[0].Runs() {
		content = append(content, e.block(p))
	}
	message := e.message(content, u)
	message["stop_reason"], message["stop_sequence"] = e.stop(sums[0], u)
	if params := wire.TransferParamsOf(sums); params != nil {
		message["kv_transfer_params"] = params
	}
	return wire.Encode(message)
}

func (e *encoder) message(content []dict, u generate.Usage) dict {
	return dict{
		"id": "msg_" + rand.Text(), "type": "message", "role": "assistant", "model": e.model, "content": content,
		"stop_reason": nil, "stop_sequence": nil, "usage": usage(u),
	}
}

// usage splits the prompt, whose tokens are the sum of the three kinds of input. Filling the cache is nothing apart.
func usage(u generate.Usage) dict {
	return dict{
		"input_tokens": u.PromptTokens - u.CachedTokens, "cache_read_input_tokens": u.CachedTokens, "cache_creation_input_tokens": 0,
		"output_tokens": u.OutputTokens, "output_tokens_details": dict{"thinking_tokens": u.ReasoningTokens},
	}
}

// block returns the content block of a whole run.
func (e *encoder) block(p generate.Part) dict {
	switch {
	case p.Kind == generate.TextPart:
		return dict{"type": "text", "text": p.Text}
	case p.Kind == generate.ReasoningPart && e.omitsThinking:
		return dict{"type": "thinking", "thinking": "", "signature": sign(p.Text)}
	case p.Kind == generate.ReasoningPart:
		return dict{"type": "thinking", "thinking": p.Text, "signature": sign("")}
	}
	return dict{"type": "tool_use", "id": p.ID, "name": p.Name, "input": wire.ObjectOrEmpty(p.Text)}
}

// stop says why the output ended, given its last delta.
func (e *encoder) stop(last generate.Delta, u generate.Usage) (reason string, sequence *string) {
	switch {
	case last.AwaitsResults():
		return "tool_use", nil
	case last.StopString != "":
		return "stop_sequence", &last.StopString
	case last.Finish != engine.FinishLength:
		return "end_turn", nil
	case u.PromptTokens+u.OutputTokens >= e.context:
		return "model_context_window_exceeded", nil
	}
	return "max_tokens", nil
}

func event(name string, data dict) generate.Event {
	data["type"] = name
	return generate.Event{Name: name, Data: wire.Encode(data)}
}

func (e *encoder) Events(d generate.Delta) (events []generate.Event) {
	if d.First {
		prompt := generate.Usage{PromptTokens: len(d.Prompt), CachedTokens: d.CachedTokens}
		events = append(events, event("message_start", dict{"message": e.message([]dict{}, prompt)}))
	}
	for _, p := range d.Runs() {
		if e.open == nil || !e.open.RunsInto(p) {
			events = append(events, e.closeBlock()...)
			events = append(events, e.openBlock(p))
		}
		events = append(events, e.write(p)...)
	}
	e.last = d
	if e.silent++; len(events) == 0 && e.silent >= pingAfter {
		events = append(events, event("ping", dict{}))
	}
	if len(events) > 0 {
		e.silent = 0
	}
	return events
}

func (e *encoder) openBlock(p generate.Part) generate.Event {
	p.Text = ""
	e.open = &p
	block := e.block(p)
	if p.Kind == generate.ReasoningPart {
		block["signature"] = "" // it comes last, in a delta
	}
	return event("content_block_start", dict{"index": e.blocks, "content_block": block})
}

func (e *encoder) write(p generate.Part) []generate.Event {
	switch {
	case p.Text == "":
		return nil
	case p.Kind == generate.TextPart:
		return e.delta("text_delta", "text", p.Text)
	case p.Kind == generate.CallPart:
		return e.delta("input_json_delta", "partial_json", p.Text)
	case e.omitsThinking:
		e.omitted.WriteString(p.Text)
		return nil
	}
	return e.delta("thinking_delta", "thinking", p.Text)
}

func (e *encoder) delta(kind, field, text string) []generate.Event {
	return []generate.Event{event("content_block_delta", dict{"index": e.blocks, "delta": dict{"type": kind, field: text}})}
}

func (e *encoder) closeBlock() (events []generate.Event) {
	if e.open == nil {
		return nil
	}
	if e.open.Kind == generate.ReasoningPart {
		events = e.delta("signature_delta", "signature", sign(e.omitted.String()))
		e.omitted.Reset()
	}
	events = append(events, event("content_block_stop", dict{"index": e.blocks}))
	e.open, e.blocks = nil, e.blocks+1
	return events
}

func (e *encoder) End(u generate.Usage) []generate.Event {
	reason, sequence := e.stop(e.last, u)
	return append(e.closeBlock(),
		event("message_delta", dict{"delta": dict{"stop_reason": reason, "stop_sequence": sequence}, "usage": usage(u)}),
		event("message_stop", dict{}))
}

// Fail leaves the last block open, so that no client takes it for whole.
func (*encoder) Fail(err *generate.Error) []generate.Event {
	return []generate.Event{{Name: "error", Data: ErrorBody(err)}}
}

func (e *encoder) Abort(err *generate.Error) []generate.Event { return e.Fail(err) }
