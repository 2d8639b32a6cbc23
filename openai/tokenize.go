package openai

import (
	"context"
	"encoding/json"
	"net/http"

	"github.com/shunt/shunt/generate"
	"github.com/shunt/shunt/internal/wire"
)

// Tokenize answers /tokenize: the ids of a prompt, or of messages as the chat template renders them. A server first waits
// for [generate.Generator.Parsing].
func (s *Service) Tokenize(data []byte) (_ json.RawMessage, err error) {
	defer generate.Contain(&err)
	body, err := wire.Parse(data)
	if err != nil {
		return nil, err
	}
	r := generate.Request{FieldNames: generate.FieldNames{}}
	if text := body.Get("prompt"); body.Get("messages").Present() {
		readMessages(&r, body)
		chooseTools(&r, body, readFunctions(body))
		wire.CheckValues(body.Get("messages"), &r)
	} else if text.Required().Is(text.IsText(), "a string") {
		r.Prompts = []generate.Prompt{readPrompt(text, body.Get("add_special_tokens").Flag(true))}
	}
	spelled := body.Get("return_token_strs").Flag(false)
	if err := body.Err(); err != nil {
		return nil, err
	}
	tokens, err := s.generator.Tokenize(r)
	if err != nil {
		return nil, err
	}
	reply := dict{"count": len(tokens), "max_model_len": s.generator.Limits().MaxModelLen, "tokens": append([]int32{}, tokens...)}
	if spelled {
		names, speller := make([]string, len(tokens)), speller{model: s.model()}
		for i, id := range tokens {
			names[i] = speller.name(id)
		}
		reply["token_strs"] = names
	}
	return wire.Encode(reply), nil
}

// Render answers an endpoint's /render, for a router: the token ids that [Service.Start] would give the engine. For completions
// the reply is a list, with an object for each prompt.
func (s *Service) Render(ctx context.Context, request Request) (json.RawMessage, error) {
	prompts, err := s.prompts(ctx, request)
	if err != nil {
		return nil, err
	}
	rendered := make([]dict, len(prompts))
	for i, tokens := range prompts {
		rendered[i] = dict{"token_ids": tokens}
	}
	if request.Endpoint == Completions {
		return wire.Encode(rendered), nil
	}
	return wire.Encode(rendered[0]), nil
}

// prompts returns the tokens of a request's prompts, of which there is at least one.
func (s *Service) prompts(ctx context.Context, request Request) (prompts [][]int32, err error) {
	defer generate.Contain(&err)
	err = s.parse(ctx, request, func(body wire.Object, past recalled, _ func()) (err error) {
		r, _ := s.read(request.Endpoint, body, past)
		if err = body.Err(); err == nil {
			prompts, err = s.generator.TokenizeAll(r)
		}
		return err
	})
	return prompts, err
}

// Detokenize answers /detokenize: the text of some ids. A server first waits for [generate.Generator.Parsing].
func (s *Service) Detokenize(data []byte) (_ json.RawMessage, err error) {
	defer generate.Contain(&err)
	body, err := wire.Parse(data)
	if err != nil {
		return nil, err
	}
	f, tok := body.Get("tokens").Required(), s.model().Tokenizer()
	tokens := f.TokenIDs(generate.MaxTokenIDs)
	if tok == nil {
		f.Unsupported("needs a tokenizer, and the model's folder has no tokenizer.json or tiktoken.model")
		return nil, body.Err()
	}
	vocab, size := max(s.generator.Limits().Vocab, tok.Size()), 0
	for _, id := range tokens {
		if id < 0 || int(id) >= vocab {
			f.Refuse("has token id %d, and the vocabulary runs from 0 to %d", id, vocab-1)
			break
		}
		size += len(tok.Bytes(id))
		if size > generate.MaxBodyBytes {
			f.Refuse("spell more than %d MiB of text, which is the limit", generate.MaxBodyBytes>>20)
		}
	}
	if err := body.Err(); err != nil {
		return nil, err
	}
	return wire.Encode(dict{"prompt": tok.Decode(tokens)}), nil
}

// TokenizerInfo answers /tokenizer_info: the tokenizer's settings, its special tokens and the chat template.
func (s *Service) TokenizerInfo() (json.RawMessage, error) {
	info := s.model().TokenizerConfig()
	if info == nil {
		return nil, &generate.Error{Status: http.StatusNotFound, Message: "the model's folder has no tokenizer.json or tiktoken.model"}
	}
	if info["tokenizer_class"] == nil { // which vLLM always gives
		info["tokenizer_class"] = "PreTrainedTokenizerFast"
	}
	return wire.Encode(info), nil
}
