package openai_test

import (
	"context"
	"fmt"
	"log"

	"github.com/tidwall/gjson"

	"github.com/shunt/shunt/internal/e2e/scripted"
	"github.com/shunt/shunt/openai"
)

func Example() {
	model, err := openai.LoadModel("../tokenizer/testdata/tiny")
	if err != nil {
		log.Fatal(err)
	}
	service := openai.NewService(model, scripted.Saying("Hello. Goodbye.")) // or what engine.Start returns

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
