package grammar

import (
	"fmt"
	"math/big"
	"net/url"
	"slices"
	"strconv"
	"strings"
)

// schema is one schema's keywords, checked and with its subschemas read.
type schema struct {
	id     int
	parent *schema
	place  string // within the parent
	plain  bool   // no keyword of its own limits values; $ref, allOf, anyOf and oneOf may

	types     types
	constants *constants // nil without enum and const

	all     []*schema // $ref and allOf
	options []*options

	bounds   []bound
	length   span
	patterns []pattern

	count  span
	prefix []*schema
	items  *schema // nil allows any

	names      []string // of the properties, in order
	properties map[string]*schema
	required   []string
	additional *schema // nil allows any, but does not ask for them
}

// options is an anyOf or a oneOf.
type options struct {
	id        int
	owner     *schema
	exclusive bool
	branches  []*schema
}

// span is the integers from least to most, which may be endless.
type span struct{ least, most int }

var anySpan = span{0, endless}

func (s span) and(o span) span { return span{max(s.least, o.least), min(s.most, o.most)} }

// limit returns most as repeat takes it.
func (s span) limit() int {
	if s.most == endless {
		return Unbounded
	}
	return s.most
}

// pattern is the regular expression of a pattern or format keyword.
type pattern struct {
	keyword, source string
	owner           *schema
}

// constants is the values that enum and const allow.
type constants struct {
	keys   []string // canonical, in the schema's order
	values map[string]any
}

// unenforced is the keywords of JSON Schema, in any draft, that limit values and that a grammar here does not hold.
var unenforced = []string{
	"not", "if", "then", "else", "multipleOf", "divisibleBy", "uniqueItems", "contains", "minContains", "maxContains",
	"unevaluatedItems", "unevaluatedProperties", "patternProperties", "propertyNames", "minProperties", "maxProperties",
	"dependencies", "dependentRequired", "dependentSchemas", "$dynamicRef", "$recursiveRef", "extends", "disallow",
	"contentEncoding", "contentMediaType", "contentSchema",
}

// refusal is the panic with which reading and compiling a schema end early. JSONSchema recovers it.
type refusal struct{ error }

func (s *schema) path() string {
	var places []string
	for ; s != nil; s = s.parent {
		places = append(places, s.place)
	}
	slices.Reverse(places)
	return strings.Join(places, "/")
}

func (s *schema) refuse(keyword, format string, args ...any) {
	panic(refusal{fmt.Errorf("%q at %.200s %s", keyword, s.path(), fmt.Sprintf(format, args...))})
}

// reader reads the schemas that a document's root leads to.
type reader struct {
	root    any
	schemas map[*object]*schema
	lastID  int
	work    int
}

func (r *reader) spend(work int) {
	if r.work += work; r.work > maxSchemaWork {
		panic(refusal{fmt.Errorf("the schema is too large: with its references and alternatives written out, %w", errTooLarge)})
	}
}

func (r *reader) newID() int {
	r.spend(1)
	r.lastID++
	return r.lastID
}

func (r *reader) read(v any, parent *schema, place string) *schema {
	o, _ := v.(*object)
	if s := r.schemas[o]; s != nil {
		return s
	}
	s := &schema{id: r.newID(), parent: parent, place: place, plain: true, types: allTypes, length: anySpan, count: anySpan}
	switch {
	case o != nil:
		r.schemas[o] = s
		for _, keyword := range o.names {
			if !r.structure(s, o, keyword) && r.assertion(s, o, keyword) {
				s.plain = false
			}
		}
	case v == false:
		s.types, s.plain = 0, false
	case v != true:
		panic(refusal{fmt.Errorf("the schema at %.200s must be an object or a boolean", s.path())})
	}
	return s
}

// structure reads a keyword that joins schemas, and reports whether it is one.
func (r *reader) structure(s *schema, o *object, keyword string) bool {
	switch v := o.values[keyword]; keyword {
	case "$ref":
		ref := as[string](s, keyword, v, "a string")
		s.all = append(s.all, r.read(r.resolve(s, ref), nil, ref))
	case "allOf":
		s.all = append(s.all, r.readList(s, keyword, v)...)
	case "anyOf", "oneOf":
		s.options = append(s.options, &options{r.newID(), s, keyword == "oneOf", r.readList(s, keyword, v)})
	default:
		return false
	}
	return true
}

