package server

import "github.com/shunt/shunt/anthropic"

var anthropicMessages = wireFormat{
	errorBody: anthropic.ErrorBody,
	idHeader:  "Request-Id",
	routes: map[string]route{
		anthropic.MessagesPath:    generating(anthropic.Start),
		anthropic.RenderPath:      converting(anthropic.Render),
		anthropic.CountTokensPath: converting(anthropic.CountTokens),
	},
}
