package ops

// GatedDeltaRule is the gated delta rule (Gated DeltaNet), a linear attention that keeps a state of fixed size for each sequence
// in place of a KV cache.
// For each token in turn it
//
//  1. convolves each channel of queries, keys and values over the last `taps` tokens, takes the SiLU, and rounds it to BF16;
//  2. scales each head's query and key by 1/sqrt(Σx² + 1e-6), and the query by 1/sqrt(keyDim) too;
//  3. for each value head h, with key head h / (valueHeads/KeyHeads), updates the state S, in float32:
//     S *= exp(-exp(DecayLog[h]) * softplus(a + DecayBias[h])), and then S += k ⊗ sigmoid(b) * (v - Sᵀk);
//  4. normalises Sᵀq as Norm does, and multiplies it by silu(z) or, with SigmoidGate, by sigmoid(z).
//
// A sequence's State and History are those of its slot. They count as zeros, whatever they hold, if it starts at position 0.
// A back end may overwrite the queries, keys and values of the Chunks in In, unless the batch verifies drafts.
type GatedDeltaRule struct {
	Batch    Batch  // with SequenceSlots; its block tables are not used
	In       Tensor // BF16 [tokens, 2*KeyHeads*keyDim + 2*valueHeads*valueDim]: queries, keys, values, z
	Rates    Tensor // F32 [tokens, 2*valueHeads]: b, then a
	KeyHeads int    // divides valueHeads

	Conv                Tensor // F32 [taps, channels], the oldest token's first; taps is from 2 to 8
	DecayLog, DecayBias Tensor // F32 [valueHeads]
	Norm                Tensor // F32 [valueDim]
	Eps                 float32
	SigmoidGate         bool

	// In a batch that verifies drafts, AllDrafts says that its Drafts are all its tokens. StateOnly says that nobody reads Out, so
	// a back end may leave anything there, and that the operations next to it touch other states.
	AllDrafts, StateOnly bool

	History Tensor // BF16 [sequence slots, taps-1, channels]: the convolution's last inputs, the oldest first
	State   Tensor // F32 [sequence slots, valueHeads, keyDim, valueDim]; both are multiples of 16, up to 128
	Scratch Tensor // BF16 [tokens, channels]
	Out     Tensor // BF16 [tokens, valueHeads * valueDim]
}

// Convolution returns step 1, which writes Scratch.
func (d GatedDeltaRule) Convolution() Convolution {
	return Convolution{Batch: d.Batch, In: d.In, Weight: d.Conv, History: d.History, Out: d.Scratch}
}

func (GatedDeltaRule) op() {}
