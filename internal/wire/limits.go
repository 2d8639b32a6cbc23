package wire

// The limits on a body. Package generate has those on its size and on what it asks for, and docs/api.md states them all.
const (
	MaxDepth          = 128     // arrays and objects, one inside another
	MaxItems          = 1 << 20 // strings, arrays and objects in the messages or the input items
	MaxMembers        = 1024    // fields of the request, or of an object in it other than a schema
	MaxMessages       = 32768   // also a message's parts, and the input items of a response
	MaxTools          = 1024    // also the calls in one message
	MaxToolsBytes     = 4 << 20 // the tools together; also a template's other arguments
	MaxTemplateValues = 1 << 18 // in the tools, the template's other arguments and the calls together
	MaxSchemaBytes    = 1 << 20 // a schema, or a list of choices
	MaxStops          = 64
)
