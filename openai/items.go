package openai

import (
	"encoding/json"
	"strings"
	"time"

	"github.com/shunt/shunt/engine"
	"github.com/shunt/shunt/generate"
	"github.com/shunt/shunt/internal/wire"
)

// responseEncoder builds a response item by item, and tells of each step in an event.
type responseEncoder struct {
	response dict
	speller  *speller
	callees  map[string]callee // by the names that the model knows
	keeper   *keeper           // nil unless the response is to be stored
	silent   bool              // nobody will read the events

	output   []dict
	open     *item // the one after output
	cut      bool  // the output reached its length
	inCall   bool  // it stops inside a call
	routed   []int16
	pending  []generate.Event
	sequence int
}

// item is an output item that is being written.
type item struct {
	generate.Part // its first
	itemID        string
	written       strings.Builder
	logprobs      []logprob
	callee        callee   // of a call
	input         freeText // of a custom tool's
}

// names returns the prefix of the item's id and the stem of its events' names.
func (it *item) names() (prefix, stem string) {
	switch {
	case it.Kind == generate.TextPart:
		return "msg_", "response.output_text"
	case it.Kind == generate.ReasoningPart:
		return "rs_", "response.reasoning_text"
	case it.callee.kind == customTool:
		return "ctc_", "response.custom_tool_call_input"
	}
	return "fc_", "response.function_call_arguments"
}

// content is the one content part of a message or of reasoning.
func (it *item) content() dict {
	if it.Kind == generate.ReasoningPart {
		return dict{"type": "reasoning_text", "text": it.written.String()}
	}
	return dict{"type": "output_text", "text": it.written.String(), "annotations": []any{}, "logprobs": it.logprobs}
}

func (it *item) wire(status string, content ...dict) dict {
	o := dict{"id": it.itemID, "status": status}
	content = append([]dict{}, content...)
	switch it.Kind {
	case generate.TextPart:
		o["type"], o["role"], o["content"] = "message", "assistant", content
	case generate.ReasoningPart:
		o["type"], o["summary"], o["content"] = "reasoning", []any{}, content
	case generate.CallPart:
		it.describeCall(o)
	}
	return o
}

func (it *item) describeCall(o dict) {
	o["call_id"] = it.ID
	switch text := it.written.String(); it.callee.kind {
	case functionTool:
		o["type"], o["name"], o["arguments"] = "function_call", it.callee.name, text
	case customTool:
		o["type"], o["name"], o["input"] = "custom_tool_call", it.callee.name, text
	case searchTool:
		o["type"], o["execution"], o["arguments"] = "tool_search_call", "client", wire.ObjectOrEmpty(text)
	}
	if it.callee.namespace != "" {
		o["namespace"] = it.callee.namespace
	}
}

func (f *responseEncoder) tell(name string, event dict) {
	if f.silent {
		return
	}
	event["type"], event["sequence_number"] = name, f.sequence
	f.sequence++
	f.pending = append(f.pending, generate.Event{Name: name, Data: wire.Encode(event)})
}

// tellOfContent tells of what is inside the open item.
func (f *responseEncoder) tellOfContent(name string, event dict) {
	if f.open.callee.kind == searchTool { // which has no such events
		return
	}
	event["item_id"], event["output_index"] = f.open.itemID, len(f.output)
	if f.open.Kind != generate.CallPart {
		event["content_index"] = 0
	}
	f.tell(name, event)
}

func (f *responseEncoder) told() []generate.Event {
	events := f.pending
	f.pending = nil
	return events
}

func (f *responseEncoder) begin() {
	if f.sequence == 0 {
		f.tell("response.created", dict{"response": f.response})
		f.tell("response.in_progress", dict{"response": f.response})
	}
}

func (f *responseEncoder) openItem(p generate.Part) {
	f.closeItem("completed")
	f.open = &item{Part: p, logprobs: []logprob{}, callee: f.callees[p.Name]}
	prefix, _ := f.open.names()
	f.open.itemID = newID(prefix)
	f.tell("response.output_item.added", dict{"output_index": len(f.output), "item": f.open.wire("in_progress")})
	if p.Kind != generate.CallPart {
		f.tellOfContent("response.content_part.added", dict{"part": f.open.content()})
	}
}

func (f *responseEncoder) write(p generate.Part) {
	it, event := f.open, dict{"delta": p.Text}
	it.written.WriteString(p.Text)
	if it.Kind == generate.TextPart {
		logprobs := []logprob{}
		if f.speller != nil {
			logprobs = f.speller.list(p.Tokens)
		}
		event["logprobs"], it.logprobs = logprobs, append(it.logprobs, logprobs...)
	}
	if _, stem := it.names(); p.Text != "" {
		f.tellOfContent(stem+".delta", event)
	}
}

