package chat

import (
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/shunt/shunt/chat/internal/jinja"
)

// A variant is one Jinja source, and what is known of its ways.
type variant struct {
	style
	jinja  *jinja.Template
	tokens map[string]string

	sortsTools      bool // the model's tokenizer class sorts the keys of tools before the template sees them
	knowsDeveloper  bool
	contentParts    bool // it wants content as a list of parts, not as text
	foreignCalls    bool // it writes calls in a format that no parser of ours reads
	stringArguments bool // it wants a call's arguments as text, not as an object
	// What the template drops or fails on, and is written into messages for it.
	dropsCalls, dropsResults, dropsTools, dropsSystem bool
}

var developerRole = regexp.MustCompile(`['"]developer['"]`)

func newVariant(source string, tokens map[string]string) (*variant, error) {
	compiled, err := jinja.Compile(source)
	if err != nil {
		return nil, err
	}
	v := &variant{style: recognise(source), jinja: compiled, tokens: tokens, knowsDeveloper: developerRole.MatchString(source)}
	v.probe()
	return v, nil
}

// probe learns what the template can do by trying it. Each finding changes how the later trials are rendered.
func (v *variant) probe() {
	shows := func(want string, c Conversation) bool {
		text, err := v.render(c)
		return err == nil && strings.Contains(text, want) && !strings.Contains(text, "{'probe_key'")
	}
	ask := Message{Role: "user", Content: Content{"probe_question"}}
	call := Message{Role: "assistant", ToolCalls: []ToolCall{{"probe0001", Function{"probe", `{"probe_key": "probe_value"}`}}}}
	result := Message{Role: "tool", Content: Content{"probe_result"}, ToolCallID: "probe0001"}
	system := Message{Role: "system", Content: Content{"probe_system"}}
	tools := []json.RawMessage{json.RawMessage(`{"type": "function", "function": {"name": "probe", "description": "probe_tool",
		"parameters": {"type": "object", "properties": {"probe_key": {"type": "string", "description": "A key."}}, "required": []}}}`)}

	if asked := (Conversation{Messages: []Message{ask}}); !shows("probe_question", asked) {
		v.contentParts = true
		v.contentParts = shows("probe_question", asked)
	}
	v.dropsSystem = !shows("probe_system", Conversation{Messages: []Message{system, ask}})
	called := Conversation{Messages: []Message{ask, call}, Tools: tools}
	if !shows("probe_value", called) {
		v.stringArguments = true
		v.dropsCalls = !shows("probe_value", called)
	}
	if v.calls != harmony {
		v.foreignCalls = !slices.ContainsFunc(v.calls.opens, func(marker string) bool { return shows(marker, called) }) &&
			!v.dropsCalls
	}
	v.dropsResults = !shows("probe_result", Conversation{Messages: []Message{ask, call, result}, Tools: tools})
	v.dropsTools = !shows("probe_tool", Conversation{Messages: []Message{ask}, Tools: tools})
}

func (v *variant) render(c Conversation) (string, error) {
	variables, err := v.variables(c)
	if err != nil {
		return "", err
	}
	text, err := v.jinja.Render(variables)
	if raised, ok := errors.AsType[jinja.RaisedError](err); ok {
		return "", fmt.Errorf("the model's chat template refuses this conversation: %w", raised)
	} else if err != nil {
		return "", fmt.Errorf("the model's chat template cannot render this conversation: %w", err)
	}
	return text, nil
}

// unfinished marks the end of a message that is to be continued. Its space shows whether the template trims.
const unfinished = "CONTINUE_FINAL_MESSAGE_TAG "

func (v *variant) renderUnfinished(c Conversation) (string, error) {
	c.Messages = slices.Clone(c.Messages)
	last := &c.Messages[len(c.Messages)-1]
	if len(last.ToolCalls) > 0 {
		return "", errors.New("continue_final_message cannot continue a message that has tool calls")
	}
	last.Content = Content{last.Content.text() + unfinished}
	text, err := v.render(c)
	if err != nil {
		return "", err
	}
	end := strings.LastIndex(text, strings.TrimSpace(unfinished))
	if end < 0 {
		return "", errors.New("continue_final_message is set, and the model's chat template drops the final message")
	}
	if !strings.HasPrefix(text[end:], unfinished) {
		return jinja.TrimRight(text[:end]), nil
	}
	return text[:end], nil
}
