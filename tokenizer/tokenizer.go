// Package tokenizer turns text into token ids and back, as a Hugging Face tokenizer.json describes.
//
// It implements byte-level BPE, and SentencePiece-style BPE with byte fallback. Text passes through the
// stages of Hugging Face's tokenizers library, and comes out as the same ids:
//
//	added tokens -> normalizer -> normalized added tokens -> pre-tokenizer -> BPE -> post-processor
//
// A file that needs a stage which is not implemented is refused at load, by that stage's name.
//
// It also reads Kimi's tiktoken.model, with the special tokens in tokenizer_config.json, and gives tiktoken's ids.
//
// Character classes and normal forms are those of Go's Unicode version. Hugging Face's classes are of a later
// version and its normal forms of an earlier one, so ids can differ around a character that only one side knows.
package tokenizer

import (
	"slices"
	"strings"
)

// Tokenizer is a loaded tokenizer. It is safe for concurrent use.
type Tokenizer struct {
	raw, normalized addedSet // the added tokens found before and after normalizing
	normalizer      pipeline[string]
	preTokenizer    pipeline[[]word]
	model           *bpe
	prefix, suffix  []int32 // what the post-processor puts around a text

	added    map[string]int32 // ids of the added tokens
	special  map[int32]bool   // for every added token, whether it is special
	spelling spelling
}

// A pipeline is stages that apply in order.
type pipeline[T any] []func(T) T

func (p pipeline[T]) apply(v T) T {
	for _, stage := range p {
		v = stage(v)
	}
	return v
}

// Size is one more than the largest token id. A model's embedding often has more rows.
func (t *Tokenizer) Size() int { return len(t.spelling.ends) }

// ID finds a token by its name, such as "<|im_end|>".
func (t *Tokenizer) ID(token string) (int32, bool) {
	if id, ok := t.added[token]; ok {
		return id, true
	}
	id, ok := t.model.vocab[token]
	return id, ok
}

// IsSpecial reports whether the model's files mark the token as special: a control token, which is not shown
// to people.
func (t *Tokenizer) IsSpecial(id int32) bool { return t.special[id] }

// Encode returns the ids of text. Added tokens are recognised in it, and none is put around it, which suits the
// output of a chat template. Bytes that are not UTF-8 count as U+FFFD.
func (t *Tokenizer) Encode(text string) []int32 { return t.encode(text, false) }

// EncodePrompt is Encode, then the tokens that the post-processor puts around a text, such as BOS.
// Unlike Hugging Face's, it gives no second BOS to a text that starts with one.
func (t *Tokenizer) EncodePrompt(text string) []int32 {
	ids, prefix := t.Encode(text), t.prefix
	if len(ids) >= len(prefix) && slices.Equal(ids[:len(prefix)], prefix) {
		prefix = nil
	}
	return slices.Concat(prefix, ids, t.suffix)
}

func (t *Tokenizer) encode(text string, escaped bool) []int32 {
	text = strings.ToValidUTF8(text, "\uFFFD")
	e := encoder{bpe: t.model, ids: make([]int32, 0, len(text)/4+1)}
	for outer := range t.raw.split(text, escaped) {
		if outer.token != nil {
			e.ids = append(e.ids, outer.token.id)
			continue
		}
		for inner := range t.normalized.split(t.normalizer.apply(outer.text), escaped) {
			if inner.token != nil {
				e.ids = append(e.ids, inner.token.id)
				continue
			}
			if escaped {
				inner.text = unescape(inner.text)
			}
			for _, w := range t.preTokenizer.apply([]word{{inner.text, outer.first && inner.first}}) {
				e.encode(w.text)
			}
		}
	}
	return e.ids
}
