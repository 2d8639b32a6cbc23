package jinja

import (
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"

	"golang.org/x/text/cases"
	"golang.org/x/text/language"
)

// method returns one of Python's methods, bound to object, or nil.
func method(object any, name string) Func {
	switch o := object.(type) {
	case string, markup:
		return bound(stringMethods[name], asString(o))
	case *List:
		return bound(listMethods[name], o)
	case *Dict:
		return bound(dictMethods[name], o)
	}
	return nil
}

func bound[T any](m func(T, Args) any, object T) Func {
	if m == nil {
		return nil
	}
	return func(a Args) any { return m(object, a) }
}

var stringMethods = map[string]func(string, Args) any{
	"strip":      stripper(strings.TrimFunc),
	"lstrip":     stripper(strings.TrimLeftFunc),
	"rstrip":     stripper(strings.TrimRightFunc),
	"startswith": affixTest(strings.HasPrefix),
	"endswith":   affixTest(strings.HasSuffix),
	"find":       finder(strings.Index),
	"rfind":      finder(strings.LastIndex),
	"split":      func(s string, a Args) any { return listOf(split(s, a)) },
	"rsplit":     rsplit,
	"splitlines": func(s string, a Args) any { a.bind(); return listOf(splitLines(s)) },
	"replace":    replace,
	"format":     braceFormat,
	"lower":      func(s string, _ Args) any { return lower(s) },
	"upper":      func(s string, _ Args) any { return upper(s) },
	"capitalize": func(s string, _ Args) any { return capitalize(s) },
	"title":      func(s string, _ Args) any { return letters.ReplaceAllStringFunc(s, capitalize) },
	"isdigit":    func(s string, _ Args) any { return s != "" && strings.TrimFunc(s, unicode.IsDigit) == "" },
	"isspace":    func(s string, _ Args) any { return s != "" && TrimRight(s) == "" },

	"count":        func(s string, a Args) any { return strings.Count(s, onlyString(a)) },
	"removeprefix": func(s string, a Args) any { return strings.TrimPrefix(s, onlyString(a)) },
	"removesuffix": func(s string, a Args) any { return strings.TrimSuffix(s, onlyString(a)) },
	"join":         func(s string, a Args) any { return join(iterate(a.bind("items")[0]), s, asString) },
}

var listMethods = map[string]func(*List, Args) any{
	"append": func(l *List, a Args) any {
		l.Items = append(l.Items, a.bind("item")[0])
		return nil
	},
	"extend": func(l *List, a Args) any {
		more := iterate(a.bind("items")[0])
		checkSize(len(l.Items)+len(more), bytesPerStep)
		l.Items = append(l.Items, more...)
		return nil
	},
	"pop": func(l *List, a Args) any {
		i := asInt(or(a.bind("index")[0], -1))
		if i < 0 {
			i += len(l.Items)
		}
		if i < 0 || i >= len(l.Items) {
			panic(fail("pop from outside a list"))
		}
		v := l.Items[i]
		l.Items = slices.Concat(l.Items[:i], l.Items[i+1:])
		return v
	},
}

var dictMethods = map[string]func(*Dict, Args) any{
	"items":  func(d *Dict, _ Args) any { return &List{Items: d.pairs()} },
	"keys":   func(d *Dict, _ Args) any { return &List{Items: slices.Clone(d.keys)} },
	"values": func(d *Dict, _ Args) any { return &List{Items: mapItems(d.keys, d.at)} },
	"get": func(d *Dict, a Args) any {
		args := a.bind("key", "default")
		if v, ok := d.Get(args[0]); ok {
			return v
		}
		return or(args[1], nil)
	},
}

func onlyString(a Args) string { return asString(a.bind("text")[0]) }

func stripper(trim func(string, func(rune) bool) string) func(string, Args) any {
	return func(s string, a Args) any {
		chars := or(a.bind("chars")[0], nil)
		if chars == nil {
			return trim(s, isSpace)
		}
		return trim(s, func(r rune) bool { return strings.ContainsRune(asString(chars), r) })
	}
}

func affixTest(has func(s, affix string) bool) func(string, Args) any {
	return func(s string, a Args) any {
		affix := a.bind("affix")[0]
		if choices, ok := affix.(*List); ok {
			return slices.ContainsFunc(choices.Items, func(v any) bool { return has(s, asString(v)) })
		}
		return has(s, asString(affix))
	}
}

