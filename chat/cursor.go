package chat

import (
	"regexp"
	"strings"
)

const (
	newlines = "\r\n"
	space    = " \t" + newlines

	// maxHeader is how many bytes may pass between the start of a call or a parameter and the end of its name.
	maxHeader = 512
)

// A cursor reads a text that is still growing. Its methods decide nothing that more text could change.
type cursor struct {
	text  strings.Builder
	pos   int
	final bool // no more text will come
}

func (c *cursor) rest() string { return c.text.String()[c.pos:] }

// startsWith returns the marker at the start of text, or wait if more text could complete one.
func (c *cursor) startsWith(text string, markers []string) (found string, wait bool) {
	for _, marker := range markers {
		if strings.HasPrefix(text, marker) {
			return marker, false
		}
		wait = wait || !c.final && strings.HasPrefix(marker, text)
	}
	return "", wait
}

// peek returns the marker that comes next after any white space.
func (c *cursor) peek(markers ...string) (found string, wait bool) {
	return c.startsWith(strings.TrimLeft(c.rest(), space), markers)
}

// accept is peek, and moves past a marker that it finds.
func (c *cursor) accept(markers ...string) (found string, wait bool) {
	if found, wait = c.peek(markers...); found != "" {
		c.skip(space)
		c.pos += len(found)
	}
	return found, wait
}

// skip moves past any of the characters. It reports whether it has seen the last of them.
func (c *cursor) skip(characters string) bool {
	rest := strings.TrimLeft(c.rest(), characters)
	c.pos = c.text.Len() - len(rest)
	return rest != "" || c.final
}

// upTo reads as far as the first marker, or as far as is sure to hold none.
func (c *cursor) upTo(markers ...string) (text, found string) {
	rest, n := c.rest(), 0
	for ; n < len(rest); n++ {
		var wait bool
		if found, wait = c.startsWith(rest[n:], markers); found != "" || wait {
			break
		}
	}
	c.pos += n
	return rest[:n], found
}

// match reads a header, and returns it and its groups, or nil. It leaves a second group unread.
func (c *cursor) match(header *regexp.Regexp) (groups []string, wait bool) {
	rest := c.rest()
	groups = header.FindStringSubmatch(rest[:min(len(rest), maxHeader)])
	if groups == nil {
		return nil, !c.final && len(rest) < maxHeader
	}
	c.pos += len(groups[0])
	if len(groups) > 2 {
		c.pos -= len(groups[2])
	}
	return groups, false
}

// A jsonValue finds the end of a JSON object, array or string, without judging what lies inside.
type jsonValue struct {
	depth             int
	inString, escaped bool
}

// read moves c through the value, and returns what it passed. A '<' outside a string ends a broken value, so that
// the marker which it starts is still found.
func (v *jsonValue) read(c *cursor) (text string, done bool) {
	rest, n := c.rest(), 0
	for ; n < len(rest) && !done; n++ {
		switch b := rest[n]; {
		case v.escaped:
			v.escaped = false
		case b == '"':
			v.inString = !v.inString
		case v.inString:
			v.escaped = b == '\\'
		case b == '{' || b == '[':
			v.depth++
		case b == '}' || b == ']':
			v.depth--
		case b == '<':
			c.pos += n
			return rest[:n], true
		}
		done = v.depth <= 0 && !v.inString
	}
	c.pos += n
	return rest[:n], done || c.final
}
