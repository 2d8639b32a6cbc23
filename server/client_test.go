package server

import (
	"errors"
	"net/http"
	"testing"

	sdk "github.com/openai/openai-go/v3"
	"github.com/openai/openai-go/v3/option"
	"github.com/openai/openai-go/v3/responses"

	"github.com/shunt/shunt/engine"
	"github.com/shunt/shunt/internal/e2e/scripted"
)

const twoCalls = `<think>Hm.</think>Looking. 🙂<tool_call>{"name": "weather", "arguments": {"city": "Paris"}}</tool_call>` +
	`<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>`

func clientOf(t *testing.T, e *scripted.Engine) sdk.Client {
	f := listen(t, Config{APIKeys: []string{"key"}}).with(e)
	return sdk.NewClient(option.WithBaseURL(f.url+"/v1"), option.WithAPIKey("key"), option.WithHTTPClient(f.client), option.WithMaxRetries(0))
}

func TestOpenAIClientChats(t *testing.T) {
	client := clientOf(t, scripted.Saying(twoCalls))
	params := sdk.ChatCompletionNewParams{
		Model:         "any",
		Messages:      []sdk.ChatCompletionMessageParamUnion{sdk.DeveloperMessage("Be brief."), sdk.UserMessage("hi")},
		Tools:         []sdk.ChatCompletionToolUnionParam{sdk.ChatCompletionFunctionTool(sdk.FunctionDefinitionParam{Name: "weather"})},
		StreamOptions: sdk.ChatCompletionStreamOptionsParam{IncludeUsage: sdk.Bool(true)},
	}
	whole, err := client.Chat.Completions.New(t.Context(), params)
	if err != nil {
		t.Fatal(err)
	}
	var sum sdk.ChatCompletionAccumulator
	stream := client.Chat.Completions.NewStreaming(t.Context(), params)
	for stream.Next() {
		if !sum.AddChunk(stream.Current()) {
			t.Fatalf("the client cannot add %s", stream.Current().RawJSON())
		}
	}
	if err := stream.Err(); err != nil {
		t.Fatal(err)
	}
	for _, reply := range []*sdk.ChatCompletion{whole, &sum.ChatCompletion} {
		c := reply.Choices[0]
		if calls := c.Message.ToolCalls; c.Message.Content != "Looking. 🙂" || c.FinishReason != "tool_calls" || len(calls) != 2 ||
			calls[1].Function.Name != "weather" || calls[1].Function.Arguments != `{"city": "Oslo"}` ||
			reply.Usage.CompletionTokens != int64(len(scripted.Tokenizer().Encode(twoCalls))+1) {
			t.Fatalf("got %+v", reply)
		}
		params.Messages = append(params.Messages, c.Message.ToParam(), sdk.ToolMessage("rain", c.Message.ToolCalls[0].ID))
	}
	if _, err := client.Chat.Completions.New(t.Context(), params); err != nil {
		t.Errorf("its own replies as history: %v", err)
	}

	params.TopP = sdk.Float(2)
	_, err = client.Chat.Completions.New(t.Context(), params)
	if e, ok := errors.AsType[*sdk.Error](err); !ok || e.StatusCode != http.StatusBadRequest || e.Param != "top_p" {
		t.Errorf("a bad setting gave %v", err)
	}
}

func TestOpenAIClientResponds(t *testing.T) {
	client := clientOf(t, scripted.Saying(twoCalls))
	stream := client.Responses.NewStreaming(t.Context(), responses.ResponseNewParams{
		Input: responses.ResponseNewParamsInputUnion{OfString: sdk.String("hi")},
		Tools: []responses.ToolUnionParam{responses.ToolParamOfFunction("weather", map[string]any{"type": "object"}, false)},
	})
	var text string
	var final responses.Response
	for stream.Next() {
		switch event := stream.Current().AsAny().(type) {
		case responses.ResponseTextDeltaEvent:
			text += event.Delta
		case responses.ResponseCompletedEvent:
			final = event.Response
		}
	}
	if stream.Err() != nil || text != "Looking. 🙂" || final.OutputText() != text || len(final.Output) != 4 ||
		final.Output[3].AsFunctionCall().Arguments != `{"city": "Oslo"}` {
		t.Errorf("got %q, %s and %v", text, final.RawJSON(), stream.Err())
	}
}

func TestOpenAIClientSeesAStreamFail(t *testing.T) {
	e := scripted.Writing(scripted.Tokenizer().Encode("xy")...)
	e.Failure = engine.ErrClosed
	client := clientOf(t, e)
	stream := client.Completions.NewStreaming(t.Context(), sdk.CompletionNewParams{
		Prompt: sdk.CompletionNewParamsPromptUnion{OfArrayOfTokens: []int64{5, 6}},
	})
	for stream.Next() {
		if reason := stream.Current().Choices[0].FinishReason; reason != "" {
			t.Errorf("a stream that failed finished with %q", reason)
		}
	}
	if stream.Err() == nil {
		t.Error("the client took a failed stream for a finished one")
	}
}
