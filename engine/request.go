package engine

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"github.com/shunt/shunt/ops"
)

// MaxTopLogprobs is the largest Request.TopLogprobs.
const MaxTopLogprobs = ops.MaxTopLogprobs

// Request asks for the continuation of one prompt.
type Request struct {
	Prompt   []int32
	Sampling Sampling

	// MaxTokens bounds the output, which also ends where the context is full. With 0 the prompt is only read.
	MaxTokens int
	// StopTokens end the output. The engine adds none of its own.
	StopTokens []int32
	// MinTokens keeps the stop tokens from being sampled until the output is that long, unless no other
	// is allowed.
	MinTokens int
	// Constraint, if not nil, limits the output.
	Constraint Constraint
	// AllowedTokens, unless empty, are the only ones that may be sampled.
	AllowedTokens []int32
	// BadWords are runs of tokens that the output may not hold: the last of each is never sampled right after the others.
	BadWords [][]int32

	// Priority orders the queue and picks whom to preempt: lower values go first, then earlier requests. A value below 0
	// passes only requests of the same Tenant, and to others it is 0.
	Priority int
	// Tenant and CacheSalt keep cached prefixes apart: only requests that are equal in both share them. ResetPrefixCache goes by Tenant.
	Tenant, CacheSalt string
	// StableTokens, unless 0, says that a later prompt will begin with so many tokens of this one and then differ, as where a
	// template drops earlier reasoning. Layers that can go on only from some places keep that one. It changes no output.
	StableTokens int

	// Logprobs and PromptLogprobs ask for the model's own log-probabilities, before Sampling changes them,
	// each with the TopLogprobs likeliest tokens at its position.
	Logprobs, PromptLogprobs bool
	TopLogprobs              int
	// RoutedExperts asks for Event.Experts.
	RoutedExperts bool
}

// Constraint says which tokens may continue one request's output. The engine calls Mask before each token is
// sampled and Accept after it, while the model works on the next step. Calls for one request never overlap. Those for
// different ones do, so any state that their constraints share needs a lock.
//
// A slow call holds up only its own request, which sits out steps until it returns. A call may outlast a request
// that is cancelled, or whose engine stops.
type Constraint interface {
	// Mask overwrites mask with the tokens that may come next: bit id%32 of word id/32.
	Mask(mask []uint32)
	// Accept moves past a token. An error fails the request.
	Accept(token int32) error
}

// Rewinder is a Constraint that can look ahead. A request with any other gets no drafts.
type Rewinder interface {
	// Mark returns a function that takes the constraint back to where it is now.
	Mark() (rewind func())
}

// Sampling says how tokens are sampled. The zero value takes the likeliest token.
type Sampling struct {
	Temperature float32
	TopK        int     // 0 keeps all
	TopP        float32 // 0 and 1 keep all
	MinP        float32

	RepetitionPenalty float32 // over the prompt and the output; 0 and 1 change nothing
	PresencePenalty   float32 // over the output
	FrequencyPenalty  float32 // over the output
	LogitBias         map[int32]float32

	// Seed and a token's position decide its random numbers, whatever else the engine is running.
	Seed uint64
}

// Limits is what an engine accepts.
type Limits struct {
	Vocab int // token ids are below it
	// TextVocab, unless 0, is how many of them the tokenizer has. The rest pad the head, and are never sampled or scored.
	TextVocab   int
	MaxModelLen int // the tokens of a prompt and its output together
	MaxNumSeqs  int // the sequences that run at once, on all ranks; more wait
	// MaxRequests is how many requests run and wait together. Submit answers one more with ErrQueueFull.
	MaxRequests int

	// ResumesAnywhere says that any cached prefix can be reused, so that Request.StableTokens is of no use.
	ResumesAnywhere bool
	// KVTransfer says that the engine hands caches over and takes them over.
	KVTransfer bool

	SparseLayers, TopK int // a token chooses TopK experts in each sparse layer
}

