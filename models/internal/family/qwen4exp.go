package family

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"math/big"
	"slices"

	"github.com/shunt/shunt/models/internal/arch"
	"github.com/shunt/shunt/ops"
)

// qwen4Exp is qwen35MoE with gated residual streams in place of its norms, and with an indexer that picks runs of tokens for its
// attention. Some layers begin by adding embeddings of n-grams to the streams.
func qwen4Exp(m *model, c *config) error {
	own := qwen4Settings{qwenSettings: qwenSettings{SparseStep: 1, Normalize: true}, Interval: 4, Streams: 4, GateRank: 320}
	if err := own.read(m, c); err != nil {
		return err
	}
	embeddings, err := nGramEmbeddings(m, c)
	if err != nil {
		return err
	}
	m.Names, m.NormOffset = qwenVisionNames(), 1
	m.Streams = arch.Streams{Count: own.Streams, GateRank: own.GateRank, Head: "hyper_connection_mixer"}
	attention := arch.PooledAttention{Indexer: arch.Indexer{Heads: own.IndexHeads, Dim: own.IndexDim, TopK: own.Budget}, Pool: own.Pool}
	delta := arch.GatedDeltaRule{DeltaSizes: own.DeltaSizes, SigmoidGate: own.DeltaGate == "sigmoid"}
	delta.In, delta.Rates = separateProjections(own.DeltaSizes)
	layer := func(mixer arch.Block, index int) arch.Layer {
		return arch.Layer{{Connection: "attn_hyper_connection", Block: mixer}, {Connection: "mlp_hyper_connection", Block: own.mlp(m, c, index)}}
	}
	for i := range m.Layers {
		var mixer arch.Block = attention
		if c.LayerTypes == nil && (i+1)%own.Interval != 0 || c.LayerTypes != nil && c.LayerTypes[i] == linearAttention {
			mixer = delta
		}
		m.Layers[i] = layer(mixer, i)
		if embedding, ok := embeddings[i]; ok {
			m.Layers[i] = slices.Insert(m.Layers[i], 0, arch.Stage{Block: embedding})
		}
	}
	return m.setQwenMTP(c, layer(attention, 0))
}

type qwen4Settings struct {
	qwenSettings
	arch.DeltaSizes
	Interval  int    `json:"full_attention_interval"`
	DeltaGate string `json:"output_gate_type"`
	Streams   int    `json:"hc_count"`
	GateRank  int    `json:"hc_lowrank"`

	IndexHeads int `json:"indexer_n_heads"`
	IndexDim   int `json:"indexer_head_dim"`
	Budget     int `json:"indexer_budget"`
	Pool       int `json:"indexer_compress_ratio"`
}

func (q *qwen4Settings) read(m *model, c *config) error {
	err := cmp.Or(c.decode(q), c.want(map[string]any{"indexer_kv_heads": 1.0, "attention_bias": false, "use_sliding_window": false}))
	if c.LayerTypes != nil {
		err = cmp.Or(err, c.checkLayerTypes("layer_types", linearAttention, fullAttention, indexedAttention))
	}
	if q.DeltaGate != "sigmoid" && !isSiLU(q.DeltaGate) {
		err = cmp.Or(err, fmt.Errorf("output_gate_type is %q, and only silu and sigmoid are implemented", q.DeltaGate))
	}
	if err := cmp.Or(err, checkSize("head_dim", c.HeadDim, 32, maxHeadDim), m.setPartialHeads(c, 0.25)); err != nil {
		return err
	}
	return cmp.Or(
		checkDeltaSizes(q.DeltaSizes), q.setExperts(m, c, true), checkSize("full_attention_interval", q.Interval, 1, maxLayers),
		checkSize("hc_count", q.Streams, 1, ops.MaxStreams), checkSize("hc_lowrank", q.GateRank, 8, maxWidth),
		checkSize("indexer_n_heads", q.IndexHeads, 1, 64), checkSize("indexer_head_dim", q.IndexDim, 32, 128),
		checkSize("head_dim times partial_rotary_factor", 2*len(m.RoPE.Frequencies), 16, q.IndexDim),
		checkSize("indexer_budget", q.Budget, 1, 1<<16), checkPool("indexer_compress_ratio", q.Pool, q.Budget),
	)
}

