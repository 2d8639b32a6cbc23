package openai

import (
	"math"

	"github.com/shunt/shunt/chat"
	"github.com/shunt/shunt/grammar"
)

// constrain gives the task a grammar, if the request fixes the answer's form, forces a call or has a strict tool.
// format is the endpoint's field for the first.
func (s *Service) constrain(t *task, body object, format field, tools toolset) {
	source, read := findShape(body, format)
	switch {
	case len(tools.forced) > 0:
		source = body.get("tool_choice")
	case read == nil && tools.anyStrict():
		source = body.get("tools")
	case read == nil:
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
	case len(tools.forced) > 0:
		rest = r.calls(tools)
	case read == nil:
		rest = r.wordsOrCalls(tools)
	case len(tools.offered) > 0:
		rest = grammar.Either(r.answer(read(source)), r.calls(tools))
	default:
		rest = r.answer(read(source))
	}
	// Nothing but an end of turn can follow a finished answer, even under ignore_eos.
	if t.base.StopTokens = append(t.base.StopTokens, s.endTokens()...); len(t.base.StopTokens) == 0 {
		source.unsupported("needs a token that ends the output, and the model names none; give stop_token_ids")
	}
	if body.err() == nil {
		var err error
		t.formed = source.path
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
func readArguments(parameters field, budget *grammar.Budget) grammar.Expr {
	schema := parameters.value.Raw
	switch kind := parameters.object().get("type"); {
	case !parameters.present() || parameters.empty():
		return grammar.Text("{}")
	case !kind.value.Exists():
		schema = `{"type":"object",` + schema[1:]
	default:
		kind.required().oneOf("object")
	}
	if parameters.err() != nil {
		return grammar.Expr{}
	}
	return parameters.enforce(budget.JSONSchema([]byte(schema)))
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

func (r replyGrammar) calls(set toolset) grammar.Expr {
	return grammar.Sequence(r.Markup(r.Calls.Open+r.Calls.BeforeName), r.callsFromName(set))
}

// wordsOrCalls leaves the model free until it begins a call.
func (r replyGrammar) wordsOrCalls(set toolset) grammar.Expr {
	calls, markers := r.callsFromName(set), map[string]grammar.Expr{}
	for marker, beforeName := range r.CallMarkers {
		markers[marker] = grammar.Sequence(r.Markup(beforeName), calls)
	}
	return r.Unless(markers)
}

// callsFromName matches one call or several, from the first function's name on. The arguments of a tool that is
// neither forced nor strict may be any object, so its schema is never a reason to refuse the request.
func (r replyGrammar) callsFromName(set toolset) grammar.Expr {
	tools, forced := set.offered, len(set.forced) > 0
	if forced {
		tools = set.forced
	}
	syntax, afterName := r.Calls, r.Markup(r.Calls.AfterName)
	var functions []grammar.Expr
	var budget grammar.Budget
	for _, t := range tools {
		arguments := grammar.JSONObject()
		if forced || t.strict {
			arguments = readArguments(t.parameters, &budget)
		}
		functions = append(functions, grammar.Sequence(grammar.Text(t.name), afterName, arguments))
	}
	call := grammar.Sequence(grammar.Either(functions...), r.Markup(syntax.AfterArguments))
	var more grammar.Expr
	if set.parallel && syntax.Parallel {
		more = grammar.Repeat(grammar.Sequence(r.Markup(syntax.Separator+syntax.BeforeName), call), 0, grammar.Unbounded)
	}
	return grammar.Sequence(call, more, r.Markup(syntax.Close))
}
