package e2e

import (
	"encoding/json"
	"errors"
	"math"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/openai/openai-go/v3"
	"github.com/openai/openai-go/v3/option"
	"github.com/openai/openai-go/v3/responses"

	"github.com/shunt/shunt/weights/hub"
)

const defaultModel = "ibm-granite/granite-3.1-1b-a400m-instruct"

func TestDefaultModel(t *testing.T) {
	if os.Getenv("SHUNT_E2E") != "1" {
		t.Skip("set SHUNT_E2E=1 to download and run " + defaultModel)
	}
	if _, err := hub.Fetch(t.Context(), defaultModel, hub.Options{Progress: os.Stderr}); errors.Is(err, hub.ErrUnreachable) {
		t.Skipf("WARNING: THE DEFAULT MODEL WAS NOT TESTED: %v", err)
	} else if err != nil {
		t.Fatal(err)
	}
	p := shunt(t, "serve", "--port", "0", "--ep-size", "2", "--max-model-len", "2048", "--api-key", "key")
	client := openai.NewClient(option.WithBaseURL(p.await("ready").Get("url").Str), option.WithAPIKey("key"), option.WithMaxRetries(0))

	t.Run("models", func(t *testing.T) {
		if list := must(client.Models.List(t.Context()))(t); len(list.Data) != 1 || list.Data[0].ID != defaultModel {
			t.Errorf("got %s", list.RawJSON())
		}
	})
	t.Run("chat", func(t *testing.T) { testChat(t, client) })
	t.Run("scores", func(t *testing.T) { testScores(t, client) })
	t.Run("tools", func(t *testing.T) { testTools(t, client) })
	t.Run("schema", func(t *testing.T) { testSchema(t, client) })
	t.Run("responses", func(t *testing.T) {
		reply := must(client.Responses.New(t.Context(), responses.ResponseNewParams{
			Instructions: openai.String(system), Temperature: openai.Float(0), MaxOutputTokens: openai.Int(16),
			Input: responses.ResponseNewParamsInputUnion{OfString: openai.String("What is the capital of Japan?")},
		}))(t)
		if !strings.Contains(reply.OutputText(), "Tokyo") {
			t.Errorf("got %s", reply.RawJSON())
		}
	})

	p.signal(syscall.SIGTERM)
	if status := p.exit(); status != 0 {
		t.Errorf("the exit status is %d", status)
	}
}

func must[T any](value T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
		return value
	}
}

// Without a system message, the model's template puts today's date into the prompt.
const system = "You are a helpful assistant."

func asking(system, question string) openai.ChatCompletionNewParams {
	return openai.ChatCompletionNewParams{
		Model: defaultModel, Temperature: openai.Float(0), MaxCompletionTokens: openai.Int(64),
		Messages: []openai.ChatCompletionMessageParamUnion{openai.SystemMessage(system), openai.UserMessage(question)},
	}
}

func streamed(t *testing.T, client openai.Client, params openai.ChatCompletionNewParams) openai.ChatCompletionChoice {
	t.Helper()
	var sum openai.ChatCompletionAccumulator
	stream := client.Chat.Completions.NewStreaming(t.Context(), params)
	for stream.Next() {
		sum.AddChunk(stream.Current())
	}
	return must(sum, stream.Err())(t).Choices[0]
}

func testChat(t *testing.T, client openai.Client) {
	params := asking(system, "What is the capital of France? Answer in one word.")
	first := streamed(t, client, params)
	again := must(client.Chat.Completions.New(t.Context(), params))(t)
	if !strings.Contains(first.Message.Content, "Paris") || first.FinishReason != "stop" ||
		again.Choices[0].Message.Content != first.Message.Content || again.Usage.PromptTokensDetails.CachedTokens == 0 {
		t.Errorf("streamed, it said %q and finished with %s; whole, %s", first.Message.Content, first.FinishReason, again.RawJSON())
	}
}

func testScores(t *testing.T, client openai.Client) {
	reply := must(client.Completions.New(t.Context(), openai.CompletionNewParams{
		Prompt: openai.CompletionNewParamsPromptUnion{OfArrayOfStrings: []string{"The sky is blue", "The sky is table"}},
		Echo:   openai.Bool(true), Logprobs: openai.Int(1), MaxTokens: openai.Int(0),
	}))(t)
	last := func(i int) float64 {
		scores := reply.Choices[i].Logprobs.TokenLogprobs
		return scores[len(scores)-1]
	}
	if last(0) < last(1)+math.Log(10) {
		t.Errorf("got %s", reply.RawJSON())
	}
}

var citySchema = map[string]any{
	"type": "object", "properties": map[string]any{"city": map[string]any{"type": "string"}}, "required": []string{"city"},
}

func cityOf(text string) string {
	var v struct{ City string }
	_ = json.Unmarshal([]byte(text), &v) // a broken text has no city
	return v.City
}

func testTools(t *testing.T, client openai.Client) {
	params := asking("You are a helpful assistant with access to the following tools. When a tool is required to answer the "+
		"user's query, respond with <|tool_call|> followed by a JSON list of tools used.", "What is the weather in Boston?")
	params.Tools = []openai.ChatCompletionToolUnionParam{openai.ChatCompletionFunctionTool(openai.FunctionDefinitionParam{
		Name: "get_weather", Description: openai.String("Get the current weather in a city"), Parameters: citySchema,
	})}
	var choice openai.ChatCompletionChoice
	for _, c := range []struct {
		mode   string
		strict bool
	}{{"required", false}, {"auto", true}, {"auto", false}} {
		params.ToolChoice.OfAuto, params.Tools[0].OfFunction.Function.Strict = openai.String(c.mode), openai.Bool(c.strict)
		choice = streamed(t, client, params)
		if calls := choice.Message.ToolCalls; choice.FinishReason != "tool_calls" || len(calls) != 1 ||
			calls[0].Function.Name != "get_weather" || !strings.Contains(cityOf(calls[0].Function.Arguments), "Boston") {
			t.Fatalf("with %+v, got %+v", c, choice)
		}
	}
	params.Messages = append(params.Messages, choice.Message.ToParam(),
		openai.ToolMessage(`{"temperature": "17 C", "sky": "cloudy"}`, choice.Message.ToolCalls[0].ID))
	if answer := streamed(t, client, params).Message; !strings.Contains(answer.Content, "17") {
		t.Errorf("given the result, it said %+v", answer)
	}
}

func testSchema(t *testing.T, client openai.Client) {
	params := asking(system, "Which city is the capital of Italy?")
	params.ResponseFormat.OfJSONSchema = &openai.ResponseFormatJSONSchemaParam{
		JSONSchema: openai.ResponseFormatJSONSchemaJSONSchemaParam{Name: "city", Schema: citySchema},
	}
	if choice := streamed(t, client, params); cityOf(choice.Message.Content) != "Rome" || choice.FinishReason != "stop" {
		t.Errorf("got %+v", choice)
	}
}
