package models

import (
	"slices"
	"testing"

	"github.com/shunt/shunt/cuda"
	"github.com/shunt/shunt/internal/backendtest"
	"github.com/shunt/shunt/ops"
)

// A lone decode has kernels of its own. Only at real widths do their rings wrap around, while they overlap and the memory is busy.
func TestDeterministicDecodesHaveTheBitsOfAPrompt(t *testing.T) {
	const tokens, decodes = 1100, 16
	for _, shape := range []string{"qwen3-30b-a3b", "qwen3-235b-a22b"} {
		t.Run(shape, func(t *testing.T) {
			b := backendtest.GPU(t, cuda.Options{Deterministic: true})(t)
			m := must(OpenOverridden("../scripts/shapes/"+shape, `{"num_hidden_layers": 3, "num_experts": 32, "vocab_size": 2048}`, Precision{}))
			f := &fixture{tokens: make([]int32, tokens)}
			for i := range f.tokens {
				f.tokens[i] = int32(i)
			}
			f.loaded = loaded{b, newShards(t, m, f.room(), []ops.Backend{b})[0]}
			f.ranks = []loaded{f.loaded}
			must(0, f.shard.Randomize(t.Context(), b))

			prompt := f.run(0, tokens)
			inPrompt := func(token int) []float32 { return prompt[token*m.Vocab:][:m.Vocab] }
			for i := tokens - decodes; i < tokens; i++ {
				if slices.Equal(inPrompt(i), inPrompt(i-1)) {
					t.Errorf("tokens %d and %d have the same logits", i-1, i)
				}
				if !slices.Equal(f.run(i, i+1), inPrompt(i)) {
					t.Errorf("token %d has other logits as a decode than in the prompt", i)
				}
			}
		})
	}
}
