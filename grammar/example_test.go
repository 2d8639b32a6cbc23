package grammar_test

import (
	"fmt"
	"log"

	"github.com/shunt/shunt/grammar"
)

// words is a tokenizer whose last two tokens are special.
type words []string

func (w words) Size() int               { return len(w) }
func (w words) Bytes(id int32) []byte   { return []byte(w[id]) }
func (w words) IsSpecial(id int32) bool { return int(id) >= len(w)-2 }

// A model reasons freely, then answers with JSON.
func Example() {
	tokens := words{"Hm", `{"ok":`, "true", "7", "}", "[/THINK]", "</s>"}
	vocabulary := grammar.NewVocabulary(tokens)
	answer, err := grammar.JSONSchema([]byte(`{"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}`))
	if err != nil {
		log.Fatal(err)
	}
	g, err := vocabulary.Compile(grammar.Sequence(vocabulary.Until("[/THINK]"), answer))
	if err != nil {
		log.Fatal(err)
	}

	matcher, mask := g.Matcher([]int32{6}), make([]uint32, 1)
	for _, drawn := range []int32{0, 5, 1, 2, 4, 6} {
		matcher.Mask(mask)
		var allowed []string
		for id, token := range tokens {
			if mask[id/32]>>(id%32)&1 != 0 {
				allowed = append(allowed, token)
			}
		}
		fmt.Println(allowed)
		if err := matcher.Accept(drawn); err != nil {
			log.Fatal(err)
		}
	}
	// Output:
	// [Hm {"ok": true 7 } [/THINK]]
	// [Hm {"ok": true 7 } [/THINK]]
	// [{"ok":]
	// [true]
	// [}]
	// [</s>]
}
