package openai

import (
	"context"
	"fmt"
	"strings"
	"testing"

	"github.com/tidwall/gjson"

	"github.com/shunt/shunt/engine"
	"github.com/shunt/shunt/generate"
	"github.com/shunt/shunt/internal/e2e/scripted"
	"github.com/shunt/shunt/internal/wire"
)

// routed is an engine in whose layer l the token at position p chooses the experts p and l.
type routed struct{ *scripted.Engine }

func (e routed) Limits() engine.Limits {
	l := e.Engine.Limits()
	l.SparseLayers, l.TopK = 3, 2
	return l
}

func (e routed) Submit(ctx context.Context, r engine.Request) (engine.Stream, error) {
	s, err := e.Engine.Submit(ctx, r)
	if !r.RoutedExperts {
		return s, err
	}
	return &routedStream{Stream: s, prompt: len(r.Prompt)}, err
}

type routedStream struct {
	engine.Stream
	prompt, written, position int
}

func (s *routedStream) Next() (engine.Event, error) {
	e, err := s.Stream.Next()
	for s.written += len(e.Tokens); s.position < s.prompt+max(s.written-1, 0); s.position++ {
		p := int16(s.position)
		e.Experts = append(e.Experts, p, 0, p, 1, p, 2)
	}
	return e, err
}

func routingOf(tokens int64) string {
	rows := make([]string, tokens)
	for p := range rows {
		rows[p] = fmt.Sprintf("[[%d,0],[%[1]d,1],[%[1]d,2]]", p)
	}
	return "[" + strings.Join(rows, ",") + "]"
}

func TestRoutedExperts(t *testing.T) {
	const ask = `"return_routed_experts":true,`
	for _, group := range []int{1, 3, 100} {
		e := scripted.Saying("<think>a</think>b, c. d")
		e.Group = func() int { return group }
		s := NewService(tiny(), routed{e})
		for fields, endpoint := range map[string]Endpoint{
			`"prompt":"xy","n":2`:      Completions,
			`"prompt":"xy","stop":","`: Completions,
			hello + `,"stop":"c. "`:    ChatCompletions,
		} {
			reply := whole(t, s, endpoint, ask+fields)
			streamed := gjson.ParseBytes(wire.Encode(join(drain(start(t, s, endpoint, ask+fields+`,"stream":true`)))))
			n := reply.Get("choices.#").Int()
			want := routingOf(reply.Get("usage.prompt_tokens").Int() + reply.Get("usage.completion_tokens").Int()/n - 1)
			for i := range n {
				expect(t, reply, fmt.Sprint("choices.", i, ".routed_experts"), want)
				expect(t, streamed, fmt.Sprint("choices.", i, ".routed_experts"), want)
			}
		}
		reply, events := whole(t, s, Responses, ask+`"input":"x"`), drain(start(t, s, Responses, ask+`"input":"x","stream":true`))
		want := routingOf(reply.Get("usage.total_tokens").Int() - 1)
		expect(t, reply, "routed_experts", want)
		expect(t, gjson.ParseBytes(events[len(events)-1].Data), "response.routed_experts", want)
	}

	s := NewService(tiny(), routed{scripted.Saying("x")})
	expect(t, whole(t, s, Completions, ask+`"prompt":[5,6],"max_tokens":0`), "choices.0.routed_experts", routingOf(2))
	expect(t, whole(t, s, Completions, `"prompt":"x"`), "choices.0.routed_experts", "")

	for layers, want := range map[int]string{0: "dense", 1 << 25: "the limit is 67108864"} {
		limits := routed{Engine: new(scripted.Engine)}.Limits()
		limits.SparseLayers = layers
		s := NewService(tiny(), limited{scripted.Saying("x"), limits})
		_, err := s.Start(t.Context(), Request{Endpoint: Completions, Body: []byte("{" + ask + `"prompt":[5,6]}`)})
		if err == nil || generate.AsError(err).Param != "return_routed_experts" || !strings.Contains(err.Error(), want) {
			t.Errorf("with %d layers: %v", layers, err)
		}
	}
}
