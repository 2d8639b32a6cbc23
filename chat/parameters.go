package chat

import (
	"encoding/json"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/shunt/shunt/chat/internal/jinja"
)

// taggedArguments turns parameters that have a tag each into a JSON object.
type taggedArguments struct {
	p      *Parser
	schema gjson.Result // of the function's parameters
	count  int
}

func (a *taggedArguments) key() state {
	p := a.p
	if !p.skip(space) {
		return nil
	}
	if found, wait := p.peek(p.calls.closes...); wait {
		return nil
	} else if found != "" {
		return a.end
	}
	groups, wait := p.match(p.calls.tags.key)
	switch {
	case wait:
		return nil
	case groups == nil && p.final && !strings.Contains(p.rest(), p.calls.closes[0]) && len(p.rest()) < maxHeader:
		p.pos = p.text.Len() // the reply was cut off, and arguments that were closed would pass for whole
		return p.content
	case groups == nil:
		return a.end
	}
	lead := ", "
	if a.count++; a.count == 1 {
		lead = "{"
	}
	p.emitArguments(lead + `"` + jinja.EscapeJSON(groups[1]) + `": `)
	kinds := a.kindsOf(a.schema.Get("properties."+gjson.Escape(groups[1])), new(int))
	return func() state {
		if found, wait := p.startsWith(p.rest(), []string{"\n"}); wait {
			return nil
		} else if p.calls.tags.padded {
			p.pos += len(found)
		}
		return a.value(kinds)
	}
}

// value streams a value that can only be a string, and holds any other until it is whole.
func (a *taggedArguments) value(kinds kind) state {
	p, start := a.p, a.p.pos
	ends := []string{p.calls.tags.end}
	if p.calls.tags.padded {
		ends = append(ends, "\n"+ends[0])
	}
	if kinds == kindString {
		p.emitArguments(`"`)
	}
	return func() state {
		text, found := p.upTo(ends...)
		switch {
		case kinds == kindString && found == "":
			p.emitArguments(jinja.EscapeJSON(text))
		case kinds == kindString:
			p.emitArguments(jinja.EscapeJSON(text) + `"`)
		case found != "" || p.final:
			p.emitArguments(toJSON(p.text.String()[start:p.pos], kinds))
		}
		if p.pos += len(found); found == "" && !p.final {
			return nil
		}
		return a.key
	}
}

func (a *taggedArguments) end() state {
	if a.count == 0 {
		a.p.emitArguments("{")
	}
	a.p.emitArguments("}")
	return a.p.afterCall(a.p.calls.closes)
}

// A kind is a set of JSON's types. The empty set stands for a parameter that the schema says nothing of.
type kind int

const (
	kindString kind = 1 << iota
	kindNumber
	kindBoolean
	kindNull
	kindContainer
)

var kindsByName = map[string]kind{
	"string": kindString, "number": kindNumber, "integer": kindNumber, "boolean": kindBoolean, "null": kindNull,
	"array": kindContainer, "object": kindContainer,
}

func kindOf(value gjson.Result) kind {
	switch value.Type {
	case gjson.String:
		return kindString
	case gjson.Number:
		return kindNumber
	case gjson.True, gjson.False:
		return kindBoolean
	case gjson.Null:
		return kindNull
	default:
		return kindContainer
	}
}

// maxSchemaVisits bounds the search for one parameter's types, since references may form a circle.
const maxSchemaVisits = 64

func (a *taggedArguments) kindsOf(schema gjson.Result, visits *int) (kinds kind) {
	if *visits++; *visits > maxSchemaVisits {
		return 0
	}
	for _, name := range schema.Get("type").Array() {
		kinds |= kindsByName[name.Str]
	}
	for _, value := range schema.Get("enum").Array() {
		kinds |= kindOf(value)
	}
	if value := schema.Get("const"); value.Exists() {
		kinds |= kindOf(value)
	}
	for _, keyword := range []string{"anyOf", "oneOf", "allOf"} {
		for _, choice := range schema.Get(keyword).Array() {
			kinds |= a.kindsOf(choice, visits)
		}
	}
	if path, local := strings.CutPrefix(schema.Get("$ref").Str, "#/"); local {
		target := a.schema
		for step := range strings.SplitSeq(path, "/") {
			target = target.Get(gjson.Escape(step))
		}
		kinds |= a.kindsOf(target, visits)
	}
	return kinds
}

// pythonLiterals are what Qwen's templates write for JSON's.
var pythonLiterals = map[string]string{"True": "true", "False": "false", "None": "null"}

// toJSON reads a bare value. It is a string unless it is JSON, of a type that the parameter may have or that a
// string would be no better than.
func toJSON(text string, kinds kind) string {
	value := strings.Trim(text, space)
	if literal, ok := pythonLiterals[value]; ok {
		value = literal
	}
	if json.Valid([]byte(value)) {
		if found := kindOf(gjson.Parse(value)); found != kindString && (kinds&found != 0 || kinds&kindString == 0) {
			return value
		}
	}
	return `"` + jinja.EscapeJSON(text) + `"`
}

// parametersOf returns the schema of a function's parameters, which is empty if no tool has that name.
func parametersOf(tools []json.RawMessage, name string) gjson.Result {
	for _, tool := range tools {
		if function := gjson.GetBytes(tool, "function"); function.Get("name").Str == name {
			return function.Get("parameters")
		}
	}
	return gjson.Result{}
}
