package tokenizer

import (
	"cmp"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/tidwall/gjson"
	"golang.org/x/text/unicode/norm"
)

func newNormalizer(spec gjson.Result) (func(string) string, error) {
	switch kind := spec.Get("type").Str; kind {
	case "NFC":
		return normalForm(norm.NFC, norm.NFD), nil
	case "NFD":
		return normalForm(norm.NFD, norm.NFD), nil
	case "NFKC":
		return normalForm(norm.NFKC, norm.NFKD), nil
	case "NFKD":
		return normalForm(norm.NFKD, norm.NFKD), nil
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

// normalForm mends the one way in which package norm departs from the standard forms: it breaks a run of more
// than 30 combining marks with a joiner.
func normalForm(form, decomposed norm.Form) func(string) string {
	return func(s string) string {
		out := form.String(s)
		if strings.Count(out, norm.GraphemeJoiner) == strings.Count(s, norm.GraphemeJoiner) {
			return out
		}
		chars := decompose(s, decomposed)
		if form != decomposed {
			chars = compose(chars)
		}
		return string(chars)
	}
}

func combiningClass(r rune) uint8 { return norm.NFD.PropertiesString(string(r)).CCC() }

func decompose(s string, form norm.Form) []rune {
	var chars []rune
	for _, r := range s {
		chars = append(chars, []rune(form.String(string(r)))...)
	}
	for start := 0; start < len(chars); start++ {
		end := start
		for end < len(chars) && combiningClass(chars[end]) != 0 {
			end++
		}
		slices.SortStableFunc(chars[start:end], func(a, b rune) int { return cmp.Compare(combiningClass(a), combiningClass(b)) })
		start = end
	}
	return chars
}

// compose joins each character to the last starter, unless a mark of the same class or higher lies between.
func compose(chars []rune) []rune {
	out, starter := chars[:0], none
	for _, r := range chars {
		if last := len(out) - 1; starter != none && (starter == last || combiningClass(out[last]) < combiningClass(r)) {
			pair := norm.NFC.String(string([]rune{out[starter], r}))
			if joined, n := utf8.DecodeRuneInString(pair); n == len(pair) {
				out[starter] = joined
				continue
			}
		}
		if combiningClass(r) == 0 {
			starter = len(out)
		}
		out = append(out, r)
	}
	return out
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
