package server

import (
	"context"
	"encoding/json"
	"strings"
	"testing"

	"github.com/shunt/shunt/engine"
	"github.com/shunt/shunt/internal/e2e/scripted"
)

// conversations has the fields of a request for each route that takes one.
var conversations = map[string]string{
	"/v1/chat/completions": `"messages":[{"role":"user","content":"hi"}]`,
	"/v1/messages":         `"system":"x","messages":[{"role":"user","content":"hi"}]`,
	"/v1/responses":        `"instructions":"y","input":"hi"`,
}

func TestRenderGivesTheEnginesPrompt(t *testing.T) {
	e := scripted.Saying("xy")
	f := listen(t, Config{}).with(e)
	for route, fields := range conversations {
		f.do("POST "+route, "{"+fields+"}").expect(t, 200)
		tokens, _ := json.Marshal(e.Last().Prompt)
		f.do("POST "+route+"/render", "{"+fields+"}").expect(t, 200, `{"token_ids":`+string(tokens)+"}")
		f.do("POST "+route+"/render", "{}").expect(t, 400)
		f.do("POST "+route, "{"+fields+`,"kv_transfer_params":{"do_remote_decode":true}}`).expect(t, 400, "kv_transfer_params")
	}
}

// fetching is an engine that calls a function in place of a transfer.
type fetching struct {
	*scripted.Engine
	meanwhile func()
}

func (fetching) Limits() engine.Limits {
	limits := scripted.Limits
	limits.KVTransfer = true
	return limits
}

func (fetching) HandOver(engine.Request) string { return "" }

func (e fetching) TakeOver(context.Context, engine.Request, string) error {
	e.meanwhile()
	return nil
}

func TestATransferHoldsNoMemoryForParsing(t *testing.T) {
	const padding, parsing = 100 << 10, 128 * 100 << 10
	for route, fields := range conversations {
		f, held := listen(t, Config{}), make(chan int64, 1)
		f.with(fetching{scripted.Saying("xy"), func() { held <- f.generator.Load().MemoryInUse() }})
		f.do("POST "+route, "{"+fields+`,"kv_transfer_params":{"do_remote_prefill":true,"tickets":["t"]},"padding":"`+strings.Repeat("x", padding)+`"}`).expect(t, 200)
		if bytes := <-held; bytes >= parsing {
			t.Errorf("%s holds %d bytes", route, bytes)
		}
	}
}
