package openai

import (
	"math"

	"github.com/tidwall/gjson"

	"github.com/shunt/shunt/chat"
	"github.com/shunt/shunt/grammar"
)

// constrain gives the task a grammar, if the request fixes the answer's form or forces a call.
// format is the endpoint's field for the former.
func (s *Service) constrain(t *task, body object, format field, tools toolset) {
	source, read := findShape(body, format)
	if len(tools.forced) > 0 {
		source, read = body.get("tool_choice"), nil
	} else if read == nil {
		return
	}
	if !s.needTokenizer(source) || body.err() != nil {
		return
	}
	r := replyGrammar{Vocabulary: s.model.vocabulary()}
	if t.newParser != nil {
		r.Syntax = t.newParser().Syntax()
	}
	var rest grammar.Expr
	switch {
	case read == nil:
		rest = r.calls(source, tools.forced, tools.parallel)
	case len(tools.offered) > 0:
		rest = grammar.Either(r.answer(read(source)), r.calls(body.get("tools"), tools.offered, tools.parallel))
	default:
		rest = r.answer(read(source))
	}
	// Nothing but an end of turn can follow a finished answer, even under ignore_eos.
	if t.base.StopTokens = append(t.base.StopTokens, s.endTokens()...); len(t.base.StopTokens) == 0 {
		source.unsupported("needs a token that ends the output, and the model names none; give stop_token_ids")
	}
	if body.err() == nil {
		var err error
		t.grammar, err = r.Compile(grammar.Sequence(r.reasoning(), rest))
		source.enforce(grammar.Expr{}, err)
	}
}

// findShape returns the field that fixes the answer's form, and what reads it. That is nil if there is none.
func findShape(body object, format field) (source field, read func(field) grammar.Expr) {
	found := func(f field, reader func(field) grammar.Expr) {
		if read != nil {
			f.refuse("cannot be joined with %s", source.path)
		}
		source, read = f, reader
	}
	anyObject := func(field) grammar.Expr { return grammar.JSONObject() }
	switch o := format.object(); o.get("type").supported("json_schema", "json_object", "text") {
	case "json_schema":
		found(o.nested("json_schema").get("schema").required(), readSchema)
	case "json_object":
		found(format, anyObject)
	case "":
		if !format.empty() && format.present() {
			o.get("type").required()
		}
	}

	// vLLM has had two spellings.
	options := body.get("structured_outputs").object()
	options.reject("grammar", "structural_tag", "whitespace_pattern")
	body.reject("guided_grammar", "structural_tag", "guided_whitespace_pattern")
	for _, kind := range []struct {
		name string
		read func(field) grammar.Expr
	}{{"json", readSchema}, {"regex", readRegex}, {"choice", readChoices}} {
		if f := options.get(kind.name).or(body.get("guided_" + kind.name)); f.present() {
			found(f, kind.read)
		}
	}
	if f := options.get("json_object"); f.flag(false) {
		found(f, anyObject)
	}
	return source, read
}

// enforce passes on an expression that was made of f, and refuses f if none could be.
func (f field) enforce(e grammar.Expr, err error) grammar.Expr {
	if err != nil {
		f.refuse("cannot be enforced: %v", err)
	}
	return e
}

// readSchema takes a schema, or its text in a string.
func readSchema(f field) grammar.Expr {
	if f.isText() {
		return f.enforce(grammar.JSONSchema([]byte(f.shortText(maxSchemaBytes))))
	}
	return f.enforce(grammar.JSONSchema(f.raw(maxSchemaBytes)))
}

func readRegex(f field) grammar.Expr { return f.enforce(grammar.Regex(f.text())) }

func readChoices(f field) grammar.Expr {
	if !f.fits(maxSchemaBytes) {
		return grammar.Expr{}
	}
	return f.enforce(grammar.Choice(f.texts(math.MaxInt)...))
}

// readArguments makes sure that a function's arguments are an object, which its schema often leaves unsaid.
func readArguments(parameters field) grammar.Expr {
	switch kind := parameters.object().get("type"); {
	case !parameters.present() || parameters.empty():
		return grammar.Text("{}")
	case !kind.value.Exists():
		parameters.value = gjson.Parse(`{"type":"object",` + parameters.value.Raw[1:])
	default:
		kind.required().oneOf("object")
	}
	return readSchema(parameters)
}

// replyGrammar builds the parts of a reply, as [chat.Syntax] describes them. The zero Syntax has only an answer.
type replyGrammar struct {
	*grammar.Vocabulary
	chat.Syntax
}

func (r replyGrammar) reasoning() grammar.Expr {
	if r.ReasoningClose == "" {
		return grammar.Expr{}
	}
	// Only newlines may follow, since the parser would leave other white space in the answer.
	rest := grammar.Sequence(r.Until(r.ReasoningClose), grammar.Repeat(grammar.Text("\n"), 0, 2))
	if r.ReasoningOpen == "" {
		return rest
	}
	return grammar.Repeat(grammar.Sequence(r.Markup(r.ReasoningOpen), rest), 0, 1)
}

func (r replyGrammar) answer(e grammar.Expr) grammar.Expr {
	return grammar.Sequence(r.Markup(r.AnswerOpen), e)
}

// calls matches one call of any of the tools, or several. source is the field that asks for that.
func (r replyGrammar) calls(source field, tools []tool, parallel bool) grammar.Expr {
	if len(tools) > maxForcedTools {
		source.refuse("would hold the output to %d tools, and the limit is %d", len(tools), maxForcedTools)
	}
	syntax, afterName := r.Calls, r.Markup(r.Calls.AfterName)
	var functions []grammar.Expr
	for _, t := range tools {
		if source.err() != nil {
			return grammar.Expr{}
		}
		functions = append(functions, grammar.Sequence(grammar.Text(t.name), afterName, readArguments(t.parameters)))
	}
	call := grammar.Sequence(r.Markup(syntax.BeforeName), grammar.Either(functions...), r.Markup(syntax.AfterArguments))
	var more grammar.Expr
	if parallel && syntax.Parallel {
		more = grammar.Repeat(grammar.Sequence(r.Markup(syntax.Separator), call), 0, grammar.Unbounded)
	}
	return grammar.Sequence(r.Markup(syntax.Open), call, more, r.Markup(syntax.Close))
}
