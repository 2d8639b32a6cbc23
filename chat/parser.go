package chat

import (
	"encoding/json"
	"strings"
)

// A Delta is a piece of a reply. Exactly one of its fields is set.
type Delta struct {
	Reasoning string
	Content   string
	Call      *CallDelta
}

// A CallDelta is a piece of a tool call. Calls come one after another, and carry no id: give each a new one, of any
// form. [Template.Render] adapts ids for the templates that are particular about them.
type CallDelta struct {
	// Index counts the reply's calls from 0.
	Index int
	// Name is whole, and set in a call's first piece alone. The model may name a function that it was not offered.
	Name string
	// Arguments, joined, are a JSON object in every format, unless the model wrote a broken one or was cut off.
	Arguments string
}

// A Parser splits one reply, as it arrives, into reasoning, content and tool calls. Where the text is cut makes no
// difference to the joined pieces. It never fails: what starts like a call and names no function is content.
//
// White space around reasoning and calls is dropped, but for what parts two stretches of content.
// A reply with neither passes through unchanged. A Parser holds no resource, and is not safe for concurrent use.
type Parser struct {
	style
	cursor
	tools   []json.RawMessage
	opening opening
	state   state

	deltas    []Delta
	called    int    // how many calls have been named
	answered  bool   // some content has been passed on
	callStart int    // where the text of an unnamed call starts
	gapStart  int    // where the white space starts that is held back, or -1
	trimNext  string // characters to drop before the next reasoning or content
}

// A state reads what it can, and returns the state that follows, or nil to be called again with more text.
type state func() state

// An opening is where the prompt leaves the model.
type opening int

const (
	atStart opening = iota
	inReasoning
	inAnswer
)

// NewParser returns a parser for a reply to prompt, which [Template.Render] made of c. The format is recognised from
// the template. Calls are looked for only if c has tools, so for a tool_choice of none, pass c without them.
func (t *Template) NewParser(c Conversation, prompt string) *Parser {
	p := &Parser{style: t.variant(c).style, tools: c.Tools, gapStart: -1}
	p.opening = p.findOpening(c, prompt)
	switch {
	case p.calls == harmony:
		p.state = p.harmonyStart()
	case p.opening == atStart:
		p.state = p.start
	case p.opening == inReasoning:
		p.state = p.thought
	default:
		p.state = p.content
	}
	if !c.ContinueFinalMessage && p.opening == inReasoning {
		p.trimNext = space
	} else if !c.ContinueFinalMessage && p.opening == inAnswer && p.reasoning.close != "" {
		p.trimNext = newlines
	}
	return p
}

func (s style) findOpening(c Conversation, prompt string) opening {
	var begun string
	if c.ContinueFinalMessage && len(c.Messages) > 0 {
		begun = c.Messages[len(c.Messages)-1].Content.text()
	}
	tags, end := s.reasoning, strings.TrimRight(prompt, space)
	switch {
	case s.calls == harmony && !c.ContinueFinalMessage:
		return atStart
	case s.calls == harmony, tags.open == "":
		return inAnswer
	case strings.HasSuffix(end, tags.open), strings.LastIndex(begun, tags.open) > strings.LastIndex(begun, tags.close):
		return inReasoning
	case strings.HasSuffix(end, tags.close), begun != "":
		return inAnswer
	default:
		return atStart
	}
}

// Add reads more of the reply, and returns the pieces that are now certain. Text that may yet turn out to be a
// marker is held back. Pass special tokens as [Parser.Reads] says.
func (p *Parser) Add(text string) []Delta {
	p.text.WriteString(text)
	for next := p.state(); next != nil; next = p.state() {
		p.state = next
	}
	deltas := p.deltas
	p.deltas = nil
	return deltas
}

// Flush ends the reply, and returns what was held back.
func (p *Parser) Flush() []Delta {
	p.final = true
	return p.Add("")
}

// start finds out whether the reply opens with reasoning.
func (p *Parser) start() state {
	found, wait := p.accept(p.reasoning.open)
	switch {
	case wait:
		return nil
	case found == "":
		return p.content
	}
	p.trimNext = space
	return p.thought
}

func (p *Parser) thought() state {
	text, found := p.upTo(p.reasoning.close)
	p.emitReasoning(p.withoutTrailingSpace(text))
	if found == "" {
		return nil
	}
	p.pos += len(found)
	p.gapStart, p.trimNext = -1, newlines
	if p.answer.open != "" {
		return p.answerStart
	}
	return p.content
}

func (p *Parser) answerStart() state {
	found, wait := p.accept(p.answer.open)
	if wait {
		return nil
	}
	if found == "" {
		return p.content
	}
	return func() state { return p.contentUpTo(p.answer.close) }
}

func (p *Parser) content() state { return p.contentUpTo() }

// contentUpTo reads content as far as a call, or one of the markers, which is dropped.
func (p *Parser) contentUpTo(markers ...string) state {
	if len(p.tools) > 0 {
		markers = append(markers, p.calls.opens...)
	}
	text, found := p.upTo(markers...)
	if len(markers) > 0 {
		text = p.withoutTrailingSpace(text)
	}
	p.emitContent(text)
	switch found {
	case "":
		if p.final && p.called == 0 {
			p.emitContent(p.takeGap(p.pos))
		}
		return nil
	case p.answer.close:
		p.pos += len(found)
		p.gapStart = -1
		return p.content
	}
	p.callStart = p.pos
	return p.call
}

// withoutTrailingSpace takes the text that was just read. It holds back the white space at its end, and returns the
// rest, after any white space that was held before.
func (p *Parser) withoutTrailingSpace(text string) string {
	start, kept := p.pos-len(text), len(strings.TrimRight(text, space))
	var out string
	if kept > 0 {
		out = p.takeGap(start) + text[:kept]
	}
	if p.gapStart < 0 {
		p.gapStart = start + kept
	}
	return out
}

// takeGap returns the white space that was held back, which ends at end.
func (p *Parser) takeGap(end int) string {
	start := p.gapStart
	if p.gapStart = -1; start < 0 {
		return ""
	}
	return p.text.String()[start:end]
}

func (p *Parser) trimStart(text string) string {
	if text = strings.TrimLeft(text, p.trimNext); text != "" {
		p.trimNext = ""
	}
	return text
}

func (p *Parser) emitReasoning(text string) {
	if text = p.trimStart(text); text != "" {
		p.deltas = append(p.deltas, Delta{Reasoning: text})
	}
}

func (p *Parser) emitContent(text string) {
	if text = p.trimStart(text); text != "" {
		p.deltas = append(p.deltas, Delta{Content: text})
		p.answered = true
	}
}

func (p *Parser) emitName(name string) {
	p.deltas = append(p.deltas, Delta{Call: &CallDelta{Index: p.called, Name: name}})
	p.called++
	p.gapStart = -1
}

func (p *Parser) emitArguments(text string) {
	if n := len(p.deltas); n > 0 && p.deltas[n-1].Call != nil {
		p.deltas[n-1].Call.Arguments += text
	} else if text != "" {
		p.deltas = append(p.deltas, Delta{Call: &CallDelta{Index: p.called - 1, Arguments: text}})
	}
}
