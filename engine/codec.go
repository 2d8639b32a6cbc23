package engine

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"math"

	"github.com/shunt/shunt/ops"
)

// Between processes a message is a tag and its fields. A step's are varints and raw arrays, so that a decoding sequence
// costs about 70 bytes there and back; the others are JSON.
const (
	tagForward = iota + 1
	tagSample
	tagResult
	tagOffer
	tagAssignment
	tagReady
	tagFailure
	tagFinish
)

var errMalformed = errors.New("a malformed message came")

func encode(message any) ([]byte, error) {
	c := &codec{}
	switch m := message.(type) {
	case forward:
		c.begin(tagForward, 16*len(m.chunks))
		m.code(c)
	case sample:
		c.begin(tagSample, 56*len(m.draws))
		m.code(c)
	case result:
		c.begin(tagResult, 8*len(m.drawn))
		m.code(c)
	case offer:
		c.json(tagOffer, m)
	case assignment:
		c.json(tagAssignment, m)
	case ready:
		c.json(tagReady, m)
	case failure:
		c.json(tagFailure, m)
	case finish:
		c.json(tagFinish, m)
	}
	return c.data, c.err
}

func decode(data []byte) (any, error) {
	if len(data) == 0 {
		return nil, errMalformed
	}
	switch tag, fields := data[0], data[1:]; tag {
	case tagForward:
		return fromCode(fields, (*forward).code)
	case tagSample:
		return fromCode(fields, (*sample).code)
	case tagResult:
		return fromCode(fields, (*result).code)
	case tagOffer:
		return fromJSON[offer](fields)
	case tagAssignment:
		return fromJSON[assignment](fields)
	case tagReady:
		return fromJSON[ready](fields)
	case tagFailure:
		return fromJSON[failure](fields)
	case tagFinish:
		return fromJSON[finish](fields)
	}
	return nil, errMalformed
}

func fromCode[T any](data []byte, code func(*T, *codec)) (message T, err error) {
	c := &codec{data: data, reading: true}
	if code(&message, c); len(c.data) > 0 {
		return message, errMalformed
	}
	return message, c.err
}

func fromJSON[T any](data []byte) (message T, err error) {
	err = json.Unmarshal(data, &message)
	return message, err
}

// codec writes or reads, so that one function gives a message's layout for both.
type codec struct {
	data    []byte // written so far, or left to read
	reading bool
	err     error
}

// begin starts a message that is likely to take about so many bytes.
func (c *codec) begin(tag byte, size int) { c.data = append(make([]byte, 0, 64+size), tag) }

func (c *codec) json(tag byte, message any) {
	var text []byte
	text, c.err = json.Marshal(message)
	c.data = append([]byte{tag}, text...)
}

func (c *codec) bytes(b []byte) {
	if !c.reading {
		c.data = append(c.data, b...)
		return
	}
	n := copy(b, c.data)
	if c.data = c.data[n:]; n < len(b) {
		c.err = errMalformed
	}
}

func number[T int | int32 | ~int64](c *codec, n *T) {
	if !c.reading {
		c.data = binary.AppendVarint(c.data, int64(*n))
	} else if value, size := binary.Varint(c.data); size > 0 {
		*n, c.data = T(value), c.data[size:]
	} else {
		c.err = errMalformed
	}
}

func float(c *codec, f *float32) {
	const size = 4
	if !c.reading {
		c.data = binary.LittleEndian.AppendUint32(c.data, math.Float32bits(*f))
	} else if len(c.data) >= size {
		*f, c.data = math.Float32frombits(binary.LittleEndian.Uint32(c.data)), c.data[size:]
	} else {
		c.err = errMalformed
	}
}

func boolean(c *codec, set *bool) {
	n := 0
	if *set {
		n = 1
	}
	if number(c, &n); c.reading {
		*set = n != 0
	}
}

func optional[T any](c *codec, p **T, code func(*T, *codec)) {
	present := *p != nil
	if boolean(c, &present); present {
		if c.reading {
			*p = new(T)
		}
		code(*p, c)
	}
}

// length codes that of a list. A reader makes the list, unless too few bytes are left for it.
func length[T any](c *codec, s *[]T) {
	n := len(*s)
	switch number(c, &n); {
	case !c.reading || n == 0 || c.err != nil:
	case n < 0 || n > len(c.data):
		c.err = errMalformed
	default:
		*s = make([]T, n)
	}
}

func each[T any](c *codec, s *[]T, code func(*codec, *T)) {
	length(c, s)
	for i := range *s {
		code(c, &(*s)[i])
	}
}

// array codes elements as they lie in memory, as a GPU takes them too.
func array[T any](c *codec, s *[]T) {
	length(c, s)
	c.bytes(ops.Bytes(*s))
}
