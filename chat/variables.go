package chat

import (
	"encoding/json"
	"fmt"
	"time"

	"github.com/shunt/shunt/chat/internal/jinja"
)

// variables returns what the template sees.
func (v *variant) variables(c Conversation) (map[string]any, error) {
	if c.now.IsZero() {
		c.now = time.Now()
	}
	variables := map[string]any{"documents": nil, "strftime_now": jinja.Strftime(c.now)}
	for name, token := range v.tokens {
		variables[name] = token
	}
	for name, data := range c.Kwargs {
		if name == "messages" || name == "tools" || name == "add_generation_prompt" {
			return nil, fmt.Errorf("chat_template_kwargs cannot set %q", name)
		}
		value, err := jinja.FromJSON(data)
		if err != nil {
			return nil, fmt.Errorf("chat_template_kwargs: %q: %w", name, err)
		}
		variables[name] = value
	}
	tools, err := v.toolValues(c.Tools)
	if err != nil {
		return nil, err
	}
	history, err := v.adapt(c, tools)
	if err != nil {
		return nil, err
	}
	messages := make([]any, len(history))
	for i, m := range history {
		messages[i] = v.messageValue(m)
	}
	variables["messages"], variables["add_generation_prompt"] = &jinja.List{Items: messages}, c.AddGenerationPrompt
	if variables["tools"] = nil; len(tools) > 0 {
		variables["tools"] = &jinja.List{Items: tools}
	}
	return variables, nil
}

func (v *variant) toolValues(tools []json.RawMessage) ([]any, error) {
	values := make([]any, len(tools))
	for i, data := range tools {
		value, err := jinja.FromJSON(data)
		if err != nil {
			return nil, fmt.Errorf("tools[%d]: %w", i, err)
		}
		tool, ok := value.(*jinja.Dict)
		if !ok {
			return nil, fmt.Errorf("tools[%d] must be an object", i)
		}
		// OpenAI's API lets the description be left out, and Harmony's template fails without one.
		function, _ := tool.Get("function")
		if function, ok := function.(*jinja.Dict); ok && v.calls == harmony {
			if description, _ := function.Get("description"); description == nil {
				function.Set("description", "")
			}
		}
		if v.sortsTools {
			jinja.SortKeys(tool)
		}
		values[i] = tool
	}
	return values, nil
}

// messageValue leaves out the fields that are empty, since templates test for their presence.
func (v *variant) messageValue(m Message) *jinja.Dict {
	d := jinja.DictOf("role", m.Role, "content", m.Content.text())
	if v.contentParts {
		d.Set("content", &jinja.List{Items: []any{jinja.DictOf("type", "text", "text", m.Content.text())}})
	}
	optional := func(key, value string) {
		if value != "" {
			d.Set(key, value)
		}
	}
	optional("name", m.Name)
	optional("tool_call_id", m.ToolCallID)
	if v.calls == harmony {
		optional("thinking", m.Reasoning)
	} else {
		optional("reasoning_content", m.Reasoning)
	}
	var calls []any
	for _, call := range m.ToolCalls {
		var arguments any = call.Function.Arguments
		// A reply that was cut off leaves arguments that are no object. They stay text, if the template can take that.
		if value, _ := jinja.FromJSON([]byte(call.Function.Arguments)); !v.stringArguments {
			if object, ok := value.(*jinja.Dict); ok {
				arguments = object
			} else if v.calls.tags != nil {
				arguments = &jinja.Dict{}
			}
		}
		function := jinja.DictOf("name", call.Function.Name, "arguments", arguments)
		calls = append(calls, jinja.DictOf("id", call.ID, "type", "function", "function", function))
	}
	if calls != nil {
		d.Set("tool_calls", &jinja.List{Items: calls})
	}
	return d
}
