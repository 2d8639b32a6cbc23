package openai_test

import (
	"context"
	"fmt"
	"log"

	"github.com/tidwall/gjson"

	"github.com/shunt/shunt/generate"
	"github.com/shunt/shunt/internal/e2e/scripted"
	"github.com/shunt/shunt/openai"
)

func Example() {
	model, err := generate.LoadModel("../tokenizer/testdata/tiny")
	if err != nil {
		log.Fatal(err)
	}
	engine := scripted.Saying("Hello. Goodbye.") // or what engine.Start returns
	service := openai.Over(generate.New(model, engine))

	reply, err := service.Start(context.Background(), openai.Request{
		Endpoint: openai.ChatCompletions,
		Body:     []byte(`{"messages": [{"role": "user", "content": "Hi"}], "stop": " Good"}`),
	})
	if err != nil {
		log.Fatal(err)
	}
	body, err := reply.Collect()
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(gjson.GetBytes(body, "choices.0.message.content"))
	// Output: Hello.
}