func (f *responseEncoder) closeItem(status string) {
	it := f.open
	if it == nil {
		return
	}
	if it.callee.kind == customTool {
		f.write(generate.Part{Text: it.input.rest()})
	}
	_, stem := it.names()
	switch name, text := stem+".done", it.written.String(); {
	case it.Kind == generate.TextPart:
		f.tellOfContent(name, dict{"text": text, "logprobs": it.logprobs})
	case it.Kind == generate.ReasoningPart:
		f.tellOfContent(name, dict{"text": text})
	case it.callee.kind == customTool:
		f.tellOfContent(name, dict{"input": text})
	default:
		f.tellOfContent(name, dict{"name": it.callee.name, "arguments": text})
	}
	if it.Kind != generate.CallPart {
		f.tellOfContent("response.content_part.done", dict{"part": it.content()})
	}
	finished := it.wire(status, it.content())
	f.tell("response.output_item.done", dict{"output_index": len(f.output), "item": finished})
	f.output, f.open = append(f.output, finished), nil
}

func (f *responseEncoder) Events(d generate.Delta) []generate.Event {
	f.begin()
	for _, p := range d.Runs() {
		if f.open == nil || !f.open.RunsInto(p) {
			f.openItem(p)
		}
		if f.open.callee.kind == customTool {
			p.Text = f.open.input.add(p.Text)
		}
		f.write(p)
	}
	if !routing(d.Routing).IsZero() {
		f.routed = append(f.routed, d.Routing.IDs...)
		d.Routing.IDs = f.routed
		if d.Finish != "" {
			f.response["routed_experts"] = routing(d.Routing)
		}
	}
	f.cut, f.inCall = d.Finish == engine.FinishLength, d.InCall
	return f.told()
}

func (f *responseEncoder) End(u generate.Usage) []generate.Event {
	status, body := f.finish(u)
	f.tell("response."+status, dict{"response": body})
	return f.told()
}

// finish completes the response and stores it, before the client can learn of its end and go on from it.
func (f *responseEncoder) finish(u generate.Usage) (status string, body json.RawMessage) {
	status = "completed"
	if f.cut {
		status, f.response["incomplete_details"] = "incomplete", dict{"reason": "max_output_tokens"}
	} else {
		f.response["completed_at"] = time.Now().Unix()
	}
	if f.open == nil {
		f.openItem(generate.Part{Kind: generate.TextPart})
	}
	if f.inCall {
		f.closeItem("incomplete")
	} else {
		f.closeItem(status)
	}
	f.response["status"], f.response["output"] = status, f.output
	f.response["usage"] = dict{
		"input_tokens": u.PromptTokens, "output_tokens": u.OutputTokens, "total_tokens": u.PromptTokens + u.OutputTokens,
		"input_tokens_details":  withCacheHits(dict{"cache_write_tokens": 0}, u),
		"output_tokens_details": dict{"reasoning_tokens": u.ReasoningTokens},
	}
	body = wire.Encode(f.response)
	if f.keeper != nil && !f.keeper.keep(f.response["id"].(string), body, f.output) {
		f.response["store"] = false
		body = wire.Encode(f.response)
	}
	return status, body
}

func (f *responseEncoder) Fail(e *generate.Error) []generate.Event {
	f.begin()
	f.closeItem("incomplete")
	f.response["status"], f.response["output"] = "failed", append([]dict{}, f.output...)
	f.response["store"] = false
	f.response["error"] = dict{"code": "server_error", "message": e.Message}
	f.tell("response.failed", dict{"response": f.response})
	return f.told()
}

// Abort gives the API's bare error, which does not repeat the response.
func (f *responseEncoder) Abort(e *generate.Error) []generate.Event {
	bare := dict{"type": "error", "code": wire.OrNull(e.Code), "message": e.Message, "param": nil, "sequence_number": f.sequence}
	return []generate.Event{{Name: "error", Data: wire.Encode(bare)}}
}

// repeatedBytes returns how much of its request the response repeats, such as its instructions and tools.
func (f *responseEncoder) repeatedBytes() (bytes int) {
	for _, value := range f.response {
		repeated, _ := value.(json.RawMessage)
		bytes += len(repeated)
	}
	return bytes
}

func (f *responseEncoder) Whole(sums []generate.Delta, u generate.Usage) []byte {
	f.silent = true
	f.Events(sums[0])
	if params := wire.TransferParamsOf(sums); params != nil {
		f.response["kv_transfer_params"] = params
	}
	_, body := f.finish(u)
	return body
}
