package generate

import (
	"encoding/json"
	"time"

	"github.com/shunt/shunt/chat"
)

// Request asks for the next turn of a conversation, or for the continuation of some prompts. Only Messages or Prompts
// must be set. Nothing that it points to may change until its reply has ended.
type Request struct {
	// Messages go through the model's chat template. Text in them that spells a control token stays plain text, unless
	// the model has [Model.TrustControlTokens]. The output is sorted into reasoning, text and calls.
	Messages []chat.Message
	// ContinueFinalMessage makes the output go on with the last message, in place of a new turn.
	ContinueFinalMessage bool
	// NoGenerationPrompt ends the prompt after the last message, without the start of an assistant's turn.
	NoGenerationPrompt bool
	// Thinking turns reasoning on or off, and ReasoningEffort, such as "low", says how much, where the template has
	// such a switch. The default is the template's.
	Thinking        *bool
	ReasoningEffort string
	// TemplateArgs are further variables of the template. They override those that the two fields above set.
	TemplateArgs map[string]json.RawMessage
	// HideReasoning leaves the reasoning out of the output. Its tokens still count.
	HideReasoning bool
	// ReasoningBudget, unless nil, closes the reasoning once the output has so many tokens, and the model goes on to answer.
	ReasoningBudget *int

	// Tools are the functions that the model may call, and ToolChoice says whether it must. They need Messages.
	Tools      []Tool
	ToolChoice ToolChoice
	// OneCall ends the output where a second call would begin.
	OneCall bool

	// Prompts take the place of Messages, and go to the model as they are. The output is only text.
	Prompts []Prompt
	// Echo starts the output with the prompt. With Logprobs, its tokens are scored too.
	Echo bool

	// N is the number of choices for each prompt, 1 by default. Choice i of prompt p has the index p*N + i.
	N        int
	Sampling Sampling
	// Shape fixes the form of the answer. Reasoning stays free.
	Shape Shape
	// AllowedTokens, unless empty, are the only ones that may be written.
	AllowedTokens []int32
	// BadWords are never completed in the way that the tokenizer spells them, with or without a space before them.
	BadWords []string

	// MaxTokens bounds the output, and with 0 the prompt is only read. The default is the checkpoint's advice, or else
	// what the context has room for.
	MaxTokens *int
	// MinTokens keeps the output from stopping until it is that long.
	MinTokens int
	// Stop strings end the answer. They mean nothing in reasoning or in a call, unless they hold a marker such as </think>.
	Stop []string
	// StopTokens end the output, as do the model's own ends of turn unless IgnoreEOS is set.
	StopTokens []int32
	IgnoreEOS  bool
	// IncludeStop keeps the stop string or token in the text.
	IncludeStop bool
	// ShowSpecialTokens keeps special tokens in the text.
	ShowSpecialTokens bool

	// Logprobs asks for each token's log-probability, with those of the TopLogprobs likeliest at its position.
	Logprobs    bool
	TopLogprobs int
	// PromptLogprobs, unless nil, asks for [Delta.PromptLogprobs], with so many of the likeliest tokens at each position.
	PromptLogprobs *int
	// RoutedExperts asks for [Delta.Routing].
	RoutedExperts bool

	// Priority orders the queue: lower values go first. A value below 0 passes only the same tenant's requests.
	Priority int
	// CacheSalt keeps cached prefixes apart: only requests with equal salts share them.
	CacheSalt string
	// HandOver asks for [Delta.Ticket]. Tickets has those of another engine, one for each prompt, whose caches are then fetched from
	// it before the request is queued. Both need [engine.Config.KVTransfer].
	HandOver bool
	Tickets  []string

	Caller     Caller
	FieldNames FieldNames
}

// Ask returns the request for an answer to one message from the user.
func Ask(text string) Request { return Request{Messages: []chat.Message{Say("user", text)}} }

// Say returns a message of a role such as system, user or assistant.
func Say(role, text string) chat.Message {
	return chat.Message{Role: role, Content: chat.Content{text}}
}

// Prompt is a text to continue, or its token ids. Its author writes the whole prompt, so control tokens in it count.
type Prompt struct {
	Text string
	// Tokens, unless nil, take the place of Text.
	Tokens []int32
	// NoSpecialTokens leaves out those that the tokenizer would add to Text, such as a BOS.
	NoSpecialTokens bool
}

// Caller says who asks, and what they want to be told. A server fills it in, whichever wire format the request came in.
type Caller struct {
	// Tenant names who is asking. Requests of different tenants share no cached prefixes, whatever salt they give.
	Tenant string
	// Arrived is when the wait for the first token began. The default is when the request is started.
	Arrived time.Time
	// Observe, if set, is told of output as the engine makes it. The choices of one request call it concurrently.
	Observe func(Progress)
	// Ended, if set, is told how each choice went, before its last delta can be read. Choices call it concurrently too.
	Ended func(Outcome)
	// Evicted, if set, is called when the reply fails with [ErrReplyEvicted], so that a reader that is stuck on its
	// client can let go. It must not block.
	Evicted func()
	// Protected makes other replies give way to this one when memory is short. It is for a reply that is collected, and
	// for one request at a time.
	Protected bool
}
