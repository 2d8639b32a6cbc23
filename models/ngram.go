package models

import (
	"fmt"

	"github.com/shunt/shunt/models/internal/arch"
	"github.com/shunt/shunt/ops"
	"github.com/shunt/shunt/weights"
)

// nGramEmbedding is a stage that adds to gated residual streams. Its table stays in host memory.
//
// Every rank of an attention group runs it for all tokens, since its convolution needs a token's neighbours. All that it takes
// from a token's owner is how well each stream matches its key.
type nGramEmbedding struct {
	arch.NGramEmbedding
	table                        *weight
	key, value                   linear
	keyNorm, queryNorm, convNorm *weight
	conv                         convolution
	history                      int // the cache

	streams, embedded, values, wide, keys, queries buffer
}

func (s scope) nGramEmbedding(d arch.NGramEmbedding) *nGramEmbedding {
	s, hidden, streams := s.in("ple"), s.model.Hidden, s.streams()
	e := &nGramEmbedding{
		NGramEmbedding: d, table: s.in("ple_embedding").nGramTable(d),
		key: s.linear(d.Width, false, weights.Whole("key_proj", streams.width)), value: s.linear(d.Width, false, weights.Whole("value_proj", hidden)),
		keyNorm: s.norm("norm_key", streams.width), queryNorm: s.norm("norm_query", streams.width), convNorm: s.norm("norm_conv", streams.width),
		conv:    s.dilatedConvolution(d.Taps, len(d.Multipliers), false, []weights.Part{weights.Whole("conv1d", streams.width)}),
		history: s.cache(CacheSpec{Kind: State, Tensors: []TensorSpec{{ops.I32, []int{ops.NGramHistory}}}}),

		streams: streams, embedded: s.buffer("projected", ops.BF16, d.Width), values: s.buffer("n-grams' values", ops.F32, hidden),
		wide: s.buffer("scanned", ops.F32, streams.width),
		keys: s.buffer("streams' gates", ops.BF16, streams.width), queries: s.buffer("normed streams", ops.BF16, streams.width),
	}
	e.conv.taps.deviation = defaultDeviation // its SiLU has a positive mean, which every token would add to its streams
	s.keeps(e.keys)
	return e
}

func (s scope) nGramTable(d arch.NGramEmbedding) *weight {
	var shards []weights.Part
	for first, size := 0, (d.Rows+d.Shards-1)/d.Shards; first < d.Rows; first += size {
		shards = append(shards, weights.Whole(fmt.Sprint("ngram_embedding.shard_", len(shards)), min(size, d.Rows-first)))
	}
	table := s.matrix(d.Width/len(d.Sizes), shards...)
	table.orParts, table.onHost = s.named("", weights.Whole("ngram_embedding", d.Rows)), true

	var sizes, offsets []int64
	var first int64
	for _, size := range d.Sizes {
		sizes, offsets, first = append(sizes, int64(size)), append(offsets, first), first+int64(size)
	}
	s.constant("layer_multipliers", d.Multipliers)
	s.constant("ngram_heads_vocab_sizes", sizes)
	s.constant("ngram_heads_offsets", offsets)
	return table
}

func (*nGramEmbedding) attentionFLOPs(float64) float64 { return 0 }

func (e *nGramEmbedding) record(p *pass) {
	all, dealt := p.Batch.Tokens, p.model.place.dealt()
	embedded := p.buffer(e.embedded)
	p.add(ops.NGramEmbed{
		Batch: p.Batch, Tokens: p.Tokens, Last: p.Last, Boundary: e.Boundary, Multipliers: e.Multipliers, Sizes: e.Sizes,
		Table: p.tensor(e.table), History: p.caches[e.history][0], Out: embedded,
	})

	// The matches are float32, and travel at the start of the rows that an all-gather copies.
	asFloats := func(t ops.Tensor) ops.Tensor { return t.View(0, ops.F32, t.Dim(0), t.Dim(1)/2) }
	p.project(e.key, embedded, ops.Store, p.buffer(e.wide))
	p.normalizeStreams(all, e.wide, e.keyNorm, e.keys)
	p.normalizeStreams(p.own, e.streams, e.queryNorm, e.queries)
	p.add(ops.NGramMatch{Rows: p.own, Dealt: dealt, Queries: p.byStream(e.queries), Keys: p.byStream(e.keys), Out: asFloats(p.owned)})
	if p.allGather(); p.team != nil {
		p.add(p.team.Release(all)...)
	}

	value := p.linear(all, e.value, embedded, ops.Store, p.buffer(e.values))
	value.Scale = 0.5 // Inject doubles a sigmoid
	p.add(value, ops.Inject{Rows: all, In: value.Out, Logits: asFloats(p.normed), Replace: true, Streams: p.byStream(e.wide)})
	p.normalizeStreams(all, e.wide, e.convNorm, e.keys)
	conv := e.conv.of(p, p.buffer(e.keys))
	p.add(conv, ops.NGramAdd{Rows: p.own, Dealt: dealt, Values: p.buffer(e.wide), Convolved: conv.Out, Streams: p.buffer(e.streams)})
}
