package chat

import (
	"regexp"
	"strings"
)

// A Harmony reply is a run of messages, the first of which the prompt has started:
//
//	<|start|>assistant<|channel|>analysis<|message|>reasoning<|end|>
//	<|start|>assistant<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>arguments<|call|>
//	<|start|>assistant<|channel|>final<|message|>answer<|return|>
//
// The recipient may stand before the channel too.
const harmonyNext = "<|end|><|start|>assistant"

var (
	harmonyTokens    = []string{"<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"}
	harmonyEnds      = []string{"<|end|>", "<|call|>", "<|return|>", "<|start|>"}
	harmonyRecipient = regexp.MustCompile(`to=(?:functions\.)?([^\s<]+)`)
)

// harmonyReader reads the messages of one reply.
type harmonyReader struct {
	p        *Parser
	reasoned bool
}

func (p *Parser) harmonyStart() state {
	h := &harmonyReader{p: p}
	if p.opening == inAnswer {
		return h.body(p.emitContent, &p.answered)
	}
	return h.message
}

// message reads text that has no header as content.
func (h *harmonyReader) message() state {
	p := h.p
	rest := strings.TrimLeft(p.rest(), space)
	if p.final && (rest == "" || strings.HasPrefix(rest, "<|") && !strings.Contains(rest, "|>")) {
		return nil
	}
	found, wait := p.peek("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "to=")
	switch {
	case wait:
		return nil
	case found == "":
		return h.body(p.emitContent, &p.answered)
	}
	start := p.pos
	return func() state {
		if _, found = p.upTo("<|message|>"); found == "" {
			return nil
		}
		header := p.text.String()[start:p.pos]
		p.pos += len(found)
		if recipient := harmonyRecipient.FindStringSubmatch(header); recipient != nil && len(p.tools) > 0 {
			p.emitName(recipient[1])
			return h.body(p.emitArguments, new(bool))
		}
		if strings.Contains(header, "<|channel|>analysis") {
			return h.body(p.emitReasoning, &h.reasoned)
		}
		return h.body(p.emitContent, &p.answered)
	}
}

// body passes a message's text to emit, after a newline if an earlier message went the same way.
func (h *harmonyReader) body(emit func(string), used *bool) state {
	p, separate := h.p, *used
	return func() state {
		text, found := p.upTo(harmonyEnds...)
		if text != "" {
			if separate {
				text = "\n" + text
			}
			emit(text)
			separate, *used = false, true
		}
		if found == "" {
			return nil
		}
		if found != "<|start|>" {
			p.pos += len(found)
		}
		return h.message
	}
}
