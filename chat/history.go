package chat

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"slices"
	"strings"

	"github.com/shunt/shunt/chat/internal/jinja"
)

// adapt returns the messages in a form that the template renders whole. It leaves c's own alone.
func (v *variant) adapt(c Conversation, tools []any) ([]Message, error) {
	history := slices.Clone(c.Messages)
	for i := range history {
		m := &history[i]
		if m.Role == "" {
			return nil, fmt.Errorf("messages[%d] has no role", i)
		}
		if m.Role == "developer" && !v.knowsDeveloper {
			m.Role = "system"
		}
		if c.Escape != nil && m.Role != "assistant" {
			m.Content = Content{c.Escape(m.Content.text())}
			m.Role, m.Name, m.ToolCallID = c.Escape(m.Role), c.Escape(m.Name), c.Escape(m.ToolCallID)
		}
		m.ToolCalls = slices.Clone(m.ToolCalls)
		for j, call := range m.ToolCalls {
			if call.Function.Name == "" {
				return nil, fmt.Errorf("messages[%d].tool_calls[%d] names no function", i, j)
			}
			if strings.TrimSpace(call.Function.Arguments) == "" {
				m.ToolCalls[j].Function.Arguments = "{}"
			}
		}
	}
	switch v.calls {
	case mistral, mistralArgs:
		renameCalls(history, mistralID)
	case kimi:
		renameCalls(history, func(call ToolCall, n int) string { return fmt.Sprintf("functions.%s:%d", call.Function.Name, n) })
	case harmony:
		history = oneCallEach(history)
	}
	if v.dropsCalls {
		v.writeCalls(history)
	}
	if v.dropsResults {
		history = writeResults(history)
	}
	if v.dropsTools && len(tools) > 0 {
		return v.writeTools(history, tools)
	}
	return history, nil
}

// renameCalls gives each call the id that rename makes of it and its number, and its result the same.
func renameCalls(history []Message, rename func(call ToolCall, n int) string) {
	renamed, n := map[string]string{}, 0
	for i, m := range history {
		for j, call := range m.ToolCalls {
			renamed[call.ID] = rename(call, n)
			m.ToolCalls[j].ID = renamed[call.ID]
			n++
		}
		if id, ok := renamed[m.ToolCallID]; ok && m.Role == "tool" {
			history[i].ToolCallID = id
		}
	}
}

// mistralID returns an id of nine characters, as Mistral's templates demand.
func mistralID(call ToolCall, _ int) string {
	const length = 9
	if len(call.ID) == length {
		return call.ID
	}
	sum := sha256.Sum256([]byte(call.ID))
	return hex.EncodeToString(sum[:])[:length]
}

// resultsAfter returns the run of tools' messages that follows history[i].
func resultsAfter(history []Message, i int) []Message {
	end := i + 1
	for end < len(history) && history[end].Role == "tool" {
		end++
	}
	return history[i+1 : end]
}

// oneCallEach splits parallel calls into turns, each followed by its result. Harmony's template renders only a
// message's first call, credits a result to the call before it, and refuses a call with both reasoning and content.
func oneCallEach(history []Message) []Message {
	var out []Message
	for i := 0; i < len(history); i++ {
		m := history[i]
		if len(m.ToolCalls) == 0 {
			out = append(out, m)
			continue
		}
		if text := m.Content.text(); text != "" && m.Reasoning != "" {
			m.Reasoning, m.Content = m.Reasoning+"\n"+text, nil
		}
		results := resultsAfter(history, i)
		i += len(results)
		answers := map[string][]int{}
		for j, result := range results {
			answers[result.ToolCallID] = append(answers[result.ToolCallID], j)
		}
		placed := make([]bool, len(results))
		for _, call := range m.ToolCalls {
			m.ToolCalls = []ToolCall{call}
			out, m = append(out, m), Message{Role: m.Role}
			if waiting := answers[call.ID]; len(waiting) > 0 {
				out, placed[waiting[0]], answers[call.ID] = append(out, results[waiting[0]]), true, waiting[1:]
			}
		}
		for j, result := range results {
			if !placed[j] {
				out = append(out, result)
			}
		}
	}
	return out
}

// writeCalls moves calls into their messages' content, as the model writes them.
func (v *variant) writeCalls(history []Message) {
	for i, m := range history {
		if len(m.ToolCalls) > 0 {
			history[i].Content, history[i].ToolCalls = paragraphs(m.Content.text(), v.calls.syntax.write(m.ToolCalls)), nil
		}
	}
}

// writeResults turns each run of tools' messages into one of the user's.
func writeResults(history []Message) []Message {
	var out []Message
	for i, m := range history {
		if m.Role != "tool" {
			out = append(out, m)
			continue
		}
		if i == 0 || history[i-1].Role != "tool" {
			out = append(out, Message{Role: "user"})
		}
		last := &out[len(out)-1]
		last.Content = append(last.Content, "<tool_response>", m.Content.text(), "</tool_response>")
	}
	return out
}

// writeTools describes the tools in the system message, or for a template that has none, in the first message.
func (v *variant) writeTools(history []Message, tools []any) ([]Message, error) {
	lines := []string{"You can call these functions:"}
	for _, tool := range tools {
		line, err := jinja.ToJSON(tool)
		if err != nil {
			return nil, fmt.Errorf("tools: %w", err)
		}
		lines = append(lines, line)
	}
	example := v.calls.syntax.write([]ToolCall{{Function: Function{"FUNCTION_NAME", `{"PARAMETER": "VALUE"}`}}})
	text := strings.Join(append(lines, "", "To call one, write:", example), "\n")
	switch first := &history[0]; {
	case first.Role == "system" && len(history) > 1:
		first.Content = paragraphs(first.Content.text(), text)
	case first.Role == "system" || v.dropsSystem:
		first.Content = paragraphs(text, first.Content.text())
	default:
		history = slices.Insert(history, 0, Message{Role: "system", Content: Content{text}})
	}
	return history, nil
}

func paragraphs(first, second string) Content {
	if first == "" {
		return Content{second}
	}
	return Content{first, "", second}
}