// assertion reads a keyword that limits values, and reports whether it is one.
func (r *reader) assertion(s *schema, o *object, keyword string) bool {
	switch v := o.values[keyword]; keyword {
	case "type":
		s.types = readTypes(s, v)
	case "const":
		r.readConstants(s, keyword, []any{v})
	case "enum":
		r.readConstants(s, keyword, as[[]any](s, keyword, v, "an array"))

	case "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum":
		s.bounds = append(s.bounds, bound{readNumber(s, keyword, v), strings.HasSuffix(keyword, "aximum"), keyword[0] == 'e'})
	case "minLength":
		s.length.least = readCount(s, keyword, v)
	case "maxLength":
		s.length.most = readCount(s, keyword, v)
	case "pattern", "format":
		s.patterns = append(s.patterns, pattern{keyword, as[string](s, keyword, v, "a string"), s})

	case "minItems":
		s.count.least = readCount(s, keyword, v)
	case "maxItems":
		s.count.most = readCount(s, keyword, v)
	case "prefixItems":
		s.prefix = r.readList(s, keyword, v)
	case "items":
		if _, tuple := v.([]any); !tuple {
			s.items = r.read(v, s, keyword)
			break
		}
		s.prefix = r.readList(s, keyword, v) // as before draft 2020-12
		if rest, ok := o.values["additionalItems"]; ok {
			s.items = r.read(rest, s, "additionalItems")
		}

	case "properties":
		members := as[*object](s, keyword, v, "an object")
		s.names, s.properties = members.names, map[string]*schema{}
		for _, name := range s.names {
			s.properties[name] = r.read(members.values[name], s, "properties/"+name)
		}
	case "required":
		for _, name := range as[[]any](s, keyword, v, "an array of strings") {
			s.required = append(s.required, as[string](s, keyword, name, "an array of strings"))
		}
	case "additionalProperties":
		s.additional = r.read(v, s, keyword)

	default:
		if slices.Contains(unenforced, keyword) && !saysNothing(keyword, v) {
			s.refuse(keyword, "is not supported")
		}
		if id, _ := v.(string); keyword == "$id" && o != r.root && !strings.HasPrefix(id, "#") {
			s.refuse(keyword, "is supported only at the root")
		}
		return false
	}
	return true
}

// saysNothing recognises the idle keywords that generators of schemas write.
func saysNothing(keyword string, v any) bool {
	return keyword == "uniqueItems" && v == false || keyword == "propertyNames" && canonical(v) == `{"type""string"}`
}

func as[T any](s *schema, keyword string, v any, what string) T {
	value, ok := v.(T)
	if !ok {
		s.refuse(keyword, "must be %s", what)
	}
	return value
}

func (r *reader) readList(s *schema, keyword string, v any) []*schema {
	var list []*schema
	for i, item := range as[[]any](s, keyword, v, "an array of schemas") {
		list = append(list, r.read(item, s, keyword+"/"+strconv.Itoa(i)))
	}
	return list
}

func readTypes(s *schema, v any) (set types) {
	names, isList := v.([]any)
	if !isList {
		names = []any{v}
	}
	for _, item := range names {
		name := as[string](s, "type", item, "a string or an array of strings")
		if typeNames[name] == 0 {
			s.refuse("type", "is %.40q, and must be null, boolean, integer, number, string, array or object", name)
		}
		set |= typeNames[name]
	}
	return set
}

func readNumber(s *schema, keyword string, v any) *big.Rat {
	number, ok := exactly(v)
	if !ok {
		s.refuse(keyword, "must be a number, of at most 400 digits and an exponent within ±400")
	}
	return number
}

func readCount(s *schema, keyword string, v any) int {
	n := readNumber(s, keyword, v)
	if !n.IsInt() || n.Sign() < 0 {
		s.refuse(keyword, "must be a whole number, 0 or more")
	}
	return int(smaller(n.Num(), big.NewInt(endless)).Int64())
}

func (r *reader) readConstants(s *schema, keyword string, values []any) {
	if len(values) > maxChoices {
		s.refuse(keyword, "has %d values, and the limit is %d", len(values), maxChoices)
	}
	c := &constants{values: map[string]any{}}
	for _, v := range values {
		key := canonical(v)
		r.spend(1 + len(key)/16)
		if _, twice := c.values[key]; !twice {
			c.keys, c.values[key] = append(c.keys, key), v
		}
	}
	s.constants = c.and(s.constants)
}

// and returns the values of both sets, either of which may be nil for all values.
func (c *constants) and(o *constants) *constants {
	if c == nil {
		return o
	} else if o == nil {
		return c
	}
	both := &constants{values: map[string]any{}}
	for _, key := range c.keys {
		if v, ok := o.values[key]; ok {
			both.keys, both.values[key] = append(both.keys, key), v
		}
	}
	return both
}

var pointerEscapes = strings.NewReplacer("~1", "/", "~0", "~")

// resolve follows a JSON Pointer from the root.
func (r *reader) resolve(s *schema, ref string) any {
	pointer, err := url.PathUnescape(ref)
	if err != nil || pointer != "#" && !strings.HasPrefix(pointer, "#/") {
		s.refuse("$ref", "is %.200q, and must point within the schema, like #/$defs/name", ref)
	}
	v := r.root
	for _, step := range strings.Split(pointer, "/")[1:] {
		found := false
		switch container := v.(type) {
		case *object:
			v, found = container.values[pointerEscapes.Replace(step)]
		case []any:
			if i, err := strconv.Atoi(step); err == nil && i >= 0 && i < len(container) {
				v, found = container[i], true
			}
		}
		if !found {
			s.refuse("$ref", "is %.200q, which points at nothing", ref)
		}
	}
	return v
}
