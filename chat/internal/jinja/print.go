package jinja

import (
	"fmt"
	"math"
	"strconv"
	"strings"
	"unicode"
)

// str is what printing a value writes.
func str(v any) string {
	switch {
	case isString(v):
		return asString(v)
	case is[undefined](v):
		return ""
	}
	return repr(v, 0)
}

func repr(v any, depth int) string {
	checkDepth(depth)
	var parts []string
	switch v := v.(type) {
	case nil:
		return "None"
	case undefined:
		return "Undefined"
	case bool:
		if v {
			return "True"
		}
		return "False"
	case int, bigInt:
		return fmt.Sprint(v)
	case float64:
		return formatFloat(v, "inf", "nan")
	case string:
		return quote(v)
	case *Dict:
		for _, key := range v.keys {
			parts = append(parts, repr(key, depth+1)+": "+repr(v.at(key), depth+1))
		}
		return "{" + strings.Join(parts, ", ") + "}"
	case *List:
		for _, item := range v.Items {
			parts = append(parts, repr(item, depth+1))
		}
		switch {
		case !v.tuple:
			return "[" + strings.Join(parts, ", ") + "]"
		case len(parts) == 1:
			return "(" + parts[0] + ",)"
		}
		return "(" + strings.Join(parts, ", ") + ")"
	}
	panic(fail("cannot print %s", describe(v)))
}

func formatFloat(f float64, infinity, nan string) string {
	switch size := math.Abs(f); {
	case math.IsNaN(f):
		return nan
	case math.IsInf(f, 1):
		return infinity
	case math.IsInf(f, -1):
		return "-" + infinity
	case size >= 1e16 || size < 1e-4 && f != 0:
		return strconv.FormatFloat(f, 'e', -1, 64)
	case f == math.Trunc(f):
		return strconv.FormatFloat(f, 'f', -1, 64) + ".0"
	}
	return strconv.FormatFloat(f, 'f', -1, 64)
}

func quote(text string) string {
	mark := '\''
	if strings.Contains(text, "'") && !strings.Contains(text, `"`) {
		mark = '"'
	}
	var b strings.Builder
	b.WriteRune(mark)
	for _, r := range text {
		switch i := strings.IndexRune("\n\r\t", r); {
		case r == mark || r == '\\':
			b.WriteString(`\` + string(r))
		case i >= 0:
			b.WriteString(`\` + "nrt"[i:i+1])
		case unicode.IsPrint(r):
			b.WriteRune(r)
		case r < 0x100:
			fmt.Fprintf(&b, `\x%02x`, r)
		case r < 0x10000:
			fmt.Fprintf(&b, `\u%04x`, r)
		default:
			fmt.Fprintf(&b, `\U%08x`, r)
		}
	}
	b.WriteRune(mark)
	return b.String()
}
