package tokenizer

import (
	"errors"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/tidwall/gjson"

	"github.com/shunt/shunt/internal/wordpattern"
)

// A word is a stretch of text that no token reaches out of.
type word struct {
	text  string
	first bool // it starts the whole text
}

func newPreTokenizer(spec gjson.Result) (func([]word) []word, error) {
	switch kind := spec.Get("type").Str; kind {
	case "ByteLevel":
		return newByteLevel(spec)
	case "Metaspace":
		return newMetaspace(spec)
	case "Digits":
		s := splitter{pattern: charPattern(unicode.IsNumber), behavior: contiguous}
		if spec.Get("individual_digits").Bool() {
			s.behavior = isolated
		}
		return s.split, nil
	case "Split":
		p, err := newPattern(spec.Get("pattern"))
		if err != nil {
			return nil, err
		}
		name := spec.Get("behavior").Str
		b, ok := behaviors[name]
		if !ok {
			return nil, unsupported("Split behavior", name)
		}
		return splitter{p, b, spec.Get("invert").Bool()}.split, nil
	default:
		return nil, unsupported("pre-tokenizer", kind)
	}
}

// A behavior is what a splitter does with a delimiter.
type behavior int

const (
	isolated behavior = iota
	removed
	mergedWithPrevious
	mergedWithNext
	contiguous
)

var behaviors = map[string]behavior{
	"Isolated":           isolated,
	"Removed":            removed,
	"MergedWithPrevious": mergedWithPrevious,
	"MergedWithNext":     mergedWithNext,
	"Contiguous":         contiguous,
}

// joins reports whether two neighbours stay one word, given which of them are delimiters.
func (b behavior) joins(left, right bool) bool {
	switch b {
	case mergedWithPrevious:
		return !left && right
	case mergedWithNext:
		return left && !right
	case contiguous:
		return left == right
	default:
		return false
	}
}

// A splitter cuts words at delimiters: the pattern's matches, or if inverted what lies between them.
type splitter struct {
	pattern  pattern
	behavior behavior
	invert   bool
}

func (s splitter) split(words []word) []word {
	var (
		out        = make([]word, 0, len(words))
		w          word
		start, end int  // the part of w that is being gathered
		delimiter  bool // its last piece is one
	)
	flush := func() {
		if start < end && (s.behavior != removed || !delimiter) {
			out = append(out, word{w.text[start:end], w.first && start == 0})
		}
		start = end
	}
	take := func(upTo int, matched bool) {
		if !s.behavior.joins(delimiter, matched != s.invert) {
			flush()
		}
		end, delimiter = upTo, matched != s.invert
	}
	match := func(from, to int) {
		if from > end {
			take(from, false)
		}
		take(to, true)
	}
	for _, w = range words {
		start, end = 0, 0
		s.pattern(w.text, match)
		if end < len(w.text) {
			take(len(w.text), false)
		}
		flush()
	}
	return out
}

// byteChars is the byte-level alphabet. A printable byte of Latin-1 stands for itself, and the others take
// the characters from U+0100 on. charBytes is its inverse, with none for a character outside it.
var byteChars, charBytes = func() (chars [256]rune, bytes [0x144]int16) {
	for r := range bytes {
		bytes[r] = none
	}
	spare := rune(0x100)
	for b := range rune(256) {
		chars[b] = b
		if b <= ' ' || b >= 0x7F && b <= 0xA0 || b == 0xAD {
			chars[b] = spare
			spare++
		}
		bytes[chars[b]] = int16(b)
	}
	return chars, bytes
}()

func newByteLevel(spec gjson.Result) (func([]word) []word, error) {
	var p pipeline[[]word]
	if flag(spec, "add_prefix_space") {
		p = append(p, func(words []word) []word {
			for i, w := range words {
				words[i].text = withPrefix(w.text, " ")
			}
			return words
		})
	}
	if flag(spec, "use_regex") {
		re, err := regexPattern(wordpattern.GPT2)
		if err != nil {
			return nil, err
		}
		p = append(p, splitter{pattern: re}.split)
	}
	return append(p, toByteChars).apply, nil
}

func toByteChars(words []word) []word {
	var b strings.Builder
	for i, w := range words {
		start := b.Len()
		for _, c := range []byte(w.text) {
			b.WriteRune(byteChars[c])
		}
		words[i].text = b.String()[start:]
	}
	return words
}

func withPrefix(s, prefix string) string {
	if strings.HasPrefix(s, prefix) {
		return s
	}
	return prefix + s
}

// metaspaceOptions reads the character that stands for a space, and which words get one in front.
func metaspaceOptions(spec gjson.Result) (space, scheme string, err error) {
	space = strings.Clone(spec.Get("replacement").Str)
	if utf8.RuneCountInString(space) != 1 {
		return "", "", errors.New("the replacement of Metaspace must be one character")
	}
	scheme = spec.Get("prepend_scheme").Str
	switch {
	case !flag(spec, "add_prefix_space"):
		return space, "never", nil
	case scheme == "":
		return space, "always", nil
	case scheme == "always", scheme == "first", scheme == "never":
		return space, scheme, nil
	default:
		return "", "", unsupported("Metaspace prepend_scheme", scheme)
	}
}

func newMetaspace(spec gjson.Result) (func([]word) []word, error) {
	space, scheme, err := metaspaceOptions(spec)
	if err != nil {
		return nil, err
	}
	always, first := scheme == "always", scheme == "first"
	p := pipeline[[]word]{func(words []word) []word {
		for i, w := range words {
			words[i].text = strings.ReplaceAll(w.text, " ", space)
			if always || first && w.first {
				words[i].text = withPrefix(words[i].text, space)
			}
		}
		return words
	}}
	if flag(spec, "split") {
		p = append(p, splitter{pattern: literalPattern(space), behavior: mergedWithNext}.split)
	}
	return p.apply, nil
}
