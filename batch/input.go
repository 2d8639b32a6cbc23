package batch

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/shunt/shunt/openai"
)

// maxEntryBytes leaves a line room for the largest body and the fields around it.
const maxEntryBytes = openai.MaxBodyBytes + 64<<10

const (
	space = " \t\r\n"
	bom   = "\uFEFF"
)

// entry is one request's text, as it stands in the input.
type entry struct {
	text    []byte
	line    int  // where it starts, from 1
	clipped bool // it had more than maxEntryBytes, and text is its start
}

// scanner cuts an input into entries. They are its lines; or, where the input is a JSON array or starts with an
// indented object, its values, which may span lines.
type scanner struct {
	r       *bufio.Reader
	release func()
	line    int
	afterCR bool
	started bool
	values  bool
}

// newScanner reads text that may be compressed, and may be UTF-16 if it has a byte-order mark.
func newScanner(r io.Reader) (*scanner, error) {
	buffered := bufio.NewReader(r)
	head, _ := buffered.Peek(len(zstdMagic)) // an error shows again at the first read
	text, err := codecOf(head).reader(buffered)
	if err != nil {
		return nil, err
	}
	decoded := transform.NewReader(text, unicode.BOMOverride(transform.Nop))
	return &scanner{r: bufio.NewReaderSize(decoded, 64<<10), release: func() { _ = text.Close() }, line: 1}, nil
}

// next returns the next entry, or io.EOF. An entry that a read error cuts short is never returned.
func (s *scanner) next() (entry, error) {
	if !s.started {
		if err := s.skip(space); err != nil {
			return entry{}, err
		}
		s.started, s.values = true, s.startsWithValues()
	}
	between, ends := space, endOfLine
	if s.values {
		between, ends = space+"[,]", new(valueEnd).at
	}
	if err := s.skip(between); err != nil {
		return entry{}, err
	}
	e := entry{line: s.line}
	for {
		buf, err := s.buffered()
		if errors.Is(err, io.EOF) {
			return e, nil
		} else if err != nil {
			return entry{}, err
		}
		n, done := ends(buf)
		room := maxEntryBytes - len(e.text)
		e.text, e.clipped = append(e.text, buf[:min(n, room)]...), e.clipped || n > room
		s.consume(buf[:n])
		if done {
			return e, nil
		}
	}
}

// startsWithValues looks for "[" before an object or "]", or for "{" alone on its line.
func (s *scanner) startsWithValues() bool {
	first, _ := s.r.Peek(1)
	for n := 2; first[0] == '[' || first[0] == '{'; n++ {
		head, err := s.r.Peek(n)
		if err != nil {
			return false
		}
		first = head
		switch c := head[n-1]; {
		case head[0] == '{' && (c == '\r' || c == '\n'):
			return true
		case !isIn(space, c):
			return head[0] == '[' && (c == '{' || c == ']')
		}
	}
	return false
}

// skip passes over the bytes of set, and over the byte-order marks that joining files leaves inside one.
func (s *scanner) skip(set string) error {
	for {
		buf, err := s.buffered()
		if err != nil {
			return err
		}
		if n := len(buf) - len(bytes.TrimLeft(buf, set)); n > 0 {
			s.consume(buf[:n])
			continue
		}
		if buf[0] != bom[0] {
			return nil
		}
		mark, _ := s.r.Peek(len(bom))
		if string(mark) != bom {
			return nil
		}
		s.consume(mark)
	}
}

// buffered returns the bytes that are at hand, waiting only if there are none.
func (s *scanner) buffered() ([]byte, error) {
	if _, err := s.r.Peek(1); errors.Is(err, io.EOF) {
		return nil, io.EOF
	} else if err != nil {
		return nil, fmt.Errorf("reading the input, at line %d: %w", s.line, err)
	}
	return s.r.Peek(s.r.Buffered())
}

// consume drops the start of the buffer and counts its line ends: LF, CRLF or CR.
func (s *scanner) consume(buf []byte) {
	for _, c := range buf {
		if c == '\r' || c == '\n' && !s.afterCR {
			s.line++
		}
		s.afterCR = c == '\r'
	}
	_, _ = s.r.Discard(len(buf)) // buffered bytes cannot fail
}

// endOfLine returns how much of buf belongs to the current line, and whether the line ends there.
func endOfLine(buf []byte) (n int, done bool) {
	if i := bytes.IndexAny(buf, "\r\n"); i >= 0 {
		return i, true
	}
	return len(buf), false
}

// valueEnd finds the end of a JSON value by its brackets alone, so that a value that is wrong inside spoils no other.
type valueEnd struct {
	depth           int
	quoted, escaped bool
}

func (v *valueEnd) at(buf []byte) (n int, done bool) {
	for i, c := range buf {
		switch {
		case v.escaped:
			v.escaped = false
		case v.quoted:
			v.escaped, v.quoted = c == '\\', c != '"' && c != '\n' && c != '\r'
		case c == '"':
			v.quoted = true
		case v.depth == 0 && isIn("\r\n,]", c):
			return i, true
		case c == '{' || c == '[':
			v.depth++
		case c == '}' || c == ']':
			if v.depth--; v.depth <= 0 {
				return i + 1, true
			}
		}
	}
	return len(buf), false
}

func isIn(set string, c byte) bool { return strings.IndexByte(set, c) >= 0 }
