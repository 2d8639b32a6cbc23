package chat

import (
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"time"
)

// Conversation is what a template renders.
type Conversation struct {
	Messages []Message
	// Tools are definitions in the shape of OpenAI's chat API: {"type": "function", "function": {...}}.
	// The template sees their keys in the order given.
	Tools []json.RawMessage

	// AddGenerationPrompt ends the text with the start of an assistant's turn.
	AddGenerationPrompt bool
	// ContinueFinalMessage ends the text inside the last message, for the model to go on with it.
	// It cannot be joined with AddGenerationPrompt.
	ContinueFinalMessage bool

	// Kwargs are further variables for the template, such as enable_thinking: a request's chat_template_kwargs.
	Kwargs map[string]json.RawMessage
	// Now is the time that the template sees. The zero value means the present.
	Now time.Time
	// Escape, if set, is applied to the text of every message but the assistant's. With a tokenizer's Escape
	// here and its EncodeEscaped on the result, control tokens spelled out in those messages stay plain text.
	Escape func(string) string
}

// Message is one turn. It decodes from a message of OpenAI's chat API.
type Message struct {
	// Role is system, developer, user, assistant or tool, or any other that the template knows.
	// A developer's message goes as system to a template that does not know that role.
	Role    string  `json:"role"`
	Content Content `json:"content"`
	Name    string  `json:"name,omitempty"`

	// Reasoning and ToolCalls are an assistant's. Reasoning decodes from "reasoning" too.
	Reasoning string     `json:"reasoning_content,omitempty"`
	ToolCalls []ToolCall `json:"tool_calls,omitempty"`
	// ToolCallID names the call that a tool's message answers.
	ToolCallID string `json:"tool_call_id,omitempty"`
}

// UnmarshalJSON implements [json.Unmarshaler].
func (m *Message) UnmarshalJSON(data []byte) error {
	type message Message // without this method
	var wire struct {
		message
		Alias string `json:"reasoning"`
	}
	if err := json.Unmarshal(data, &wire); err != nil {
		return err
	}
	*m = Message(wire.message)
	if m.Reasoning == "" {
		m.Reasoning = wire.Alias
	}
	return nil
}

// Content is the text of a message, in parts. It decodes from null, a string, or an array of text parts;
// a part of another type gives an [*Error] that names the type. A template sees the parts joined by newlines.
type Content []string

func (c Content) text() string { return strings.Join(c, "\n") }

// UnmarshalJSON implements [json.Unmarshaler].
func (c *Content) UnmarshalJSON(data []byte) error {
	var text *string
	if json.Unmarshal(data, &text) == nil {
		if *c = nil; text != nil {
			*c = Content{*text}
		}
		return nil
	}
	var parts []struct {
		Type          string
		Text, Refusal *string
	}
	if json.Unmarshal(data, &parts) != nil {
		return refuse("content must be null, a string or an array of text parts")
	}
	*c = make(Content, len(parts))
	for i, part := range parts {
		switch part.Type {
		case "text", "input_text", "output_text":
			text = part.Text
		case "refusal":
			text = part.Refusal
		default:
			return refuse("content has a part of type %q, and only text is supported", part.Type)
		}
		if text == nil {
			return refuse("content has a part of type %q with no text", part.Type)
		}
		(*c)[i] = *text
	}
	return nil
}

// ToolCall is an assistant's call of a function.
type ToolCall struct {
	ID       string   `json:"id"`
	Function Function `json:"function"`
}

// Function is the name and the arguments of a call.
type Function struct {
	Name string `json:"name"`
	// Arguments is the text of a JSON object. It decodes from that text in a string, or from the object itself.
	Arguments string `json:"arguments"`
}

// UnmarshalJSON implements [json.Unmarshaler].
func (f *Function) UnmarshalJSON(data []byte) error {
	var wire struct {
		Name      string
		Arguments json.RawMessage
	}
	if err := json.Unmarshal(data, &wire); err != nil {
		return err
	}
	*f = Function{Name: wire.Name}
	if json.Unmarshal(wire.Arguments, &f.Arguments) != nil {
		f.Arguments = string(wire.Arguments)
	}
	return nil
}

// ErrNoTemplate is the error of [Load] for a model that has no chat template, as base models do not.
var ErrNoTemplate = errors.New("the model has no chat template")

// Error says why a conversation cannot be rendered: it is malformed, or the template called raise_exception or
// could not handle it. The fault lies with the request, and the message is fit to show its sender.
type Error struct {
	Message string
}

func (e *Error) Error() string { return e.Message }

func refuse(format string, args ...any) error { return &Error{Message: fmt.Sprintf(format, args...)} }
