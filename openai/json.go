package openai

import (
	"bytes"
	"encoding/json"
)

// dict is a JSON object that is written once and has no shape worth a name.
type dict = map[string]any

// null is JSON's null, in a field that is left out when it holds nothing.
var null = (*string)(nil)

// orNull makes the zero value JSON's null.
func orNull[T comparable](v T) *T {
	var zero T
	if v == zero {
		return nil
	}
	return &v
}

// encode returns v as one line of JSON. Nothing that this package builds can fail to encode.
func encode(v any) json.RawMessage {
	var b bytes.Buffer
	enc := json.NewEncoder(&b)
	enc.SetEscapeHTML(false)
	if err := enc.Encode(v); err != nil {
		panic(err)
	}
	return bytes.TrimSuffix(b.Bytes(), []byte("\n"))
}
