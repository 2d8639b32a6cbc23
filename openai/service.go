// Package openai is the wire format of OpenAI's API, over package generate. It knows nothing of how a request arrives:
// the server and the batch command both go through it.
//
//	body -> generate.Request -> (generate) -> generate.Delta -> events of a stream, or one body
//
// Each endpoint has a reader, which makes the request, and a [generate.Encoder], which writes the reply: chat.go,
// completion.go, and responses.go with input.go, toolbox.go and items.go. Responses may be kept in a [Store].
package openai

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/shunt/shunt/generate"
	"github.com/shunt/shunt/internal/wire"
)

// Service answers the API's requests with one model. It keeps no state but in its [Store], and is safe for concurrent use.
type Service struct {
	generator *generate.Generator
	store     *Store // may be nil
}

// Over returns a service that answers with g, whose memory budgets it shares with g's other users.
func Over(g *generate.Generator) *Service { return &Service{generator: g} }

// WithStore returns a service that keeps its responses in store, unless a request says not to.
func (s *Service) WithStore(store *Store) *Service { return &Service{s.generator, store} }

// NewService returns a service with a generator of its own, for a program that starts its engine and needs only this API.
func NewService(model *generate.Model, e generate.Engine) *Service {
	return Over(generate.New(model, e))
}

// LoadModel reads the model for [NewService], as [generate.LoadModel] describes.
func LoadModel(dir string) (*generate.Model, error) { return generate.LoadModel(dir) }

func (s *Service) model() *generate.Model { return s.generator.Model() }

// Endpoint is the path of a route that generates.
type Endpoint string

// The endpoints that [Service.Start] takes.
const (
	ChatCompletions Endpoint = "/v1/chat/completions"
	Completions     Endpoint = "/v1/completions"
	Responses       Endpoint = "/v1/responses"
)

// Request is a body for an endpoint. Whichever model the body names, the service's own answers.
type Request struct {
	Endpoint Endpoint
	Body     []byte // not used after Start returns
	Caller   generate.Caller
}

// Start checks a request and hands it to the engine. A request that is refused leaves nothing running.
// It waits while other bodies fill the memory for parsing. The work goes on until the reply is read to its end or closed,
// or ctx ends. [generate.AsError] classifies the errors, and [ErrorBody] writes them.
func (s *Service) Start(ctx context.Context, request Request) (reply *generate.EncodedReply, err error) {
	defer generate.Contain(&err)
	if request.Caller.Arrived.IsZero() {
		request.Caller.Arrived = time.Now()
	}
	err = s.parse(ctx, request, func(body wire.Object, past recalled, done func()) (err error) {
		r, encoding := s.read(request.Endpoint, body, past)
		r.Caller, encoding.Streamed, encoding.Parsed = request.Caller, body.Get("stream").Flag(false), done
		body.Measure(&encoding.Footprint)
		if err = body.Err(); err == nil {
			reply, err = s.generator.StartEncoded(ctx, r, encoding)
		}
		return blameTruncation(err, body)
	})
	return reply, err
}

// read turns an endpoint's body into a request and the encoding of its reply. A fault is left in the body.
func (s *Service) read(endpoint Endpoint, body wire.Object, past recalled) (generate.Request, generate.Encoding) {
	switch endpoint {
	case ChatCompletions:
		return s.readChat(body)
	case Completions:
		return s.readCompletion(body)
	}
	return s.readResponse(body, past)
}

// parse calls use with a request's body and what that takes from the store, once there is memory to parse them both. Use may give
// that memory back before it returns.
func (s *Service) parse(ctx context.Context, request Request, use func(body wire.Object, past recalled, done func()) error) error {
	if !slices.Contains([]Endpoint{ChatCompletions, Completions, Responses}, request.Endpoint) {
		return &generate.Error{Status: http.StatusNotFound, Message: "there is no endpoint " + string(request.Endpoint)}
	}
	done, err := s.generator.Parsing(ctx, request.Body)
	if err != nil {
		return err
	}
	done = sync.OnceFunc(done)
	defer done()
	body, err := wire.Parse(request.Body)
	if err != nil {
		return err
	}
	var past recalled
	if request.Endpoint == Responses {
		past = s.recall(body, request.Caller.Tenant)
	}
	if err := body.Err(); err != nil {
		return err
	}
	if past.bytes > 0 {
		done() // to wait for more while holding some could deadlock
		if done, err = s.generator.ParsingBytes(ctx, len(request.Body)+past.bytes); err != nil {
			return err
		}
		done = sync.OnceFunc(done)
		defer done()
	}
	return use(body, past, done)
}

// Models returns the body of /v1/models, which lists the model under each of its names.
func (s *Service) Models() json.RawMessage {
	cards := []json.RawMessage{s.Card(s.model().Name)}
	for _, alias := range s.model().Aliases {
		cards = append(cards, s.Card(alias))
	}
	return wire.Encode(dict{"object": "list", "data": cards})
}

// Card returns the entry in [Service.Models] for one of the model's names.
func (s *Service) Card(name string) json.RawMessage {
	return wire.Encode(dict{
		"id": name, "object": "model", "created": s.generator.Created().Unix(), "owned_by": "shunt",
		"max_model_len": s.generator.Limits().MaxModelLen,
	})
}

// newID returns prefix and 130 random bits.
func newID(prefix string) string { return prefix + rand.Text() }
