package tokenizer

import (
	"bytes"
	"slices"
	"strings"
	"unicode/utf8"
)

// Bytes returns the token's own bytes, as it adds them in the middle of a text. They may be part of a character.
// An id with no token gives none. The caller must not change them.
func (t *Tokenizer) Bytes(id int32) []byte {
	s := &t.spelling
	if id < 0 || int(id) >= len(s.ends) {
		return nil
	}
	var start int32
	if id > 0 {
		start = s.ends[id-1]
	}
	return slices.Clip(s.bytes[start:s.ends[id]])
}

// Decode returns the text of ids, special tokens included. Ids with no token give nothing, and bytes that make
// no character give U+FFFD.
func (t *Tokenizer) Decode(ids []int32) string {
	var b strings.Builder
	d := t.NewDecoder(nil)
	for _, id := range ids {
		b.WriteString(d.Add(id))
	}
	b.WriteString(d.Flush())
	return b.String()
}

// A Decoder decodes one text a token at a time. Its pieces are whole characters, and joined they equal
// [Tokenizer.Decode]. To hide special tokens, do not add them.
type Decoder struct {
	t           *Tokenizer
	held        []byte // the start of a character
	stripSpaces int
	stripFirst  bool
}

// NewDecoder returns a decoder for the text that continues prompt. A SentencePiece-style tokenizer drops the
// space that starts a text, and keeps it after a prompt; pass nil for a text that stands alone.
func (t *Tokenizer) NewDecoder(prompt []int32) *Decoder {
	if slices.ContainsFunc(prompt, func(id int32) bool { return !t.IsSpecial(id) }) {
		return &Decoder{t: t}
	}
	return &Decoder{t: t, stripSpaces: t.spelling.stripSpaces, stripFirst: t.spelling.stripFirst}
}

// Add returns the text that the token completes, which may be empty.
func (d *Decoder) Add(id int32) string {
	own := d.t.Bytes(id)
	// <0x20> is a space that the text had, where ▁ may be one that encoding put there.
	if d.stripFirst && len(own) > 0 {
		d.stripFirst = false
		if id != d.t.model.fallback[' '] && !d.t.isAdded(id) {
			own = bytes.ReplaceAll(own, []byte(" "), nil)
		}
	}
	for ; d.stripSpaces > 0 && len(own) > 0; d.stripSpaces-- {
		if own[0] != ' ' {
			d.stripSpaces = 0
			break
		}
		own = own[1:]
	}
	if len(d.held) == 0 && utf8.Valid(own) {
		return string(own)
	}
	d.held = append(d.held, own...)
	return d.release(false)
}

// Flush ends the text. It returns U+FFFD for a character that was left unfinished.
func (d *Decoder) Flush() string { return d.release(true) }

func (d *Decoder) release(final bool) string {
	var text []byte
	rest := d.held
	for len(rest) > 0 && (final || utf8.FullRune(rest)) {
		r, n := utf8.DecodeRune(rest)
		if r == utf8.RuneError && n == 1 && !d.t.spelling.byteFallback {
			// One U+FFFD stands for as many bytes as could have begun a character.
			for n < len(rest) && !utf8.FullRune(rest[:n+1]) {
				n++
			}
		}
		text, rest = utf8.AppendRune(text, r), rest[n:]
	}
	d.held = append(d.held[:0], rest...)
	return string(text)
}

func (t *Tokenizer) isAdded(id int32) bool {
	_, ok := t.special[id]
	return ok
}
