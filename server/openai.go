package server

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"strings"

	"github.com/shunt/shunt/generate"
	"github.com/shunt/shunt/openai"
)

// The routes with a parameter.
const (
	modelPath    = "/v1/models/{model}"
	responsePath = "/v1/responses/{id}"
)

var openAI = wireFormat{
	errorBody: openai.ErrorBody,
	routes: map[string]route{
		string(openai.ChatCompletions): openAIGenerating(openai.ChatCompletions),
		string(openai.Completions):     openAIGenerating(openai.Completions),
		string(openai.Responses):       openAIGenerating(openai.Responses),

		string(openai.ChatCompletions) + "/render": rendering(openai.ChatCompletions),
		string(openai.Completions) + "/render":     rendering(openai.Completions),
		string(openai.Responses) + "/render":       rendering(openai.Responses),

		"/v1/responses/input_tokens": {method: http.MethodPost, handle: inputTokens},
		responsePath:                 {method: http.MethodGet, handle: storedResponse, remove: deleteResponse},

		"/tokenize":       converting(tokenize),
		"/detokenize":     converting(detokenize),
		"/tokenizer_info": {method: http.MethodGet, handle: tokenizerInfo},
		"/v1/models":      {method: http.MethodGet, handle: models},
		modelPath:         {method: http.MethodGet, handle: model},
	},
}

// openAI returns the service that has the server's stored responses.
func (x *exchange) openAI() *openai.Service { return openai.Over(x.generator).WithStore(x.responses) }

func openAIGenerating(endpoint openai.Endpoint) route {
	return route{method: http.MethodPost, handle: func(x *exchange) error {
		return x.answer(func(ctx context.Context, _ *generate.Generator, body []byte, caller generate.Caller) (*generate.EncodedReply, error) {
			return x.openAI().Start(ctx, openai.Request{Endpoint: endpoint, Body: body, Caller: caller})
		})
	}}
}

func rendering(endpoint openai.Endpoint) route {
	return route{method: http.MethodPost, handle: func(x *exchange) error {
		return x.withBody(func(ctx context.Context, body []byte) error {
			return x.send(x.openAI().Render(ctx, openai.Request{Endpoint: endpoint, Body: body, Caller: generate.Caller{Tenant: x.tenant}}))
		})
	}}
}

func inputTokens(x *exchange) error {
	return x.withBody(func(ctx context.Context, body []byte) error {
		return x.send(x.openAI().InputTokens(ctx, x.tenant, body))
	})
}

func storedResponse(x *exchange) error {
	if x.http.QueryArgs().GetBool("stream") {
		e := generate.Invalid("stream", "is not supported for a stored response")
		e.Code = generate.CodeUnsupported
		return e
	}
	return x.send(x.openAI().Response(x.tenant, x.parameter))
}

func deleteResponse(x *exchange) error {
	return x.send(x.openAI().DeleteResponse(x.tenant, x.parameter))
}

func tokenize(g *generate.Generator, body []byte) (json.RawMessage, error) {
	return openai.Over(g).Tokenize(body)
}

func detokenize(g *generate.Generator, body []byte) (json.RawMessage, error) {
	return openai.Over(g).Detokenize(body)
}

func tokenizerInfo(x *exchange) error { return x.send(openai.Over(x.generator).TokenizerInfo()) }

func models(x *exchange) error { return x.send(openai.Over(x.generator).Models(), nil) }

func model(x *exchange) error {
	if m := x.generator.Model(); x.parameter != m.Name && !slices.Contains(m.Aliases, x.parameter) {
		return &generate.Error{Status: http.StatusNotFound, Message: "the only model here is " + m.Name, Code: "model_not_found"}
	}
	return x.send(openai.Over(x.generator).Card(x.parameter), nil)
}

// noRoute refuses a path that no format has, with advice for the mistakes that are made with clients.
func noRoute(path string) error {
	message := fmt.Sprintf("there is no route %.200q", path)
	if strings.HasPrefix(path, string(openai.ChatCompletions)+"/") {
		message += "; chats are not stored, whatever store says"
	} else if strings.HasPrefix(path, "/v1/v1/messages") {
		message += "; Anthropic's clients add /v1 themselves, so leave it out of their base URL"
	} else if !strings.HasPrefix(path, "/v1/") || strings.HasPrefix(path, "/v1/v1/") {
		message += "; a client's base URL should end in /v1"
	}
	return &generate.Error{Status: http.StatusNotFound, Message: message, Code: "unknown_url"}
}
