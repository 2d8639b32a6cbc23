package jinja

import (
	"fmt"
	"strings"
)

// EscapeJSON returns what stands between the quotes of a JSON string, as Python writes it. It changes only ASCII,
// so a text may be escaped in pieces.
func EscapeJSON(text string) string {
	var b strings.Builder
	b.Grow(len(text))
	for _, c := range []byte(text) {
		if i := strings.IndexByte("\"\\\n\r\t\b\f", c); i >= 0 {
			b.WriteByte('\\')
			b.WriteByte(`"\nrtbf`[i])
		} else if c < ' ' {
			fmt.Fprintf(&b, `\u%04x`, c)
		} else {
			b.WriteByte(c)
		}
	}
	return b.String()
}
