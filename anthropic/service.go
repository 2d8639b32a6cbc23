// Package anthropic is the wire format of Anthropic's Messages API, over package generate. It knows nothing of how a
// request arrives: the server and the batch command both go through it.
//
//	body -> generate.Request -> (generate) -> generate.Delta -> events of a stream, or one message
package anthropic

import (
	"context"
	"encoding/json"
	"sync"
	"time"

	"github.com/shunt/shunt/generate"
	"github.com/shunt/shunt/internal/wire"
)

// The paths of the API's routes.
const (
	MessagesPath    = "/v1/messages"
	RenderPath      = "/v1/messages/render"
	CountTokensPath = "/v1/messages/count_tokens"
)

// Start checks a request for a message and hands it to g, whichever model it names. A request that is refused leaves
// nothing running. It waits while other bodies fill the memory for parsing, and keeps nothing of data. The work goes on
// until the reply is read to its end or closed, or ctx ends. [generate.AsError] classifies the errors, and [ErrorBody]
// writes them.
func Start(ctx context.Context, g *generate.Generator, data []byte, caller generate.Caller) (_ *generate.EncodedReply, err error) {
	defer generate.Contain(&err)
	if caller.Arrived.IsZero() {
		caller.Arrived = time.Now()
	}
	parsed, err := g.Parsing(ctx, data)
	if err != nil {
		return nil, err
	}
	parsed = sync.OnceFunc(parsed)
	defer parsed()
	body, err := wire.Parse(data)
	if err != nil {
		return nil, err
	}
	r := readRequest(body)
	r.Caller = caller
	wire.ReadTransfer(g, &r, body)
	encoder := &encoder{model: g.Model().Name, context: g.Limits().MaxModelLen, omitsThinking: omitsThinking(body)}
	encoding := generate.Encoding{Encoder: encoder, Streamed: body.Get("stream").Flag(false), Parsed: parsed}
	encoding.KeepsOutput = encoder.omitsThinking
	body.Measure(&encoding.Footprint)
	if err := body.Err(); err != nil {
		return nil, err
	}
	return g.StartEncoded(ctx, r, encoding)
}

// CountTokens answers with the length of the prompt that [Start] would make of a body. A server first waits for
// [generate.Generator.Parsing].
func CountTokens(g *generate.Generator, data []byte) (json.RawMessage, error) {
	tokens, err := tokenize(g, data)
	if err != nil {
		return nil, err
	}
	return wire.Encode(dict{"input_tokens": len(tokens)}), nil
}

// Render answers with that prompt's token ids, for a router. A server first waits for [generate.Generator.Parsing].
func Render(g *generate.Generator, data []byte) (json.RawMessage, error) {
	tokens, err := tokenize(g, data)
	if err != nil {
		return nil, err
	}
	return wire.Encode(dict{"token_ids": tokens}), nil
}

func tokenize(g *generate.Generator, data []byte) (_ []int32, err error) {
	defer generate.Contain(&err)
	body, err := wire.Parse(data)
	if err != nil {
		return nil, err
	}
	r := readRequest(body)
	if err := body.Err(); err != nil {
		return nil, err
	}
	return g.Tokenize(r)
}

// dict is a JSON object that is written once and has no shape worth a name.
type dict = map[string]any
