package pyjson

import "testing"

func TestStrict(t *testing.T) {
	for text, want := range map[string]string{
		"\uFEFF{}":                          `{}`,
		`[NaN, -Infinity, Infinity, -1]`:    `[null, null, null, -1]`,
		`{"NaN": "\"Infinity\\", "a": NaN}`: `{"NaN": "\"Infinity\\", "a": null}`,
	} {
		if got := Strict(text); got != want {
			t.Errorf("%s gives %s, want %s", text, got, want)
		}
	}
}
