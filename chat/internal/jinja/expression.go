package jinja

import "slices"

func constant(v any) expression { return func(*scope) any { return v } }

func evaluate(s *scope, expressions []expression) []any {
	values := make([]any, len(expressions))
	for i, e := range expressions {
		values[i] = e(s)
	}
	return values
}

// commas parses items as far as a closing bracket.
func (p *parser) commas(closer string, item func()) {
	for !p.accept(closer) {
		if item(); !p.at(closer) {
			p.expect(",")
		}
	}
}

// tuple parses an item, or several with commas between them.
func (p *parser) tuple(item func() expression) expression {
	items := []expression{item()}
	if !p.at(",") {
		return items[0]
	}
	for p.accept(",") && !p.at(")", "}}", "%}") {
		items = append(items, item())
	}
	return func(s *scope) any { return tupleOf(evaluate(s, items)...) }
}

// expression parses the loosest level of precedence. The functions after it go from there to the tightest.
func (p *parser) expression() expression {
	defer p.nest()()
	e := p.or()
	for p.accept("if") {
		then, condition, otherwise := e, p.or(), constant(undefined("the result of an if with no else"))
		if p.accept("else") {
			otherwise = p.expression()
		}
		e = func(s *scope) any {
			if truthy(condition(s)) {
				return then(s)
			}
			return otherwise(s)
		}
	}
	return e
}

func (p *parser) or() expression  { return p.shortCircuit("or", true, p.and) }
func (p *parser) and() expression { return p.shortCircuit("and", false, p.not) }

func (p *parser) shortCircuit(keyword string, decides bool, operand func() expression) expression {
	e := operand()
	for p.accept(keyword) {
		left, right := e, operand()
		e = func(s *scope) any {
			if v := left(s); truthy(v) == decides {
				return v
			}
			return right(s)
		}
	}
	return e
}

func (p *parser) not() expression {
	if !p.accept("not") {
		return p.comparison()
	}
	defer p.nest()()
	e := p.not()
	return func(s *scope) any { return !truthy(e(s)) }
}

func (p *parser) comparison() expression {
	first := p.arithmetic(0)
	var relations []func(a, b any) bool
	var operands []expression
	for {
		if p.accept("not", "in") {
			relations = append(relations, func(a, b any) bool { return !contains(b, a) })
		} else if p.at("==", "!=", "<", "<=", ">", ">=", "in") {
			relations = append(relations, comparisons[p.next().text])
		} else {
			break
		}
		operands = append(operands, p.arithmetic(0))
	}
	if relations == nil {
		return first
	}
	return func(s *scope) any {
		left := first(s)
		for i, holds := range relations {
			right := operands[i](s)
			if !holds(left, right) {
				return false
			}
			left = right
		}
		return true
	}
}

var precedence = [][]string{{"+", "-"}, {"~"}, {"*", "/", "//", "%"}, {"**"}}

func (p *parser) arithmetic(level int) expression {
	if level == len(precedence) {
		return p.filtered(p.unary())
	}
	e := p.arithmetic(level + 1)
	for p.at(precedence[level]...) {
		left, op, right := e, p.next().text, p.arithmetic(level+1)
		e = func(s *scope) any { return s.made(operate(op, left(s), right(s))) }
	}
	return e
}

func (p *parser) filtered(e expression) expression {
	for {
		var apply func(*scope, any) any
		switch {
		case p.accept("|"):
			apply = p.filterChain()
		case p.accept("is"):
			apply = p.test()
		default:
			return e
		}
		operand := e
		e = func(s *scope) any { return apply(s, operand(s)) }
	}
}

// filterChain parses filters with bars between them. One that is unknown fails only if it is reached.
func (p *parser) filterChain() func(*scope, any) any {
	defer p.nest()()
	name, args := p.name(), p.arguments()
	apply := func(s *scope, v any) any { return s.made(applyFilter(name, v, args(s))) }
	if !p.accept("|") {
		return apply
	}
	rest := p.filterChain()
	return func(s *scope, v any) any { return rest(s, apply(s, v)) }
}

