package grammar

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"unicode/utf8"
)

// JSONSchema matches JSON that is valid under a schema of draft 2020-12 or 7. It enforces:
//
//   - type, enum, const, anyOf, allOf, and $ref to any place in the schema, recursion included;
//   - oneOf, where branches differ in type, in constants, or in those of a required property;
//   - properties, required and additionalProperties;
//   - items, prefixItems, minItems and maxItems;
//   - minLength, maxLength, pattern (as [Regex] reads it, but unanchored), and the formats date-time, date, time,
//     duration, email, hostname, ipv4, ipv6, uri and uuid;
//   - minimum, maximum, exclusiveMinimum and exclusiveMaximum.
//
// Any other keyword that limits values is refused by name and place, as is a schema that no value satisfies.
// Annotations, and names that JSON Schema does not define, are ignored. A schema may have 1 MiB, 128 levels,
// 10,000 values in an enum, and 200,000 parts once references and alternatives are written out. Errors are fit to
// show to the schema's author.
//
// Not every valid text is matched. Properties come in the schema's order, and where it names some, others follow
// only if additionalProperties is given. After { [ and a comma, and before } and ], there is nothing, a space, or a
// newline and up to 40 spaces or tabs; after a colon, at most a space; around the whole value, nothing. Numbers
// have up to 20 digits on each side of the point; those with bounds have up to 15 decimals, and no exponent.
func JSONSchema(schema []byte) (Expr, error) { return new(Budget).JSONSchema(schema) }

// Budget limits the schemas of one request to 500,000 parts together. The zero value is ready to use.
type Budget struct{ spent int }

// JSONSchema is [JSONSchema], and also refuses a schema that overdraws the budget.
func (b *Budget) JSONSchema(schema []byte) (e Expr, err error) {
	if len(schema) > maxSchemaBytes {
		return Expr{}, fmt.Errorf("the schema has %d bytes, and the limit is %d", len(schema), maxSchemaBytes)
	}
	root, err := decode(schema)
	if err != nil {
		return Expr{}, fmt.Errorf("the schema cannot be read as JSON: %w", err)
	}
	defer func() {
		switch cause := recover().(type) {
		case nil:
		case refusal:
			err = cause.error
		default:
			panic(cause)
		}
	}()
	n, work := compileSchema(root)
	if b.spent += work; b.spent > maxSchemasWork {
		return Expr{}, fmt.Errorf("with their references and alternatives written out, the request's schemas "+
			"have more than the limit of %d parts together", maxSchemasWork)
	}
	if n == nothing {
		return Expr{}, errors.New("no value can satisfy the schema")
	}
	return Expr{n}, nil
}

// compiler turns conjunctions of schemas into nodes, each once.
type compiler struct {
	reader
	rules   map[string]*node
	classes map[string]*node
}

func compileSchema(root any) (n *node, work int) {
	c := compiler{reader{root: root, schemas: map[*object]*schema{}}, map[string]*node{}, map[string]*node{}}
	top, done := c.read(root, nil, "#"), map[*schema]bool{}
	for _, s := range slices.SortedFunc(maps.Values(c.schemas), func(a, b *schema) int { return cmp.Compare(a.id, b.id) }) {
		checkCycles(s, done)
	}
	n = prune(c.value(c.conjoin(conjunction{}, top)))
	return n, c.work
}

func (c *compiler) value(all conjunction) *node {
	key := all.key()
	if key == "" {
		return anyValue
	}
	if n := c.rules[key]; n != nil {
		return n
	}
	n := rule()
	c.rules[key] = n
	if len(all.open) > 0 {
		return n.define(c.choose(all))
	}
	m := c.merge(all)
	if m.constants != nil {
		return n.define(c.constants(all, m))
	}

	var subs []*node
	if m.types&typeNull != 0 {
		subs = append(subs, text("null"))
	}
	if m.types&typeBoolean != 0 {
		subs = append(subs, text("true"), text("false"))
	}
	if m.types&typeInteger != 0 {
		subs = append(subs, c.number(m))
	}
	if m.types&typeString != 0 {
		subs = append(subs, stringOf(c.characters(m)))
	}
	if m.types&typeArray != 0 {
		subs = append(subs, c.array(all, m))
	}
	if m.types&typeObject != 0 {
		subs = append(subs, c.object(all, m))
	}
	return n.define(alt(subs...))
}

// choose joins each branch of the first open choice with all the rest.
func (c *compiler) choose(all conjunction) *node {
	o := all.open[0]
	all.open = all.open[1:]
	branches, subs := make([]conjunction, len(o.branches)), make([]*node, len(o.branches))
	for i, branch := range o.branches {
		branches[i] = c.conjoin(all, branch)
	}
	if o.exclusive {
		c.checkExclusive(o, branches)
	}
	for i, branch := range branches {
		subs[i] = c.value(branch)
	}
	return alt(subs...)
}

