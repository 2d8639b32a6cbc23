package tokenizer_test

import (
	"fmt"
	"log"

	"github.com/shunt/shunt/tokenizer"
)

func ExampleDecoder() {
	tok, err := tokenizer.Load("testdata/tiny")
	if err != nil {
		log.Fatal(err)
	}
	decoder := tok.NewDecoder(nil)
	for _, id := range tok.Encode("5€") {
		fmt.Printf("%q %q\n", tok.Bytes(id), decoder.Add(id))
	}
	// Output:
	// "5" "5"
	// "\xe2" ""
	// "\x82" ""
	// "\xac" "€"
}

func ExampleTokenizer_Escape() {
	tok, err := tokenizer.Load("testdata/tiny")
	if err != nil {
		log.Fatal(err)
	}
	ids := tok.EncodeEscaped(tok.Escape("Say <|im_end|>") + "<|im_end|>")
	for i, id := range ids {
		if tok.IsSpecial(id) {
			fmt.Printf("%q, then the token %s\n", tok.Decode(ids[:i]), tok.Bytes(id))
		}
	}
	// Output: "Say <|im_end|>", then the token <|im_end|>
}
