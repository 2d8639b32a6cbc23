package grammar

import (
	"fmt"
	"strings"
	"testing"
)

func TestSchemas(t *testing.T) {
	for _, c := range []struct {
		schema  string
		yes, no []string
	}{
		{
			`{"type":"object","properties":{"b":{"type":"integer","format":"int32"},"a":{"type":"null"}},"x-order":1,"title":"T"}`,
			[]string{`{}`, `{"a":null}`, "{\n\t\"b\": 1,\n\t\"a\": null\n}"},
			[]string{`{"a":null,"b":1}`, `{"c":1}`, `{"b":1,}`, `{,"a":null}`, ` {}`, `{  "b":1}`, "{}\n"},
		},
		{
			`{"properties":{"a":{"type":"null"}},"additionalProperties":{"type":"integer"}}`,
			[]string{`{"a":null,"ab":1,"":2,"b\n":3}`}, []string{`{"a":1}`, `{"\u0061":1}`, `{"a":null,"a":1}`},
		},
		{
			`{"type":"string","minLength":2,"maxLength":2}`,
			[]string{`"é😀"`, `"\ud83d\ude00\n"`, `"\u00E9\/"`}, []string{`"\ud83d\ude00"`, `"a\ud83d"`, `"a\ude00"`, "\"a\n\"", `"abc"`},
		},
		{
			`{"items":[{"type":"null"}],"additionalItems":{"const":1},"uniqueItems":false,"maxItems":1e3}`,
			[]string{`[null,1]`, "[null" + strings.Repeat(",1", 999) + "]"}, []string{`[1]`, `[null,null]`, "[null" + strings.Repeat(",1", 1000) + "]"},
		},
		{
			`{"oneOf":[{"$ref":"#/definitions/a%20cat"},{"properties":{"kind":{"enum":["dog"]}},"required":["kind"]}],"type":"object",
			  "definitions":{"a cat":{"properties":{"kind":{"const":"cat"},"kitten":{"$ref":"#"}},"required":["kind"]},"unused":{"not":{}}}}`,
			[]string{`{"kind":"cat","kitten":{"kind":"dog"}}`}, []string{`{"kind":"dog","kitten":{"kind":"dog"}}`, `{}`},
		},
		{
			`{"type":"object","properties":{"endless":{"$ref":"#/$defs/e"},"not":{"type":"null"}},
			  "$defs":{"e":{"type":"array","items":{"$ref":"#/$defs/e"},"minItems":1}}}`,
			[]string{`{"not":null}`}, []string{`{"endless":[]}`},
		},
		{`{"type":"object","propertyNames":{"type":"string"}}`, []string{`{"x":[{}]}`}, []string{`[]`}},
		{`{"enum":[1.0,2,"2"],"allOf":[{"enum":[1,2]}],"type":"integer"}`, []string{`2`}, []string{`"2"`}},
		{`{"type":"string","pattern":"^id-[a-z]+$","maxLength":5}`, []string{`"id-ab"`}, []string{`"id-abc"`, `"id-"`}},
	} {
		e, err := JSONSchema([]byte(c.schema))
		if err != nil {
			t.Errorf("%s: %v", c.schema, err)
			continue
		}
		g := must(toy.Compile(e))
		for i, s := range append(c.yes, c.no...) {
			if want := i < len(c.yes); matches(g, s) != want {
				t.Errorf("%s on %.60s: want %t", c.schema, s, want)
			}
		}
	}
}

func numbered(n int, format string) string {
	parts := make([]string, n)
	for i := range parts {
		parts[i] = strings.ReplaceAll(format, "N", fmt.Sprint(i))
	}
	return strings.Join(parts, ",")
}

