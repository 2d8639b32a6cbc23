// Package pyjson lets a strict parser read the JSON files that come with a model, which Python wrote.
package pyjson

import (
	"regexp"
	"strings"
)

var stringOrNonFinite = regexp.MustCompile(`"(?:[^"\\]|\\.)*"|-?Infinity|NaN`)

// Strict drops a byte-order mark, and puts null for Infinity and NaN. Strings stay as they are.
func Strict(text string) string {
	if text = strings.TrimPrefix(text, "\uFEFF"); !strings.Contains(text, "Infinity") && !strings.Contains(text, "NaN") {
		return text // the pattern is slow on megabytes of added tokens
	}
	return stringOrNonFinite.ReplaceAllStringFunc(text, func(found string) string {
		if found[0] == '"' {
			return found
		}
		return "null"
	})
}
