package anthropic

import (
	"github.com/shunt/shunt/generate"
	"github.com/shunt/shunt/internal/wire"
)

// readRequest leaves any fault in the body.
func readRequest(body wire.Object) generate.Request {
	body.Reject("container", "mcp_servers")
	r := wire.ReadSettings(body)
	r.Stop = body.Get("stop_sequences").Texts(wire.MaxStops)
	r.FieldNames["stop"], r.FieldNames["prompt"] = "stop_sequences", "messages"
	if f := body.Get("max_tokens"); f.Present() {
		r.MaxTokens = new(f.Length(0))
	}
	readConversation(&r, body)
	readThinking(&r, body)
	readTools(&r, body)
	readFormat(&r, body)
	r.TemplateArgs, _ = wire.ReadTemplateArgs(body)
	wire.CheckValues(body.Get("messages"), &r)
	return r
}

// readFormat reads the form that the answer must have. A forced call leaves no answer.
func readFormat(r *generate.Request, body wire.Object) {
	f := body.Get("output_config").Object().Get("format").Or(body.Get("output_format"))
	if !f.Present() || r.ToolChoice != (generate.ToolChoice{}) {
		return
	}
	format := f.Object()
	format.Get("type").Required().Supported("json_schema")
	schema := format.Get("schema").Required()
	r.Shape, r.FieldNames["shape"] = generate.JSONSchema(schema.Raw(wire.MaxSchemaBytes)), schema.Path
}
