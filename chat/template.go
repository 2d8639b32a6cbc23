// Package chat turns a conversation into a model's prompt, and the model's output into a reply.
package chat

import (
	"encoding/json"
	"os"
	"path/filepath"

	"github.com/ardanlabs/jinja"
)

// Template is a model's chat template. It is safe for concurrent use.
type Template struct {
	jinja    *jinja.Template
	bos, eos string
	style    style
}

// Load reads the chat template of the model in dir. With none there, the error is [ErrNoTemplate].
func Load(dir string) (*Template, error) {
	var config struct {
		Template string `json:"chat_template"`
		BOS      string `json:"bos_token"`
		EOS      string `json:"eos_token"`
	}
	if data, err := os.ReadFile(filepath.Join(dir, "tokenizer_config.json")); err == nil {
		if err := json.Unmarshal(data, &config); err != nil {
			return nil, err
		}
	}
	if data, err := os.ReadFile(filepath.Join(dir, "chat_template.jinja")); err == nil {
		config.Template = string(data)
	}
	if config.Template == "" {
		return nil, ErrNoTemplate
	}
	compiled, err := jinja.Compile(config.Template)
	return &Template{compiled, config.BOS, config.EOS, recognise(config.Template)}, err
}

func (t *Template) variant(Conversation) *Template { return t }

// EOSToken is the end-of-turn token that tokenizer_config.json names, or "".
func (t *Template) EOSToken() string { return t.eos }

// Render returns the prompt for c. It holds any BOS already, so encode it with no post-processor.
// An error is an [*Error].
func (t *Template) Render(c Conversation) (string, error) {
	var messages []any
	for _, m := range c.Messages {
		messages = append(messages, map[string]any{"role": m.Role, "content": m.Content.text()})
	}
	text, err := t.jinja.Render(map[string]any{
		"messages": messages, "add_generation_prompt": c.AddGenerationPrompt, "bos_token": t.bos, "eos_token": t.eos,
	})
	if err != nil {
		return "", refuse("%v", err)
	}
	return text, nil
}
