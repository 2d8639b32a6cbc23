package tokenizer

import (
	"errors"
	"fmt"
	"strings"
	"unicode/utf8"

	"github.com/dlclark/regexp2/v2"
	"github.com/tidwall/gjson"
)

// A pattern reports its matches in a text, from left to right, as byte offsets.
type pattern func(text string, match func(start, end int))

func newPattern(spec gjson.Result) (pattern, error) {
	if expr := spec.Get("Regex").Str; expr != "" {
		return regexPattern(strings.Clone(expr))
	}
	if literal := spec.Get("String").Str; literal != "" {
		return literalPattern(strings.Clone(literal)), nil
	}
	return nil, errors.New("a pattern is empty, or is neither a String nor a Regex")
}

func literalPattern(literal string) pattern {
	return func(text string, match func(start, end int)) {
		for end := 0; ; {
			i := strings.Index(text[end:], literal)
			if i < 0 {
				return
			}
			end += i + len(literal)
			match(end-len(literal), end)
		}
	}
}

// charPattern matches single characters.
func charPattern(in func(rune) bool) pattern {
	return func(text string, match func(start, end int)) {
		for i, r := range text {
			if in(r) {
				match(i, i+utf8.RuneLen(r))
			}
		}
	}
}

// regexPattern compiles an expression in Oniguruma's syntax.
func regexPattern(expr string) (pattern, error) {
	re, err := regexp2.Compile(expr, regexp2.Multiline, regexp2.OptionMaxBacktrackingStackSize(-1))
	if err != nil {
		return nil, fmt.Errorf("the regular expression %q is not supported: %w", expr, err)
	}
	return func(text string, match func(start, end int)) {
		runes := []rune(text)
		char, offset := 0, 0
		advance := func(to int) int {
			for ; char < to; char++ {
				offset += utf8.RuneLen(runes[char])
			}
			return offset
		}
		// The search has no time or stack limit, and nothing else can fail it.
		_ = re.FindRunesMatches(runes, 0, func(m regexp2.MatchView) bool {
			start, length, _ := m.GroupRange(0)
			match(advance(start), advance(start+length))
			return true
		})
	}, nil
}
