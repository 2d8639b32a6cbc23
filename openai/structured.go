package openai

// constrain refuses the fields that ask for structured output.
func (*Service) constrain(_ *task, body object, format field, tools toolset) {
	body.reject("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar")
	format.object().get("type").supported("text")
	if len(tools.forced) > 0 {
		body.get("tool_choice").unsupported("cannot force a call")
	}
}