// nGramEmbeddings returns those of the layers that have one. Each head's part of a table has a prime number of rows of its own.
func nGramEmbeddings(m *model, c *config) (map[int]arch.NGramEmbedding, error) {
	own := struct {
		Layers  []int  `json:"ple_layer_ids"` // counted from 1
		Width   int    `json:"ple_embed_dim"`
		Taps    int    `json:"ple_conv_kernel_size"`
		Longest int    `json:"ngram_size"`
		Heads   int    `json:"heads_per_ngram"`
		Least   int    `json:"ngram_vocab_size_base"`
		Padding int    `json:"make_ngram_vocab_size_divisible_by"`
		Shards  int    `json:"split_ngram_parts"`
		Seed    uint64 `json:"seed"`
	}{Width: m.Hidden, Taps: 4, Longest: 3, Heads: 8, Least: 20_000_000, Padding: 128, Shards: 512, Seed: 1234}
	if err := c.decode(&own); err != nil || len(own.Layers) == 0 {
		return nil, err
	}
	const mostLayers, mostHistory = 8, 16
	own.Layers = slices.Compact(slices.Sorted(slices.Values(own.Layers)))
	boundary, heads := c.values["eos_token_id"], (own.Longest-1)*own.Heads
	if boundary.IsArray() {
		boundary = boundary.Get("0")
	}
	switch {
	case len(own.Layers) > mostLayers || own.Layers[0] < 1 || slices.Max(own.Layers) > c.Layers:
		return nil, fmt.Errorf("ple_layer_ids must have at most %d layers, counted from 1 to %d", mostLayers, c.Layers)
	case own.Longest < 2 || own.Longest > ops.NGramHistory+1 || (own.Taps-1)*own.Longest > mostHistory:
		return nil, fmt.Errorf("ngram_size is %d, and must be from 2 to %d, with a convolution that reaches back no more than %d tokens",
			own.Longest, ops.NGramHistory+1, mostHistory)
	case boundary.Value() == nil || boundary.Num < 0 || boundary.Num >= float64(m.Vocab):
		return nil, errors.New("eos_token_id is missing or not in the vocabulary, and n-grams end at it")
	}
	if err := cmp.Or(
		checkTaps("ple_conv_kernel_size", own.Taps), checkSize("heads_per_ngram", own.Heads, 1, 32),
		checkSize("ngram_vocab_size_base", own.Least, 1, 1<<30), checkSize("split_ngram_parts", own.Shards, 1, 1<<12),
		checkSize("make_ngram_vocab_size_divisible_by", own.Padding, 1, 1<<20),
	); err != nil {
		return nil, err
	}
	embeddings, prime := map[int]arch.NGramEmbedding{}, int64(own.Least-1)
	for index, layer := range own.Layers {
		e := arch.NGramEmbedding{Boundary: int32(boundary.Num), Width: own.Width, Shards: own.Shards, Taps: own.Taps}
		for i := range uint64(own.Longest) { // odd, and small enough for a product with any token
			e.Multipliers = append(e.Multipliers, int64(2*(ops.Hash(own.Seed+10007*uint64(index), i+1)%uint64(math.MaxInt64/m.Vocab/2))+1))
		}
		for range heads {
			for prime++; !big.NewInt(prime).ProbablyPrime(0); { // which is exact for 64 bits
				prime++
			}
			e.Sizes, e.Rows = append(e.Sizes, int32(prime)), e.Rows+int(prime)
		}
		e.Rows = (e.Rows + own.Padding - 1) / own.Padding * own.Padding
		embeddings[layer-1] = e
	}
	return embeddings, checkSize("ple_embed_dim", own.Width, 8*heads, maxWidth)
}
