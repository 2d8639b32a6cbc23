package engine_test

import (
	"context"
	"fmt"
	"log"

	"github.com/shunt/shunt/cpu"
	"github.com/shunt/shunt/engine"
	"github.com/shunt/shunt/ep/peer"
	"github.com/shunt/shunt/ops"
)

// Generate from a model whose experts are spread over two ranks.
func Example() {
	ctx := context.Background()
	e, err := engine.Start(ctx, engine.Config{
		Model:     "../models/testdata/mixtral",
		Backends:  []ops.Backend{cpu.New(cpu.Options{Threads: 1}), cpu.New(cpu.Options{Threads: 1})},
		Transport: peer.Connect,
	})
	if err != nil {
		log.Fatal(err)
	}
	defer e.Close()

	stream, err := e.Submit(ctx, engine.Request{Prompt: []int32{1, 42, 7}, MaxTokens: 8})
	if err != nil {
		log.Panic(err)
	}
	var event engine.Event
	var tokens []engine.Token
	for event.Finish == "" {
		if event, err = stream.Next(); err != nil {
			log.Panic(err)
		}
		tokens = append(tokens, event.Tokens...)
	}
	fmt.Println(len(tokens), "tokens, ended by", event.Finish)
	// Output: 8 tokens, ended by length
}