func finder(index func(s, part string) int) func(string, Args) any {
	return func(s string, a Args) any {
		if i := index(s, onlyString(a)); i >= 0 {
			return utf8.RuneCountInString(s[:i])
		}
		return -1
	}
}

func split(s string, a Args) []string {
	args := a.bind("sep", "maxsplit")
	limit := min(asInt(or(args[1], -1)), len(s))
	if limit < 0 {
		limit = len(s)
	}
	if separator := or(args[0], nil); separator != nil {
		if asString(separator) == "" {
			panic(fail("cannot split at an empty separator"))
		}
		return strings.SplitN(s, asString(separator), min(limit, strings.Count(s, asString(separator)))+1)
	}
	var parts []string
	for s = strings.TrimLeftFunc(s, isSpace); s != ""; s = strings.TrimLeftFunc(s, isSpace) {
		end := strings.IndexFunc(s, isSpace)
		if end < 0 || len(parts) == limit {
			end = len(s)
		}
		parts, s = append(parts, s[:end]), s[end:]
	}
	return parts
}

// rsplit is split in a mirror.
func rsplit(s string, a Args) any {
	args := a.bind("sep", "maxsplit")
	if isString(args[0]) {
		args[0] = reverse(asString(args[0]))
	}
	parts := split(reverse(s), Args{positional: args})
	slices.Reverse(parts)
	for i, part := range parts {
		parts[i] = reverse(part)
	}
	return listOf(parts)
}

func reverse(s string) string { return string(sliceOf([]rune(s), nil, nil, -1)) }

var (
	lineBreak = regexp.MustCompile(`\r\n|[\n\r\v\f\x1c-\x1e\x85\x{2028}\x{2029}]`)
	letters   = regexp.MustCompile(`[\p{Lu}\p{Ll}\p{Lt}]+`)
)

func splitLines(s string) []string {
	lines := lineBreak.Split(s, -1)
	if lines[len(lines)-1] == "" {
		return lines[:len(lines)-1]
	}
	return lines
}

func replace(s string, a Args) any {
	args := a.bind("old", "new", "count")
	old, with := asString(args[0]), asString(args[1])
	checkSize(strings.Count(s, old), len(with))
	return strings.Replace(s, old, with, asInt(or(args[2], -1)))
}

func join(items []any, separator string, text func(any) string) string {
	parts, size := make([]string, len(items)), 0
	for i, item := range items {
		parts[i] = text(item)
		size += len(parts[i]) + len(separator)
		checkSize(size, 1)
	}
	return strings.Join(parts, separator)
}

func lower(s string) string { return cases.Lower(language.Und).String(s) }
func upper(s string) string { return cases.Upper(language.Und).String(s) }

func capitalize(s string) string {
	_, n := utf8.DecodeRuneInString(s)
	return cases.Title(language.Und).String(s[:n]) + lower(s[n:])
}

var (
	braceField   = regexp.MustCompile(`\{\{|\}\}|\{[^{}]*\}`)
	percentField = regexp.MustCompile(`(?s)%.?`)
)

// braceFormat is str.format, for fields with no conversion or width.
func braceFormat(s string, a Args) any {
	next := 0
	return braceField.ReplaceAllStringFunc(s, func(field string) string {
		if field == "{{" || field == "}}" {
			return field[:1]
		}
		name := field[1 : len(field)-1]
		if name == "" {
			name = strconv.Itoa(next)
			next++
		}
		if i, err := strconv.Atoi(name); err == nil && i >= 0 && i < len(a.positional) {
			return str(a.positional[i])
		}
		if i := slices.Index(a.names, name); i >= 0 {
			return str(a.named[i])
		}
		panic(fail("the field %.40q has no argument, or is not supported", field))
	})
}

// percentFormat is the % operator, for %s and %d.
func percentFormat(s string, values []any) string {
	s = percentField.ReplaceAllStringFunc(s, func(field string) string {
		if field == "%%" {
			return "%"
		}
		if len(values) == 0 || field != "%s" && (field != "%d" || !is[int](values[0])) {
			panic(fail("the field %q has no argument, or is not supported", field))
		}
		text := str(values[0])
		values = values[1:]
		return text
	})
	if len(values) > 0 {
		panic(fail("a format has more arguments than fields"))
	}
	return s
}
