package chat

import (
	"cmp"
	"encoding/json"
	"strings"
)

// call reads a call's header, from the marker that opens it.
func (p *Parser) call() state {
	groups, wait := p.match(p.calls.header)
	switch {
	case wait:
		return nil
	case groups == nil:
		return p.notACall
	case len(groups) == 1:
		return (&callObject{p: p}).member
	}
	p.emitName(groups[1])
	return func() state { return p.arguments(groups[1]) }
}

// notACall gives back as content what was taken for the start of a call.
func (p *Parser) notACall() state {
	p.pos = p.callStart
	opener, _ := p.startsWith(p.rest(), p.calls.opens)
	opener = cmp.Or(opener, p.rest()[:1])
	p.emitContent(p.takeGap(p.pos) + opener)
	p.pos += len(opener)
	return p.content
}

// arguments reads what follows a function's name.
func (p *Parser) arguments(function string) state {
	switch {
	case !p.skip(space):
		return nil
	case strings.HasPrefix(p.rest(), "{"):
		return p.streamArguments(p.afterCall(p.calls.closes))
	case p.calls.tags != nil:
		return (&taggedArguments{p: p, schema: parametersOf(p.tools, function)}).key
	case p.rest() != "":
		p.emitArguments("{}")
	}
	return p.afterCall(p.calls.closes)
}

// streamArguments passes a JSON object on as it comes.
func (p *Parser) streamArguments(then state) state {
	var value jsonValue
	return func() state {
		text, done := value.read(&p.cursor)
		if p.emitArguments(text); !done {
			return nil
		}
		return then
	}
}

// afterCall drops those of the closing markers that are there. In a JSON list, another call may come first.
func (p *Parser) afterCall(closes []string) state {
	return func() state {
		if len(closes) == len(p.calls.closes) && p.calls.header.NumSubexp() == 0 {
			if found, wait := p.peek(",", "{"); wait {
				return nil
			} else if found != "" {
				p.skip(space)
				p.callStart = p.pos
				return p.call
			}
		}
		if len(closes) == 0 {
			if !p.answered {
				p.trimNext = newlines
			}
			return p.content
		}
		if _, wait := p.accept(closes[0]); wait {
			return nil
		}
		if rest := strings.TrimLeft(p.rest(), space); p.final && strings.HasPrefix(closes[0], rest) {
			p.pos = p.text.Len() // the reply was cut off inside the marker
		}
		return p.afterCall(closes[1:])
	}
}

// A callObject reads a call that is a JSON object, from after its opening brace. The name may come last.
type callObject struct {
	p            *Parser
	named        bool
	hasArguments bool
	held         string // arguments that wait for the name
}

var (
	memberKey    = header(`"([^"]*)"\s*:\s*(\S)`)
	memberScalar = header(`([\w.+-]+)\s*([,}])`)
)

func (o *callObject) member() state {
	p := o.p
	if !p.skip(space + ",") {
		return nil
	}
	if !strings.HasPrefix(p.rest(), `"`) {
		return o.end
	}
	groups, wait := p.match(memberKey)
	switch {
	case wait:
		return nil
	case groups == nil:
		return o.end
	}
	key, first := groups[1], groups[2]
	isArguments := (key == "arguments" || key == "parameters") && !o.hasArguments
	switch {
	case !strings.ContainsAny(first, `"[{`):
		return o.scalar
	case isArguments && o.named && first == "{":
		o.hasArguments = true
		return p.streamArguments(o.member)
	}
	var value jsonValue
	start := p.pos
	return func() state {
		if _, done := value.read(&p.cursor); !done {
			return nil
		}
		text := p.text.String()[start:p.pos]
		isString := first == `"` && json.Unmarshal([]byte(text), &text) == nil
		if isArguments && text != "" { // some models put the object in a string
			o.hasArguments, o.held = true, text
		} else if key == "name" && isString && text != "" && !o.named {
			o.named = true
			p.emitName(text)
		}
		if o.named {
			p.emitArguments(o.held)
			o.held = ""
		}
		return o.member
	}
}

// scalar skips a number, a boolean or null.
func (o *callObject) scalar() state {
	groups, wait := o.p.match(memberScalar)
	switch {
	case wait:
		return nil
	case groups == nil:
		return o.end
	}
	return o.member
}

func (o *callObject) end() state {
	p := o.p
	if !o.named {
		return p.notACall
	}
	if strings.HasPrefix(p.rest(), "}") {
		p.pos++
		if !o.hasArguments {
			p.emitArguments("{}")
		}
	} else if p.final && strings.HasPrefix(p.rest(), `"`) && !strings.ContainsAny(p.rest(), "<}") {
		p.pos = p.text.Len() // the reply was cut off inside a key
	}
	return p.afterCall(p.calls.closes)
}
