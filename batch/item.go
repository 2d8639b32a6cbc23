package batch

import (
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"io"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/tidwall/gjson"

	"github.com/shunt/shunt/openai"
)

// idPrefix starts every result's id, and carries the version of the way in which ids are derived.
const idPrefix = "batch_req_v1_"

// item is one request of the input.
type item struct {
	// id is a digest of the model's name, the request and its place among the others. An output file thereby
	// says which input it belongs to, and needs no record beside it.
	id       string
	customID string
	line     int
	request  openai.Request
	fault    *fault // why it cannot run
}

// fault is the error of a result line.
type fault struct {
	Code    string `json:"code"`
	Message string `json:"message"`
}

func (it *item) fail(code, format string, args ...any) {
	if it.fault == nil {
		it.fault = &fault{code, fmt.Sprintf("line %d: ", it.line) + fmt.Sprintf(format, args...)}
	}
}

// source turns an input's entries into items.
type source struct {
	scanner *scanner
	model   string
	count   int
	seen    map[[16]byte]int // a custom_id's digest -> its first line; the one thing that grows with the input
	peeked  *item
}

func newSource(r io.Reader, model string) (*source, error) {
	s, err := newScanner(r)
	if err != nil {
		return nil, fmt.Errorf("reading the input: %w", err)
	}
	return &source{scanner: s, model: model, seen: map[[16]byte]int{}}, nil
}

// peek returns the item that next will.
func (s *source) peek() (it *item, err error) {
	s.peeked, err = s.next()
	return s.peeked, err
}

// next returns the next item, or io.EOF.
func (s *source) next() (*item, error) {
	if it := s.peeked; it != nil {
		s.peeked = nil
		return it, nil
	}
	e, err := s.scanner.next()
	if err != nil {
		return nil, err
	}
	s.count++
	it := &item{line: e.line}
	text := it.parse(e)

	digest := sha256.New()
	_, _ = fmt.Fprintf(digest, "%q %d ", s.model, s.count) // a hash takes every write
	digest.Write(text)
	it.id = idPrefix + hex.EncodeToString(digest.Sum(nil)[:16])

	if it.customID == "" {
		it.customID = "auto-" + strconv.Itoa(s.count)
		return it, nil
	}
	sum := sha256.Sum256([]byte(it.customID))
	if first, ok := s.seen[[16]byte(sum[:])]; ok {
		it.fail("duplicate_custom_id", "custom_id repeats that of line %d", first)
	} else {
		s.seen[[16]byte(sum[:])] = it.line
	}
	return it, nil
}

// parse fills in the item from a Batch line or a bare request body. It returns the entry's text without the white
// space that saving it another way would change.
func (it *item) parse(e entry) []byte {
	text := bytes.TrimRight(e.text, space)
	var compact bytes.Buffer
	if e.clipped {
		it.fail(openai.ErrBodyTooLarge.Code, "%v", openai.ErrBodyTooLarge)
	} else if bytes.IndexByte(text, 0) >= 0 {
		it.fail("invalid_encoding", "it holds zero bytes; save the file as UTF-8, or as UTF-16 with a byte-order mark")
	} else if !utf8.Valid(text) {
		it.fail("invalid_encoding", "it is not valid UTF-8; save the file as UTF-8")
	} else if err := json.Compact(&compact, text); err != nil {
		it.fail("invalid_json_line", "it is not valid JSON: %v", err)
	} else {
		text = compact.Bytes()
	}

	line := gjson.ParseBytes(text) // lenient, so that even a broken line's result can carry its custom_id
	if !line.IsObject() {
		it.fail("invalid_json_line", "it must be a JSON object")
		return text
	}
	switch id := line.Get("custom_id"); id.Type {
	case gjson.String:
		it.customID = id.Str
	case gjson.Number:
		it.customID = id.Raw
	case gjson.Null:
	default:
		it.fail("invalid_custom_id", "custom_id must be a string or a number")
	}
	if it.fault == nil {
		it.route(line)
	}
	return text
}

// route finds the body and the endpoint that it is for.
func (it *item) route(line gjson.Result) {
	if method := line.Get("method"); method.Type != gjson.Null && !strings.EqualFold(method.Str, "POST") {
		it.fail("invalid_method", "method must be POST")
	}
	body := line.Get("body")
	if !body.Exists() {
		body = line
	}
	it.request.Body = []byte(body.Raw)

	switch url := line.Get("url"); {
	case url.Type != gjson.Null:
		for _, endpoint := range []openai.Endpoint{openai.ChatCompletions, openai.Completions, openai.Responses} {
			if strings.HasSuffix(strings.TrimSuffix(url.Str, "/"), strings.TrimPrefix(string(endpoint), "/v1")) {
				it.request.Endpoint = endpoint
				return
			}
		}
		it.fail("invalid_url", "url must be %s, %s or %s", openai.ChatCompletions, openai.Completions, openai.Responses)
	case body.Get("messages").Exists():
		it.request.Endpoint = openai.ChatCompletions
	case body.Get("input").Exists():
		it.request.Endpoint = openai.Responses
	case body.Get("prompt").Exists():
		it.request.Endpoint = openai.Completions
	default:
		it.fail("invalid_request", "it has no url, and no messages, prompt or input")
	}
}

// result is a line of the output. Its id comes first, where a later run looks for it.
type result struct {
	ID       string    `json:"id"`
	CustomID string    `json:"custom_id"`
	Response *response `json:"response"`
	Error    *fault    `json:"error"`
}

type response struct {
	StatusCode int    `json:"status_code"`
	RequestID  string `json:"request_id"`
	Body       any    `json:"body"`
}

// resultStart is how the item's result line begins.
func (it *item) resultStart() string { return `{"id":"` + it.id + `"` }

// resultLine encodes the item's result. An item that never ran has no body.
func (it *item) resultLine(status int, body any) ([]byte, error) {
	r := result{ID: it.id, CustomID: it.customID, Error: it.fault}
	if body != nil {
		r.Response = &response{status, "req_" + strings.TrimPrefix(it.id, idPrefix), body}
	}
	var line bytes.Buffer
	enc := json.NewEncoder(&line)
	enc.SetEscapeHTML(false)
	err := enc.Encode(r)
	return line.Bytes(), err
}
