package jinja

import (
	"math"
	"slices"
	"strings"
)

var htmlEscapes = strings.NewReplacer("&", "&amp;", "<", "&lt;", ">", "&gt;", `"`, "&#34;", "'", "&#39;")

func toMarkup(v any) markup {
	if m, ok := v.(markup); ok {
		return m
	}
	return markup(htmlEscapes.Replace(str(v)))
}

func operate(op string, a, b any) any {
	list, isList := a.(*List)
	switch {
	case op == "~":
		return str(a) + str(b)
	case op == "+" && is[string](a) && is[string](b):
		return asString(a) + asString(b)
	case op == "+" && isString(a) && isString(b):
		return toMarkup(a) + toMarkup(b)
	case op == "+" && isList && is[*List](b):
		return &List{Items: slices.Concat(list.Items, iterate(b)), tuple: list.tuple}
	case op == "*" && isString(a):
		return repeat(asString(a), asInt(b))
	case op == "*" && isList:
		checkSize(asInt(b), len(list.Items)*bytesPerStep)
		return &List{Items: slices.Repeat(list.Items, max(0, asInt(b))), tuple: list.tuple}
	case op == "*" && (isString(b) || is[*List](b)):
		return operate(op, b, a)
	case op == "%" && isString(a):
		if values, ok := b.(*List); ok && values.tuple {
			return percentFormat(asString(a), values.Items)
		}
		return percentFormat(asString(a), []any{b})
	}
	return calculate(op, a, b)
}

func repeat(text string, count int) string {
	checkSize(count, len(text))
	return strings.Repeat(text, max(0, count))
}

// calculate works in float64 and returns an int where Python would. It fails where that would lose digits.
func calculate(op string, a, b any) any {
	x, numberA := number(a)
	y, numberB := number(b)
	if !numberA || !numberB {
		panic(fail("cannot apply %s to %s and %s", op, describe(a), describe(b)))
	}
	if y == 0 && (op == "/" || op == "//" || op == "%") {
		panic(fail("division by zero"))
	}
	remainder := math.Mod(x, y)
	if remainder != 0 && remainder < 0 != (y < 0) {
		remainder += y
	}
	var result float64
	switch op {
	case "+":
		result = x + y
	case "-":
		result = x - y
	case "*":
		result = x * y
	case "/":
		return x / y
	case "//":
		result = math.Round((x - remainder) / y)
	case "%":
		result = remainder
	case "**":
		result = math.Pow(x, y)
	}
	if is[float64](a) || is[float64](b) || op == "**" && y < 0 {
		return result
	}
	if max(math.Abs(x), math.Abs(y), math.Abs(result)) >= 1<<53 {
		panic(fail("arithmetic on integers from 2**53 on is not supported"))
	}
	return int(result)
}

// attribute is object.name: a method if there is one, and an item otherwise.
func attribute(object any, name string) any {
	if m := method(object, name); m != nil {
		return m
	}
	return item(object, name)
}

// item is object[key]: an item if there is one, and a method otherwise.
func item(object, key any) any {
	name, _ := key.(string)
	switch o := object.(type) {
	case undefined:
		panic(fail("cannot look into %s", describe(o)))
	case namespace:
		if v, ok := o.attributes.Get(key); ok {
			return v
		}
	case *loop:
		return o.attribute(name)
	case *Dict:
		if v, ok := o.Get(key); ok {
			return v
		}
	case *List, string, markup:
		if i, ok := integer(key); ok {
			return nth(iterate(o), i)
		}
	}
	if m := method(object, name); m != nil {
		return m
	}
	return undefined(name)
}

// nth counts from the end if i is negative.
func nth(items []any, i int) any {
	if i < 0 {
		i += len(items)
	}
	if i < 0 || i >= len(items) {
		return undefined("item")
	}
	return items[i]
}

func (l *loop) attribute(name string) any {
	switch n := len(l.items); name {
	case "index":
		return l.index + 1
	case "index0":
		return l.index
	case "revindex":
		return n - l.index
	case "revindex0":
		return n - l.index - 1
	case "first":
		return l.index == 0
	case "last":
		return l.index == n-1
	case "length":
		return n
	case "previtem":
		return nth(l.items[:l.index], -1)
	case "nextitem":
		return nth(l.items, l.index+1)
	case "cycle":
		return Func(func(a Args) any { return nth(a.positional, l.index%max(1, len(a.positional))) })
	}
	panic(fail("loop.%s is not supported", name))
}

func slice(object, start, stop, step any) any {
	if isString(object) {
		return string(sliceOf([]rune(asString(object)), start, stop, step))
	}
	list := as[*List](object, "a list or a string to slice")
	return &List{Items: sliceOf(list.Items, start, stop, step), tuple: list.tuple}
}

func sliceOf[T any](items []T, start, stop, step any) []T {
	by, n := 1, len(items)
	if step != nil {
		by = min(max(asInt(step), -n-1), n+1)
	}
	if by == 0 {
		panic(fail("the step of a slice cannot be zero"))
	}
	from, to := 0, n
	if by < 0 {
		from, to = n-1, -1
	}
	low, high := min(from, to), max(from, to)
	bound := func(v any, fallback int) int {
		if v == nil {
			return fallback
		}
		i := asInt(v)
		if i < 0 {
			i += n
		}
		return min(max(i, low), high)
	}
	from, to = bound(start, from), bound(stop, to)
	out := make([]T, 0, max(0, (to-from)/by+1))
	for i := from; by > 0 && i < to || by < 0 && i > to; i += by {
		out = append(out, items[i])
	}
	return out
}
