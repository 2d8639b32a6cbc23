package ops

// PageSize is the number of tokens in a page of the KV cache, which vLLM calls a block.
const PageSize = 16

// Batch says how a step's tokens divide into sequences. Each sequence brings a run of consecutive
// positions. Those that bring one token may come first, as Decodes; all others are Chunks of a prefill.
type Batch struct {
	Tokens  Count
	Decodes Count // sequences 0 to Decodes-1; sequence s brings token s
	Chunks  Count // the sequences after them, of one token or more

	// Prompts, unless its Max is 0, counts the last of the Chunks, which bring tokens of prompts and no drafts. All other sequences
	// bring tokens of outputs. It is for back ends with Info.PromptForms. Their contexts add up to at most PromptContexts.
	Prompts        Count
	PromptContexts int

	Positions        Tensor // I32 [tokens]: each token's position in its sequence
	SlotMapping      Tensor // I32 [tokens]: the slot mapping: page * PageSize + offset, where the token's key and value go
	Starts           Tensor // I32 [sequences+1]: sequence s brings tokens Starts[s] to Starts[s+1]-1
	BlockTableStarts Tensor // I32 [sequences]: where each sequence's block table begins in BlockTables
	BlockTables      Tensor // I32 [any]: the block tables, end to end

	// Only recurrences read these. Both are I32 [sequences]. SequenceSlots gives each sequence's slot, which is its index in tensors of
	// per-sequence state. Drafts is optional, and counts the tokens at a sequence's end that leave no trace in its state. They
	// may be all that it brings, unless it is one of the Decodes or starts at position 0.
	SequenceSlots, Drafts Tensor
	// These are I32 [sequences] too, and optional in a batch without Drafts. Where one of the Chunks brings the token just before its
	// entry of SnapshotPositions, the state after that token is also stored in its entry of SnapshotSlots, which no other uses.
	SnapshotPositions, SnapshotSlots Tensor

	// TokenTableStarts is I32 [tokens], and has the BlockTableStarts of each token's sequence. Only a batch that verifies drafts has
	// it. That is all of Chunks, with at most MaxDraft + 1 tokens each, so a back end should split their contexts as a decode's.
	TokenTableStarts Tensor
}

// MaxDraft is the most drafted tokens that a sequence brings.
const MaxDraft = 15

// Verifies reports whether the batch is one that verifies drafts.
func (b Batch) Verifies() bool { return b.TokenTableStarts.Present() }

// Attention is causal grouped-query attention over a paged KV cache. In order, it
//
//  1. normalises queries and keys as Norm does, if it has weights for that;
//  2. applies RoPE to the first rotaryDim channels of each head, pairing channel i with i + rotaryDim/2, and rounds all to BF16;
//  3. writes the keys and values of all tokens to the cache. One of U8 holds them times their factors, rounded again to FP8 and saturated;
//  4. attends from each token to its sequence's positions up to its own, as the cache holds them;
//  5. multiplies each channel by the sigmoid of its gate, if Gated.
//
// Sequences may share pages, even those written in this step, but no decode may read what another decode writes.
// It may overwrite QKV. Cache slots past a sequence's end may hold anything, NaN too.
type Attention struct {
	Batch Batch
	QKV   Tensor // BF16 [tokens, (Heads + 2*kvHeads) * headDim]: queries, keys, values; and if Gated, a gate for each query channel
	Heads int    // a multiple of kvHeads
	Gated bool
	// KeysAsValues says that QKV has no values. They are the keys as it holds them, before their norm and RoPE.
	KeysAsValues bool

	// Window, unless 0, is how many positions a token sees, its own included. A page that no token of the step sees is not
	// read, nor is its entry in the block table, so BlockTableStarts may be negative.
	Window int
	// Bidirectional has each token see the positions that its sequence's last token of the step sees.
	Bidirectional bool
	// Sinks is F32 [Heads] and optional: a further score in each softmax, not multiplied by Scale, whose value is zero.
	Sinks Tensor

	// QNorm and KNorm are F32 and optional, both or neither. With headDim elements they normalise each
	// head alone; with one for every channel of every head, all heads together.
	QNorm, KNorm Tensor
	NormValues   bool // with a norm of each head alone, values get one too, with weights of 1
	Eps          float32

	RoPE  Tensor  // F32 [positions, rotaryDim], RoPE's table: rotaryDim/2 cosines, then their sines; rotaryDim is a multiple of 16
	Scale float32 // multiplies the scores; positive

	// KeyFactor and ValueFactor are powers of two for a cache of U8, or 0 for 1. The operation does not undo them.
	KeyFactor, ValueFactor float32

	Keys, Values Tensor // BF16 or U8 [pages, kvHeads, PageSize, headDim]; headDim is a multiple of 16 up to 256, or 512
	Out          Tensor // BF16 [tokens, Heads * headDim]
}

// KVHeads returns the number of key-value heads.
func (a Attention) KVHeads() int { return a.Keys.Dim(1) }

// HeadDim returns the channels of one head.
func (a Attention) HeadDim() int { return a.Keys.Dim(3) }

// FirstValue returns the number of the first head of values in a row of QKV. Any gates follow those heads.
func (a Attention) FirstValue() int {
	if a.KeysAsValues {
		return a.Heads
	}
	return a.Heads + a.KVHeads()
}

func (Attention) op() {}
