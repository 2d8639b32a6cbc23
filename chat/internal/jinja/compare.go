package jinja

import (
	"cmp"
	"slices"
	"strings"
)

var comparisons = map[string]func(a, b any) bool{
	"==": equal,
	"!=": func(a, b any) bool { return !equal(a, b) },
	"<":  func(a, b any) bool { return order(a, b) < 0 },
	"<=": func(a, b any) bool { return order(a, b) <= 0 },
	">":  func(a, b any) bool { return order(a, b) > 0 },
	">=": func(a, b any) bool { return order(a, b) >= 0 },
	"in": func(a, b any) bool { return contains(b, a) },
}

func contains(container, v any) bool {
	if isString(container) {
		return strings.Contains(asString(container), asString(v))
	}
	if d, ok := container.(*Dict); ok {
		_, found := d.Get(v)
		return found
	}
	return slices.ContainsFunc(iterate(container), func(item any) bool { return equal(item, v) })
}

func equal(a, b any) bool { return equalAt(a, b, 0) }

func equalAt(a, b any, depth int) bool {
	checkDepth(depth)
	same := func(x, y any) bool { return equalAt(x, y, depth+1) }
	switch a := a.(type) {
	case string, markup:
		return isString(b) && asString(a) == asString(b)
	case undefined:
		return is[undefined](b)
	case Func:
		return false
	case *List:
		b, ok := b.(*List)
		return ok && a.tuple == b.tuple && slices.EqualFunc(a.Items, b.Items, same)
	case *Dict:
		b, ok := b.(*Dict)
		return ok && len(a.keys) == len(b.keys) && !slices.ContainsFunc(a.keys, func(key any) bool {
			v, ok := b.Get(key)
			return !ok || !same(a.at(key), v)
		})
	case float64:
		y, ok := number(b)
		return ok && a == y
	}
	if is[float64](b) {
		return same(b, a)
	}
	if x, ok := integer(a); ok {
		y, ok := integer(b)
		return ok && x == y
	}
	return a == b
}

func order(a, b any) int { return orderAt(a, b, 0) }

func orderAt(a, b any, depth int) int {
	checkDepth(depth)
	x, numberA := number(a)
	y, numberB := number(b)
	switch {
	case numberA && numberB:
		return cmp.Compare(x, y)
	case isString(a) && isString(b):
		return strings.Compare(asString(a), asString(b))
	case is[*List](a) && is[*List](b):
		return slices.CompareFunc(iterate(a), iterate(b), func(x, y any) int {
			if equal(x, y) {
				return 0
			}
			return orderAt(x, y, depth+1)
		})
	}
	panic(fail("cannot compare %s with %s", describe(a), describe(b)))
}
