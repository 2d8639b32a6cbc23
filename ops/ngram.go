package ops

// The operations of n-gram embeddings. A token's last few tokens pick rows of a large table, which give it a value, and a key for
// each of its residual streams. A stream takes as much of the value as it matches its key.

// NGramHistory is how many earlier tokens a sequence keeps. An n-gram has at most one more.
const NGramHistory = 4

// NGramEmbed looks up a row for each head of each token. The heads are divided evenly among the n-grams of 2 tokens and more, up
// to one for each multiplier. With xₛ the token s places back, the hash of an n-gram is
//
//	x₀ * Multipliers[0] xor ... xor xₙ₋₁ * Multipliers[n-1]
//
// A head takes the row hash mod its size, in its part of the table. Boundary stands for any token before the sequence's first,
// and for any before an earlier Boundary. History is that of the sequence's slot, as in Convolution.
type NGramEmbed struct {
	Batch        Batch
	Tokens, Last Tensor // as in Embed
	Boundary     int32
	Multipliers  []int64 // no product with a token overflows
	Sizes        []int32 // of each head's part; the parts lie end to end

	Table   Tensor // BF16 [rows, dim]; it may lie in host memory
	History Tensor // I32 [sequence slots, NGramHistory], the oldest first
	Out     Tensor // BF16 [tokens, heads * dim]
}

// Order returns the number of tokens in a head's n-grams.
func (e NGramEmbed) Order(head int) int { return 2 + head/(len(e.Sizes)/(len(e.Multipliers)-1)) }

// NGramMatch compares each stream with its key. With x = Queries[t, j] · Keys[token, j] / sqrt(hidden), it writes
// Out[t, j] = sign(x) * sqrt(max(|x|, 1e-6)).
type NGramMatch struct {
	Rows    Count
	Dealt   Dealt
	Queries Tensor // BF16 [rows, n, hidden]
	Keys    Tensor // BF16 [tokens, n, hidden]
	Out     Tensor // F32 [rows, any]; the rest of a row is untouched
}

// NGramAdd ends the block: Streams[t] += Values[token] + Convolved[token].
type NGramAdd struct {
	Rows      Count
	Dealt     Dealt
	Values    Tensor // F32 [tokens, width]
	Convolved Tensor // BF16 [tokens, width]
	Streams   Tensor // F32 [rows, width]
}

func (NGramEmbed) op() {}
func (NGramMatch) op() {}
func (NGramAdd) op()   {}
