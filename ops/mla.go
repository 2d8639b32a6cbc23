package ops

// MLA is DeepSeek's multi-head latent attention (MLA), in its absorbed form: all heads attend to one cached row
// for each position, which is their key and, in its first `rank` channels, their value. A query has `nope` NoPE dimensions and
// then `rope` rotary ones. In order, it
//
//  1. normalises the first `rank` channels of Latent as Norm does, applies RoPE to the other `rope`, and writes the row to the KV cache;
//  2. makes each head's query of KeyUp[head] · its first `nope` channels, and its other `rope` rotated, rounded to BF16;
//  3. attends from each token to its sequence's positions up to its own, and rounds the result to BF16;
//  4. writes ValueUp[head] · that to Out.
//
// A back end may instead give any of the Chunks the expanded form, which is less arithmetic for a long one. It is
// the same function, rounded at other points. In place of steps 2 to 4, it
//
//  2. makes each head's key of KeyUp[head]ᵀ · a cached row's first `rank` channels and of its other `rope`, and each head's
//     value of ValueUp[head] · those `rank` channels, both rounded to BF16;
//  3. attends to them, or to those that are picked, as Attention does, from the given query with its last `rope` channels rotated and rounded to BF16.
//
// It may overwrite Queries, and all rows of Scratch. What Attention says of shared pages, of unused slots and of an FP8
// cache holds here too.
type MLA struct {
	Batch   Batch
	Queries Tensor // BF16 [tokens, heads * (nope + rope)]; without them, it ends after step 1
	Latent  Tensor // BF16 [tokens, rank + rope]
	Norm    Tensor // F32 [rank]
	Eps     float32

	RoPE        Tensor  // F32 [positions, rope], as in Attention
	Interleaved bool    // pairs channel 2i with 2i+1, in place of i with i + rope/2
	Scale       float32 // multiplies the scores; positive

	// Picks is I32 [tokens, 1, topK] and optional. With it, step 3 takes only the positions that an Indexer has picked.
	Picks Tensor
	// Pool, unless 0, is the positions that a pick stands for. Those after the last whole run are taken too, and rope may be 0.
	Pool int

	CacheFactor float32 // multiplies a whole row, as Attention's KeyFactor

	KeyUp   Tensor // BF16 [heads, rank, nope]
	ValueUp Tensor // BF16 [heads, valueDim, rank]

	// rank is a multiple of 32 up to 512, rope one of 16 up to 64, and nope and valueDim are multiples of 16 up to 256.
	Cache   Tensor // BF16 or U8 [pages, PageSize, rank + rope]
	Scratch Tensor // BF16 [tokens, heads * (2*rank + rope)], with more rows if the Batch's Prompts need them for their ExpansionBytes
	Out     Tensor // BF16 [tokens, heads * valueDim]
}

// Sparse returns step 3 of one that has Picks, without its Queries and its Out.
func (m MLA) Sparse() SparseAttention {
	return SparseAttention{
		Batch: m.Batch, Heads: m.KeyUp.Dim(0), KVHeads: 1, Keys: EntryCache{m.Cache, 1}, Picks: m.Picks,
		Block: max(m.Pool, 1), Tail: m.Pool > 0, Scale: m.Scale,
	}
}

func (MLA) op() {}