// RequestError says why a request is refused.
type RequestError struct {
	Param  string // the setting at fault, by its name in OpenAI's API
	Reason string
}

func (e *RequestError) Error() string { return e.Param + " " + e.Reason }

func refuse(param, format string, args ...any) error {
	return &RequestError{Param: param, Reason: fmt.Sprintf(format, args...)}
}

// Check returns a *RequestError if an engine with these limits would refuse r.
func (l Limits) Check(r Request) error {
	switch n := len(r.Prompt); {
	case n == 0:
		return refuse("prompt", "is empty")
	case n > l.MaxModelLen, n == l.MaxModelLen && r.MaxTokens > 0:
		return refuse("prompt", "has %d tokens, and the context holds %d, the output included", n, l.MaxModelLen)
	case r.MaxTokens < 0:
		return refuse("max_tokens", "is %d, and must not be negative", r.MaxTokens)
	case r.MinTokens < 0 || r.MinTokens > r.MaxTokens:
		return refuse("min_tokens", "is %d, and must be from 0 to max_tokens, %d", r.MinTokens, r.MaxTokens)
	case r.TopLogprobs < 0 || r.TopLogprobs > MaxTopLogprobs:
		return refuse("top_logprobs", "is %d, and must be from 0 to %d", r.TopLogprobs, MaxTopLogprobs)
	}
	if err := l.checkTokens("prompt", r.Prompt...); err != nil {
		return err
	}
	if last := slices.Max(r.Prompt); r.PromptLogprobs && l.TextVocab > 0 && int(last) >= l.TextVocab {
		return refuse("prompt", "has token id %d, which has no logprob: the tokenizer's ids run from 0 to %d", last, l.TextVocab-1)
	}
	if err := l.checkTokens("stop_token_ids", r.StopTokens...); err != nil {
		return err
	}
	if err := l.checkBans(r); err != nil {
		return err
	}
	return l.checkSampling(r.Sampling)
}

func (l Limits) checkBans(r Request) error {
	for _, word := range r.BadWords {
		if len(word) == 0 {
			return refuse("bad_words", "holds a word of no tokens")
		} else if err := l.checkTokens("bad_words", word...); err != nil {
			return err
		}
	}
	sampled := Limits{Vocab: cmp.Or(l.TextVocab, l.Vocab)}
	return sampled.checkTokens("allowed_token_ids", r.AllowedTokens...)
}

func (l Limits) checkTokens(param string, ids ...int32) error {
	for _, id := range ids {
		if id < 0 || int(id) >= l.Vocab {
			return refuse(param, "has token id %d, and the vocabulary runs from 0 to %d", id, l.Vocab-1)
		}
	}
	return nil
}

func (l Limits) checkSampling(s Sampling) error {
	type bounded struct {
		param         string
		value, lo, hi float32
	}
	settings := []bounded{
		{"temperature", s.Temperature, 0, 100},
		{"top_k", float32(s.TopK), 0, math.MaxFloat32},
		{"top_p", s.TopP, 0, 1},
		{"min_p", s.MinP, 0, 1},
		{"presence_penalty", s.PresencePenalty, -2, 2},
		{"frequency_penalty", s.FrequencyPenalty, -2, 2},
	}
	if s.RepetitionPenalty != 0 {
		settings = append(settings, bounded{"repetition_penalty", s.RepetitionPenalty, 0.01, 100})
	}
	for id, bias := range s.LogitBias {
		if err := l.checkTokens("logit_bias", id); err != nil {
			return err
		}
		settings = append(settings, bounded{"logit_bias", bias, -100, 100})
	}
	for _, b := range settings {
		if !(b.value >= b.lo && b.value <= b.hi) { // NaN fails both
			return refuse(b.param, "is %g, and must be from %g to %g", b.value, b.lo, b.hi)
		}
	}
	return nil
}