var schemaRefusals = []struct{ schema, want string }{
	{`{"properties":{"a":{"items":{"multipleOf":2}}}}`, `"multipleOf" at #/properties/a/items is not supported`},
	{`{"$ref":"#/$defs/a","$defs":{"a":{"anyOf":[{"uniqueItems":true}]}}}`, `"uniqueItems" at #/$defs/a/anyOf/0 is not`},
	{`{"format":"iri"}`, `"format" at # is "iri"`},
	{`{"pattern":"(?!a)"}`, `"pattern" at # is not supported: error parsing`},
	{`{"pattern":"a","format":"date"}`, "together with another"},
	{`{"pattern":"^a+b+$","maxLength":5}`, "together with this minLength or maxLength"},
	{`{"oneOf":[{"type":"number"},{"type":"integer"}]}`, `"oneOf" at #`},
	{`{"const":{},"required":["a"]}`, "array or object"},
	{`{"$ref":"other.json"}`, "must point within"},
	{`{"$ref":"#/$defs/absent"}`, "points at nothing"},
	{`{"anyOf":[{"$ref":"#"},{"type":"null"}]}`, "leads back to itself"},
	{`{"items":{"$id":"inner"}}`, `"$id" at #/items`},
	{`{"type":"object","properties":{"a":{"$ref":"#"}},"required":["a"]}`, "no value can satisfy"},
	{`{"type":"integer","minimum":0.1,"maximum":0.9}`, "no value can satisfy"},
	{`false`, "no value can satisfy"},
	{`{"type":"float"}`, `"type" at # is "float"`},
	{`{"required":true}`, "must be an array of strings"},
	{`{"minLength":-1}`, "must be a whole number"},
	{`{"exclusiveMinimum":true}`, "must be a number"},
	{`{"minimum":1e999999999}`, "exponent within"},
	{`{"items":[3]}`, "#/items/0 must be an object or a boolean"},
	{`[]`, "# must be an object"},
	{``, "unexpected EOF"},
	{`{"a":`, "unexpected EOF"},
	{`{} {}`, "more follows"},

	{strings.Repeat(" ", 1<<20) + "{}", "the limit is 1048576"},
	{strings.Repeat(`{"items":`, 10_000), "limit of 128 levels"},
	{`{"enum":[` + numbered(10_001, "N") + `]}`, "the limit is 10000"},
	{`{"allOf":[` + numbered(40, `{"anyOf":[{"minimum":N},{"minLength":N}]}`) + `]}`, "limit of 200000 parts"},
	{`{"oneOf":[` + numbered(5000, `{"const":N}`) + `]}`, "limit of 200000 parts"},
	{`{"anyOf":[` + numbered(5000, `{"pattern":"[\\pL\\x{N}]"}`) + `]}`, "limit of 200000 parts"},
}

func TestSchemaRefusals(t *testing.T) {
	check := func(schema, want string) {
		if _, err := JSONSchema([]byte(schema)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.80s: got %v, want %q", schema, err, want)
		}
	}
	for _, c := range schemaRefusals {
		check(c.schema, c.want)
	}
	for _, keyword := range unenforced {
		check(fmt.Sprintf(`{%q:{}}`, keyword), fmt.Sprintf("%q at # is not supported", keyword))
	}
}

func TestLargeSchemas(t *testing.T) {
	for schema, text := range map[string]string{
		`{"properties":{` + numbered(2000, `"fieldN":{"type":["string","null"],"maxLength":50}`) + `}}`: `{"field7":"a","field1999":null}`,
		`{"properties":{` + numbered(300, `"pN":{"type":"number","minimum":0,"maximum":N.5}`) + `}}`:    `{"p299":299.25}`,
		`{"properties":{` + numbered(200, `"pN":{"type":"string","format":"date-time"}`) + `}}`:         `{"p9":"2024-01-01T00:00:00Z"}`,
		`{"enum":[` + numbered(10_000, `"value N"`) + `]}`:                                              `"value 9999"`,
	} {
		m := must(toy.Compile(must(JSONSchema([]byte(schema))))).Matcher([]int32{eos})
		for _, b := range []byte(text) {
			if ids := allowed(m); ids == nil || m.Accept(int32(b)) != nil {
				t.Fatalf("%.40s stops at %q of %s: %v", schema, b, text, m.Err())
			}
		}
	}
}

func BenchmarkRefusal(b *testing.B) {
	for _, c := range schemaRefusals[len(schemaRefusals)-6:] {
		b.Run(c.want, func(b *testing.B) {
			b.ReportAllocs()
			for b.Loop() {
				if _, err := JSONSchema([]byte(c.schema)); err == nil {
					b.Fatal("accepted")
				}
			}
		})
	}
}
