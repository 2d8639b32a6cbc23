package openai

import (
	"slices"
	"strings"

	"github.com/shunt/shunt/chat"
	"github.com/shunt/shunt/generate"
	"github.com/shunt/shunt/internal/wire"
)

// readMessages reads what the template sees of a chat request, apart from the tools.
func readMessages(r *generate.Request, body wire.Object) {
	messages := body.Get("messages").Required()
	for item := range messages.Items(wire.MaxMessages) {
		r.Messages = append(r.Messages, readMessage(item.Object()))
	}
	if len(r.Messages) == 0 {
		messages.Refuse("is empty")
	}
	r.ContinueFinalMessage = body.Get("continue_final_message").Flag(false)
	r.NoGenerationPrompt = !body.Get("add_generation_prompt").Flag(!r.ContinueFinalMessage)
	if r.ContinueFinalMessage && !r.NoGenerationPrompt {
		messages.Refuse("cannot be rendered: continue_final_message cannot be joined with add_generation_prompt")
	}
	readTemplateArgs(r, body)
}

func readMessage(o wire.Object) chat.Message {
	o.Reject("audio", "function_call", "tools")
	m := chat.Message{
		Role:       o.Get("role").Required().Text(),
		Name:       o.Get("name").Text(),
		Reasoning:  o.Get("reasoning_content").Or(o.Get("reasoning")).Text(),
		ToolCallID: o.Get("tool_call_id").Text(),
	}
	var thoughts chat.Content
	m.Content, thoughts = readParts(o.Get("content"), m.Role)
	if m.Reasoning == "" {
		m.Reasoning = strings.Join(thoughts, "\n")
	}
	if refusal := o.Get("refusal").Text(); refusal != "" {
		m.Content = append(slices.DeleteFunc(m.Content, func(text string) bool { return text == "" }), refusal)
	}
	for item := range o.Get("tool_calls").Items(wire.MaxTools) {
		call := item.Object()
		call.Get("type").Supported("function")
		m.ToolCalls = append(m.ToolCalls, readCall(call.Get("id"), call.Get("function").Required().Object()))
	}
	return m
}

// readCall takes the arguments as the text of an object, or as the object itself.
func readCall(id wire.Field, function wire.Object) chat.ToolCall {
	arguments := function.Get("arguments")
	call := chat.ToolCall{ID: id.Text(), Function: chat.Function{Name: function.Get("name").Required().Text()}}
	if arguments.Value.IsObject() {
		call.Function.Arguments = arguments.Value.Raw
		return call
	}
	call.Function.Arguments = arguments.Text()
	wire.CheckDepth(arguments)
	return call
}

// readContent reads null, a string, or an array of parts that are text.
func readContent(f wire.Field) chat.Content {
	content, _ := readParts(f, "")
	return content
}

// mediaTypes are those of the parts that a model cannot read.
var mediaTypes = []string{"image_url", "input_image", "input_audio", "file", "input_file"}

// readParts is readContent for the message of a role. An assistant may have reasoning among its parts, and a tool media.
func readParts(f wire.Field, role string) (content, thoughts chat.Content) {
	if f.IsText() {
		return chat.Content{f.Text()}, nil
	}
	if !f.Is(f.Value.IsArray(), "a string or an array of text parts") {
		return nil, nil
	}
	kinds := []string{"text", "input_text", "output_text", "reasoning_text", "refusal"}
	switch role {
	case "assistant":
		kinds = append(kinds, "thinking", "reasoning")
	case "tool":
		kinds = append(kinds, mediaTypes...)
	}
	for item := range f.Items(wire.MaxMessages) {
		if item.IsText() {
			content = append(content, item.Text())
			continue
		}
		part := item.Object()
		switch kind := part.Get("type").Required().Supported(kinds...); {
		case kind == "refusal":
			content = append(content, part.Get("refusal").Required().Text())
		case slices.Contains(mediaTypes, kind):
			content = append(content, wire.MediaLeftOut)
		case role == "assistant" && (kind == "thinking" || kind == "reasoning" || kind == "reasoning_text"):
			thoughts = append(thoughts, readContent(part.Get("thinking").Or(part.Get("text")).Required())...)
		default:
			content = append(content, part.Get("text").Required().Text())
		}
	}
	return content, thoughts
}

// readTemplateArgs reads the template's further variables. Clients have many fields for whether and how hard the model
// thinks. Of two that differ, the later one here wins.
func readTemplateArgs(r *generate.Request, body wire.Object) {
	body.Reject("chat_template", "documents")
	reasoning := body.Get("reasoning").Object()
	r.ReasoningEffort = body.Get("reasoning_effort").Or(reasoning.Get("effort")).ShortText(32)
	if r.ReasoningEffort != "" {
		r.Thinking = new(r.ReasoningEffort != "none")
	}
	thinking := body.Get("thinking")
	if thinking.Value.IsObject() {
		if mode := thinking.Object().Get("type").OneOf("enabled", "adaptive", "disabled"); mode != "" {
			r.Thinking = new(mode != "disabled")
		}
	} else if thinking.Present() {
		r.Thinking = new(thinking.Flag(false))
	}
	if f := body.Get("enable_thinking").Or(reasoning.Get("enabled")); f.Present() {
		r.Thinking = new(f.Flag(false))
	}

	args, given := wire.ReadTemplateArgs(body)
	if on := given.Get("enable_thinking").Or(given.Get("thinking")); on.Value.IsBool() && r.Thinking != nil {
		r.Thinking = new(on.Flag(false))
	}
	r.TemplateArgs = args
}

// readTurn reads what a chat and a response alike say of the assistant's turn. The messages came from source, and format
// is the endpoint's field for the answer's shape.
func readTurn(r *generate.Request, body wire.Object, source, format wire.Field, offered []tool) {
	if f := body.Get("separate_reasoning"); !f.Flag(true) {
		f.Unsupported("is false, which is not supported: reasoning always comes apart from the answer")
	}
	r.HideReasoning = !body.Get("include_reasoning").Flag(true) || body.Get("reasoning").Object().Get("exclude").Flag(false)
	r.FieldNames["messages"] = source.Path
	chooseTools(r, body, offered)
	wire.CheckValues(source, r)
	readShape(r, body, format)
}
