package tokenizer

import (
	"errors"
	"fmt"
	"regexp"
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
	var re *regexp2.Regexp
	translated, err := translate(expr)
	if err == nil {
		re, err = regexp2.Compile(translated, regexp2.Multiline, regexp2.OptionMaxBacktrackingStackSize(-1))
	}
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

const (
	escapeSyntax = `\\[pP]\{[^}]*\}|\\.`
	classSyntax  = `(?:\\.|[^\\\[\]&]|&[^\\\[\]&])+&?` // what stands inside a class that holds no other
)

var (
	// atomSyntax is a plain class; a class less another; an escape; a group's flags; or any other character. A
	// count with a plus after it may follow.
	atomSyntax = regexp.MustCompile(`(?s)(\[` + classSyntax + `\]|\[(` + classSyntax + `)&&\[\^(` + classSyntax + `)\]\]|` +
		escapeSyntax + `|\(\?[a-z-]+|.)(\{[\d,]+\}\+)?`)
	// otherMeaning is syntax that both engines accept, and read in different ways.
	otherMeaning = regexp.MustCompile(`^\[$|^\(\?i?[^i]|^(?:\\.|[^\\])*?\\[wWbBhH]`)
)

// translate rewrites an expression of Oniguruma's for regexp2, or says which part it cannot.
func translate(expr string) (string, error) {
	var b strings.Builder
	for _, m := range atomSyntax.FindAllStringSubmatch(expr, -1) {
		atom, class, less, count := m[1], m[2], m[3], m[4]
		if otherMeaning.MatchString(atom) || atom == ")" && count != "" {
			return "", fmt.Errorf("it uses %s", m[0])
		}
		if class != "" {
			atom = "(?:(?![" + less + "])[" + class + "])"
		}
		if count != "" { // the plus repeats the count, where elsewhere it would make the count possessive
			atom = "(?:" + atom + strings.TrimSuffix(count, "+") + ")+"
		}
		b.WriteString(atom)
	}
	return b.String(), nil
}
