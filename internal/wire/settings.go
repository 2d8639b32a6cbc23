package wire

import (
	"encoding/json"
	"math"

	"github.com/shunt/shunt/generate"
)

const maxSaltBytes = 1024

// ReadSettings begins a request with the settings that every format spells alike. The engine checks the ranges of its own.
func ReadSettings(body Object) generate.Request {
	r := generate.Request{
		Sampling:   generate.Sampling{Temperature: body.Get("temperature").Number(), TopP: body.Get("top_p").Number()},
		Priority:   body.Get("priority").Integer(0, math.MinInt32, math.MaxInt32),
		CacheSalt:  body.Get("cache_salt").ShortText(maxSaltBytes),
		FieldNames: generate.FieldNames{},
	}
	if f := body.Get("top_k"); f.Present() {
		r.Sampling.TopK = new(max(0, f.Integer(0, -1, math.MaxInt32)))
	}
	return r
}

// ReadTemplateArgs reads chat_template_kwargs, and returns that object too. Both are empty if the body has none.
func ReadTemplateArgs(body Object) (args map[string]json.RawMessage, given Object) {
	if f := body.Get("chat_template_kwargs"); f.Fits(MaxToolsBytes) {
		args, given = map[string]json.RawMessage{}, f.Object()
		for name, value := range given.Members {
			args[name] = json.RawMessage(value.Raw)
		}
	}
	return args, given
}
