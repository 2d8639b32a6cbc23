package grammar

import (
	"errors"
	"fmt"
	"regexp/syntax"
	"slices"
	"unicode"
)

// Regex matches the texts that a regular expression matches from start to end. The syntax is that of Go's regexp
// (RE2), with no backreferences or lookaround, and at most 8 KiB. It refuses \b and \B, and ^ and $ anywhere but
// at the ends, where they change nothing.
func Regex(pattern string) (Expr, error) {
	re, err := parsePattern(pattern)
	if err != nil {
		return Expr{}, err
	}
	work := 0
	t := translator{spell: class.node, classes: map[string]*node{}, padding: empty, work: &work}
	n, err := t.translate(re, true, true)
	if err == nil && n == nothing {
		err = errors.New("the regular expression matches nothing")
	}
	return Expr{n}, err
}

func parsePattern(pattern string) (*syntax.Regexp, error) {
	if len(pattern) > maxPatternBytes {
		return nil, fmt.Errorf("the regular expression has %d bytes, and the limit is %d", len(pattern), maxPatternBytes)
	}
	return syntax.Parse(pattern, syntax.Perl)
}

// translator turns regular expressions into nodes.
type translator struct {
	spell   func(class) *node // how a character is written
	classes map[string]*node  // what spell has returned
	padding *node             // what may stand at an end that has no anchor
	work    *int
}

var (
	allCharacters = class{0, unicode.MaxRune}
	errTooLarge   = fmt.Errorf("it has more than the limit of %d parts", maxSchemaWork)
)

func (t translator) class(c class) *node {
	key := c.key(0)
	if t.classes[key] == nil {
		*t.work += 16 + len(c)
		t.classes[key] = t.spell(c)
	}
	return t.classes[key]
}

// translate takes a part of an expression, and whether that part starts and ends the whole.
func (t translator) translate(re *syntax.Regexp, first, last bool) (*node, error) {
	if *t.work += 1 + len(re.Rune)/16; *t.work > maxSchemaWork {
		return nil, fmt.Errorf("the regular expression is too large: %w", errTooLarge)
	}
	subs := make([]*node, len(re.Sub))
	for i, sub := range re.Sub {
		var err error
		switch re.Op {
		case syntax.OpConcat:
			subs[i], err = t.translate(sub, first && i == 0, last && i == len(subs)-1)
		case syntax.OpAlternate, syntax.OpCapture:
			subs[i], err = t.translate(sub, first, last)
		default:
			subs[i], err = t.translate(sub, false, false)
		}
		if err != nil {
			return nil, err
		}
	}

	n := empty
	switch re.Op {
	case syntax.OpConcat:
		return seq(subs...), nil
	case syntax.OpAlternate, syntax.OpCapture, syntax.OpNoMatch:
		return alt(subs...), nil
	case syntax.OpEmptyMatch:
	case syntax.OpBeginText, syntax.OpBeginLine:
		if !first {
			return nil, errors.New("^ is supported only at the start of a regular expression")
		}
		first = false
	case syntax.OpEndText, syntax.OpEndLine:
		if !last {
			return nil, errors.New("$ is supported only at the end of a regular expression")
		}
		last = false
	case syntax.OpLiteral:
		for _, r := range re.Rune {
			subs = append(subs, t.class(cases(r, re.Flags&syntax.FoldCase != 0)))
		}
		n = seq(subs...)
	case syntax.OpCharClass:
		n = t.class(re.Rune)
	case syntax.OpAnyChar:
		n = t.class(allCharacters)
	case syntax.OpAnyCharNotNL:
		n = t.class(allCharacters.without('\n'))
	case syntax.OpStar, syntax.OpPlus, syntax.OpQuest, syntax.OpRepeat:
		least, most := repetitions(re)
		n = repeat(subs[0], least, most)
	default:
		return nil, fmt.Errorf("%s is not supported in a regular expression", re)
	}
	if first {
		n = seq(t.padding, n)
	}
	if last {
		n = seq(n, t.padding)
	}
	return n, nil
}

// cases returns the class of a character, in all its cases if fold is set.
func cases(r rune, fold bool) class {
	c := class{r, r}
	for other := unicode.SimpleFold(r); fold && other != r; other = unicode.SimpleFold(other) {
		c = append(c, other, other)
	}
	slices.Sort(c)
	return c
}

func repetitions(re *syntax.Regexp) (least, most int) {
	switch re.Op {
	case syntax.OpStar:
		return 0, Unbounded
	case syntax.OpPlus:
		return 1, Unbounded
	case syntax.OpQuest:
		return 0, 1
	default:
		return re.Min, re.Max
	}
}