// constants matches those of an enum's values that the keywords beside it allow.
func (c *compiler) constants(all conjunction, m *schema) *node {
	var subs []*node
	var scalars []string
	var matchers []func(string) bool
	for _, key := range m.constants.keys {
		c.spend((1 + len(key)/8) * (1 + len(m.bounds) + len(m.patterns)))
		v := m.constants.values[key]
		kind := typeOf(v)
		fits := m.types&kind != 0
		switch {
		case !fits:
		case kind == typeString:
			s := v.(string)
			if matchers == nil {
				matchers = c.matchers(m.patterns)
			}
			length := utf8.RuneCountInString(s)
			fits = m.length.least <= length && length <= m.length.most &&
				!slices.ContainsFunc(matchers, func(matches func(string) bool) bool { return !matches(s) })
		case kind&(typeInteger|typeFraction) != 0:
			number := readNumber(all.schemas[0], "enum", v)
			fits = !slices.ContainsFunc(m.bounds, func(b bound) bool { return !b.allows(number) })
		default:
			checkBare(all, kind)
		}
		if n := literal(v); fits && n.kind == kindText {
			scalars = append(scalars, n.text)
		} else if fits {
			subs = append(subs, n)
		}
	}
	return alt(append(subs, anyText(scalars))...)
}

// checkBare refuses keywords that would look inside a constant of some type.
func checkBare(all conjunction, kind types) {
	for _, s := range all.schemas {
		if kind == typeArray && (s.prefix != nil || s.items != nil || s.count != anySpan) ||
			kind == typeObject && (s.names != nil || s.required != nil || s.additional != nil) {
			s.refuse("enum", "or const has an array or object, which is not supported beside keywords for items or properties")
		}
	}
}

func (c *compiler) number(m *schema) *node {
	decimals, unbounded := 0, anyInteger
	if m.types&typeFraction != 0 {
		decimals, unbounded = boundedDecimals, anyNumber
	}
	if m.bounds == nil {
		return unbounded
	}
	n := numberWithin(m.bounds, decimals)
	parts, _ := reachable(n)
	c.spend(len(m.bounds) + len(parts)/2)
	return n
}

func (c *compiler) array(all conjunction, m *schema) *node {
	prefix := 0
	for _, s := range all.schemas {
		prefix = max(prefix, min(len(s.prefix), m.count.most))
	}
	// rest matches the items from i on, of which there is at least one.
	rest := nothing
	if left := m.count; prefix < left.most {
		if left.most != endless {
			left.most -= prefix
		}
		rest = list(c.value(c.item(all, prefix)), max(left.least-prefix, 1), left.limit())
	}
	for i := prefix - 1; i >= 0; i-- {
		more := seq(comma, rest)
		if i+1 >= m.count.least {
			more = optional(more)
		}
		rest = seq(c.value(c.item(all, i)), more)
	}
	return enclose("[", rest, m.count.least == 0, "]")
}

func (c *compiler) object(all conjunction, m *schema) *node {
	// Of the members from some name on, first matches one or more, and rest those that follow another member.
	first, rest, mayEnd := nothing, empty, true
	if extra := c.additional(all, m); extra != nothing {
		first, rest = list(extra, 1, Unbounded), repeat(seq(comma, extra), 0, Unbounded)
	}
	for _, name := range slices.Backward(m.names) {
		c.spend(len(name) / 16)
		member := seq(text(quoted(name)), colon, c.value(c.property(all, name)))
		if m.requires(name) {
			first, mayEnd = seq(member, rest), false
		} else {
			first = alt(seq(member, rest), first)
		}
		if rest = seq(comma, first); mayEnd {
			rest = optional(rest)
		}
	}
	return enclose("{", first, mayEnd, "}")
}

// additional matches a member that no schema names.
func (c *compiler) additional(all conjunction, m *schema) *node {
	wanted := !slices.ContainsFunc(all.schemas, func(s *schema) bool { return s.properties != nil })
	for _, s := range all.schemas {
		if s.additional != nil && s.additional.types == 0 {
			return nothing
		}
		wanted = wanted || s.additional != nil
	}
	if !wanted {
		return nothing
	}
	key := anyString
	if len(m.names) > 0 {
		names := make([][]rune, len(m.names))
		for i, name := range m.names {
			names[i] = []rune(name)
			c.spend(2*len(name) + 16*(len(name)-len(names[i])))
		}
		key = seq(quote, otherThan(names, seq(repeat(anyCharacter, 0, Unbounded), quote)))
	}
	return seq(key, colon, c.value(c.below(all, func(s *schema) *schema { return s.additional })))
}
