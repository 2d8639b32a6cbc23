package tokenizer

import (
	"strings"

	"github.com/tidwall/gjson"
	"golang.org/x/text/unicode/norm"
)

func newNormalizer(spec gjson.Result) (func(string) string, error) {
	switch kind := spec.Get("type").Str; kind {
	case "NFC":
		return norm.NFC.String, nil
	case "NFD":
		return norm.NFD.String, nil
	case "NFKC":
		return norm.NFKC.String, nil
	case "NFKD":
		return norm.NFKD.String, nil
	case "Lowercase":
		return lowercase, nil
	case "Prepend":
		prefix := strings.Clone(spec.Get("prepend").Str)
		return func(s string) string {
			if s == "" {
				return s
			}
			return prefix + s
		}, nil
	case "Replace":
		return newReplace(spec)
	default:
		return nil, unsupported("normalizer", kind)
	}
}

// lowercase maps each character by itself. Only İ becomes two, which strings.ToLower does not allow for.
func lowercase(s string) string { return strings.ToLower(strings.ReplaceAll(s, "İ", "i\u0307")) }

// newReplace builds the Replace stage of a normalizer or a decoder.
func newReplace(spec gjson.Result) (func(string) string, error) {
	p, err := newPattern(spec.Get("pattern"))
	if err != nil {
		return nil, err
	}
	content := strings.Clone(spec.Get("content").Str)
	return func(s string) string {
		var b strings.Builder
		done := 0
		p(s, func(start, end int) {
			b.WriteString(s[done:start])
			b.WriteString(content)
			done = end
		})
		b.WriteString(s[done:])
		return b.String()
	}, nil
}
