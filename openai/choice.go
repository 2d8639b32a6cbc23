package openai

import (
	"strings"
	"unicode/utf8"

	"github.com/shunt/shunt/engine"
	"github.com/shunt/shunt/tokenizer"
)

// delta is a piece of one choice's output, in no endpoint's shape. Deltas add up to a delta.
type delta struct {
	index  int
	first  bool
	prompt []int32 // in the first
	echo   []token // in the first: the prompt again, if it was asked for
	cached int

	parts  []part
	tokens []token // they may run ahead of parts, since text is held back

	finish engine.Finish
	stop   any // the stop string or the stop token's id, unless the model ended by itself
}

// part is a run of output of one kind.
type part struct {
	kind partKind
	text string // of a call, its arguments
	// Calls are numbered from 0. Only a call's first part has its id and its name.
	call     int
	id, name string
}

type partKind int

const (
	textPart partKind = iota
	reasoningPart
	callPart
)

// token is a token and the place where its text starts, in characters from the start of the choice's text.
type token struct {
	engine.Token
	offset int
}

func (d *delta) add(next delta) {
	if next.first {
		*d = delta{index: next.index, first: true, prompt: next.prompt, echo: next.echo}
	}
	d.parts = append(d.parts, next.parts...)
	d.tokens = append(d.tokens, next.tokens...)
	d.cached, d.finish, d.stop = next.cached, next.finish, next.stop
}

// text joins the parts of one kind.
func (d *delta) text(kind partKind) string {
	var b strings.Builder
	for _, p := range d.parts {
		if p.kind == kind {
			b.WriteString(p.text)
		}
	}
	return b.String()
}

// joinParts makes one part of each run that belongs together.
func joinParts(parts []part) (joined []part) {
	for len(parts) > 0 {
		var text strings.Builder
		head := parts[0]
		for ; len(parts) > 0 && parts[0].kind == head.kind && parts[0].call == head.call; parts = parts[1:] {
			text.WriteString(parts[0].text)
		}
		head.text = text.String()
		joined = append(joined, head)
	}
	return joined
}

// choice turns the engine's events for one sequence into deltas. It works a token at a time, so that the deltas add
// up to the same however the engine groups tokens into events.
type choice struct {
	*task
	model  *Model
	index  int
	prompt prompt

	decoder *tokenizer.Decoder // nil without a tokenizer
	stopper *stopper
	started bool
	count   int // of tokens
	offset  int
}

func newChoice(model *Model, t *task, index int) *choice {
	c := &choice{
		task: t, model: model, index: index, prompt: t.prompts[index/t.n],
		stopper: newStopper(t.stops, t.includeStop),
	}
	if model.tokenizer != nil {
		var before []int32
		if t.continues {
			before = c.prompt.tokens
		}
		c.decoder = model.tokenizer.NewDecoder(before)
	}
	return c
}

// advance takes the next event. The delta has a finish if the event has, or if a stop string ends in it.
func (c *choice) advance(e engine.Event) delta {
	d := delta{index: c.index, first: !c.started, cached: e.CachedTokens, finish: e.Finish}
	if c.started = true; d.first {
		d.prompt = c.prompt.tokens
		if c.echo {
			c.echoPrompt(&d, e.Prompt)
		}
	}
	for i, t := range e.Tokens {
		c.count++
		d.tokens = append(d.tokens, token{t, c.offset})
		if e.Finish == engine.FinishStop && i == len(e.Tokens)-1 {
			if !c.model.ends(t.ID) {
				d.stop = t.ID
			}
			if !c.includeStop {
				break
			}
		}
		if c.decoder == nil || !c.showSpecial && c.model.tokenizer.IsSpecial(t.ID) {
			continue
		}
		if c.write(&d, c.decoder.Add(t.ID)) {
			return d
		}
	}
	if d.finish != "" && c.decoder != nil && !c.write(&d, c.decoder.Flush()) {
		c.emit(&d, c.stopper.flush())
	}
	return d
}

// write adds decoded text to d, and reports whether a stop string ended the choice.
func (c *choice) write(d *delta, piece string) (stopped bool) {
	c.offset += utf8.RuneCountInString(piece)
	text, stop := c.stopper.write(piece, c.count > c.base.MinTokens)
	c.emit(d, text)
	if stop != "" {
		d.finish, d.stop = engine.FinishStop, stop
	}
	return stop != ""
}

func (c *choice) emit(d *delta, text string) {
	if text != "" {
		d.parts = append(d.parts, part{text: text})
	}
}

// echoPrompt starts the output with the prompt. scores, if there are any, are for all its tokens but the first.
func (c *choice) echoPrompt(d *delta, scores []engine.Token) {
	d.echo = make([]token, len(c.prompt.tokens))
	for i, id := range c.prompt.tokens {
		d.echo[i].ID = id
	}
	for i, score := range scores {
		d.echo[i+1].Token = score
	}
	tok := c.model.tokenizer
	if tok == nil {
		return
	}
	var decoded strings.Builder
	decoder, text := tok.NewDecoder(nil), c.prompt.text
	for i, id := range c.prompt.tokens {
		d.echo[i].offset = c.offset
		if text != "" && tok.IsSpecial(id) && !strings.HasPrefix(text[min(decoded.Len(), len(text)):], string(tok.Bytes(id))) {
			continue // the tokenizer added it, as it does a BOS
		}
		piece := decoder.Add(id)
		decoded.WriteString(piece)
		c.offset += utf8.RuneCountInString(piece)
	}
	if text == "" {
		text = decoded.String() + decoder.Flush()
	}
	c.offset = utf8.RuneCountInString(text)
	c.emit(d, text)
}
