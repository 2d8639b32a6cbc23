package generate

import (
	"cmp"
	"math"
	"math/rand/v2"
	"slices"

	"github.com/shunt/shunt/chat"
	"github.com/shunt/shunt/engine"
	"github.com/shunt/shunt/grammar"
)

// task is a request that is ready for the engine: its defaults are filled in, its prompts tokenized and its grammar compiled.
type task struct {
	prompts       []prompt
	n             int              // choices for each prompt
	base          engine.Request   // what the choices have in common
	grammar       *grammar.Grammar // nil if the output is free
	constrainedBy string           // the field that asked for the grammar
	seeded        bool
	banBytes      int // what the engine keeps of each choice's allowed tokens and bad words

	// The engine has one count of likeliest tokens, so it is asked for the larger of these.
	topLogprobs    int
	promptLogprobs *int

	stops       []stopString
	includeStop bool
	showSpecial bool // special tokens are part of the text
	echo        bool
	routing     Routing // its shape alone
	continues   bool    // the output goes on from the prompt's text, and is not a new message

	newParser       func() *chat.Parser // nil if the output is only text
	hideReasoning   bool
	oneCall         bool             // a second call ends the output
	reasoningBudget *reasoningBudget // nil if reasoning is free

	transfers   transferrer // nil unless one of the next two is set
	handOver    bool
	tickets     []string
	choiceBegun func() // nil without tickets

	encoded   bool // a wire format encodes the output
	footprint Footprint
	parsed    func() // as in Encoding
	FieldNames
}

// newTask prepares a request, the cheap steps first. The engine checks the ranges of its own settings.
func (g *Generator) newTask(r *Request) (*task, error) {
	t := &task{
		n: cmp.Or(r.N, 1), seeded: r.Sampling.Seed != nil,
		includeStop: r.IncludeStop, showSpecial: r.ShowSpecialTokens, echo: r.Echo,
		topLogprobs: r.TopLogprobs, promptLogprobs: r.PromptLogprobs,
		hideReasoning: r.HideReasoning, oneCall: r.OneCall, FieldNames: r.FieldNames,
		base: engine.Request{
			Sampling:  g.model.Resolve(r.Sampling),
			MaxTokens: max(cmp.Or(g.model.maxTokens, math.MaxInt32), r.MinTokens), MinTokens: r.MinTokens,
			Priority: r.Priority, Tenant: r.Caller.Tenant, CacheSalt: r.CacheSalt,
			Logprobs: r.Logprobs, PromptLogprobs: r.Logprobs && r.Echo, TopLogprobs: r.TopLogprobs,
			RoutedExperts: r.RoutedExperts,
		},
	}
	override(&t.base.MaxTokens, r.MaxTokens)
	if top := r.PromptLogprobs; top != nil {
		if *top < 0 || *top > engine.MaxTopLogprobs {
			return nil, t.invalid("prompt_logprobs", "is %d, and must be from 0 to %d", *top, engine.MaxTopLogprobs)
		}
		t.base.PromptLogprobs, t.base.TopLogprobs = true, max(*top, r.TopLogprobs)
	}
	switch {
	case r.TopLogprobs < 0:
		return nil, t.invalid("top_logprobs", "is %d, and must be from 0 to %d", r.TopLogprobs, engine.MaxTopLogprobs)
	case t.n < 1 || t.n > MaxChoices:
		return nil, t.invalid("n", "is %d, and must be from 1 to %d", t.n, MaxChoices)
	case t.base.Sampling.RepetitionPenalty == 0: // to the engine that is none
		return nil, t.invalid("repetition_penalty", "is 0, and must be above 0")
	case r.RoutedExperts && g.limits.SparseLayers == 0:
		return nil, t.refuse(CodeUnsupported, "return_routed_experts", "needs a model with experts, and this one is dense")
	case r.RoutedExperts:
		t.routing = Routing{Layers: g.limits.SparseLayers, TopK: g.limits.TopK}
	}
	for _, step := range []func(*task, *Request) error{g.addTransfer, g.addStops, g.addBans, g.addPrompts, g.addReasoningBudget, g.constrain} {
		if err := step(t, r); err != nil {
			return nil, err
		}
	}
	return t, nil
}

func (g *Generator) addStops(t *task, r *Request) error {
	t.base.StopTokens = slices.Clone(r.StopTokens)
	if !r.IgnoreEOS {
		t.base.StopTokens = append(t.base.StopTokens, g.endTokens()...)
	}
	for _, text := range r.Stop {
		switch tok := g.model.tokenizer; {
		case text == "":
		case len(text) > maxStopBytes:
			return t.invalid("stop", "holds a string of %d bytes, and the limit is %d", len(text), maxStopBytes)
		case tok == nil:
			return t.refuse(CodeUnsupported, "stop", "needs a tokenizer, and the model has none; use %s", t.name("stop_token_ids"))
		default:
			t.stops = append(t.stops, newStopString(text))
			// A special token is hidden from the text, where the string would never be found.
			if id, ok := tok.ID(text); ok && tok.IsSpecial(id) && int(id) < g.limits.Vocab {
				t.base.StopTokens = append(t.base.StopTokens, id)
			}
		}
	}
	return nil
}

// endTokens are those of the model's that it can write.
func (g *Generator) endTokens() []int32 {
	return slices.DeleteFunc(slices.Clone(g.model.endTokens), func(id int32) bool {
		return id < 0 || int(id) >= g.limits.Vocab
	})
}

// reading returns what the engine's requests for all choices of a prompt have in common.
func (t *task) reading(p prompt) engine.Request {
	r := t.base
	r.Prompt, r.StableTokens = p.tokens, p.stable
	return r
}

// request returns the engine's request for the i-th choice of a prompt.
func (t *task) request(p prompt, i int) engine.Request {
	r := t.reading(p)
	var matcher *grammar.Matcher
	if t.grammar != nil {
		matcher = t.grammar.Matcher(r.StopTokens)
		r.Constraint = matcher
	}
	if t.reasoningBudget != nil {
		r.Constraint = t.reasoningBudget.closer(matcher)
	}
	if t.seeded {
		r.Sampling.Seed += uint64(i)
	} else {
		r.Sampling.Seed = rand.Uint64()
	}
	return r
}