func (p *parser) test() func(*scope, any) any {
	negated, name := p.accept("not"), p.name()
	var args func(*scope) Args
	if kind := p.tokens[0].kind; kind == literal || p.at("[", "{") || kind == nameToken && !p.at("else", "or", "and") {
		only := p.postfix(p.primary())
		args = func(s *scope) Args { return Args{positional: []any{only(s)}} }
	} else {
		args = p.arguments()
	}
	return func(s *scope, v any) any { return applyTest(name, v, args(s).positional) != negated }
}

func (p *parser) unary() expression {
	if !p.at("-", "+") {
		return p.postfix(p.primary())
	}
	defer p.nest()()
	sign := 1
	if p.next().text == "-" {
		sign = -1
	}
	e := p.unary()
	return func(s *scope) any { return calculate("*", sign, e(s)) }
}

func (p *parser) postfix(e expression) expression {
	for {
		object := e
		switch {
		case p.accept("."):
			if t := p.tokens[0]; t.kind == literal {
				index := p.next().value
				e = func(s *scope) any { return item(object(s), index) }
			} else {
				name := p.name()
				e = func(s *scope) any { return attribute(object(s), name) }
			}
		case p.accept("["):
			e = p.subscript(object)
		case p.at("("):
			args := p.arguments()
			e = func(s *scope) any {
				s.spend(1)
				return s.made(as[Func](object(s), "a function")(args(s)))
			}
		default:
			return e
		}
	}
}

func (p *parser) subscript(object expression) expression {
	parts := slices.Repeat([]expression{constant(nil)}, 3)
	colons := 0
	for ; ; colons++ {
		if !p.at(":", "]") {
			parts[colons] = p.expression()
		}
		if colons == 2 || !p.accept(":") {
			break
		}
	}
	p.expect("]")
	if colons == 0 {
		return func(s *scope) any { return item(object(s), parts[0](s)) }
	}
	return func(s *scope) any { return s.made(slice(object(s), parts[0](s), parts[1](s), parts[2](s))) }
}

// arguments parses a call's brackets, if there are any.
func (p *parser) arguments() func(*scope) Args {
	var positional, named []expression
	var names []string
	var list, mapping expression // after * and **
	if p.accept("(") {
		p.commas(")", func() {
			if t := p.tokens[0]; t.kind == nameToken && p.accept(t.text, "=") {
				names, named = append(names, t.text), append(named, p.expression())
			} else if p.accept("*") {
				list = p.expression()
			} else if p.accept("**") {
				mapping = p.expression()
			} else {
				positional = append(positional, p.expression())
			}
		})
	}
	return func(s *scope) Args {
		a := Args{evaluate(s, positional), slices.Clip(names), evaluate(s, named)}
		if list != nil {
			a.positional = append(a.positional, iterate(list(s))...)
		}
		if mapping != nil {
			d := as[*Dict](mapping(s), "a mapping")
			for _, key := range d.keys {
				a.names, a.named = append(a.names, asString(key)), append(a.named, d.at(key))
			}
		}
		return a
	}
}

var keywords = map[string]any{"true": true, "True": true, "false": false, "False": false, "none": nil, "None": nil}

func (p *parser) primary() expression {
	var items []expression
	switch t := p.next(); {
	case t.kind == literal:
		for isString(t.value) && isString(p.tokens[0].value) {
			t.value = str(t.value) + str(p.next().value)
		}
		return constant(t.value)
	case t.kind == nameToken:
		if v, ok := keywords[t.text]; ok {
			return constant(v)
		}
		return func(s *scope) any { return s.get(t.text) }
	case t.text == "(":
		if p.accept(")") {
			return func(*scope) any { return tupleOf() }
		}
		e := p.tuple(p.expression)
		p.expect(")")
		return e
	case t.text == "[":
		p.commas("]", func() { items = append(items, p.expression()) })
		return func(s *scope) any { return &List{Items: evaluate(s, items)} }
	case t.text == "{":
		p.commas("}", func() {
			key := p.expression()
			p.expect(":")
			items = append(items, key, p.expression())
		})
		return func(s *scope) any { return DictOf(evaluate(s, items)...) }
	default:
		panic(fail("expected a value, found %q", t.text))
	}
}
