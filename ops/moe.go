package ops

// NoExpert is the id of a choice that goes to no expert, or to none on this rank.
const NoExpert = -1

// MaxTopK is the most experts that a token may choose.
const MaxTopK = 32

// Route picks each token's experts: those of the highest score, best first, the lower id winning a tie. An expert's score is
// its logit, and its weight the softmax over all experts. With Sigmoid its weight is the logit's sigmoid, and its score that
// plus its Bias. Normalize divides the chosen weights by their sum, to which Sigmoid adds 1e-20.
// A NaN logit's score is minus infinity, so the ids are always distinct and valid.
type Route struct {
	Rows               Count
	Logits             Tensor // F32 [rows, experts]
	Sigmoid, Normalize bool
	Bias               Tensor // F32 [experts], optional with Sigmoid
	Gains              Tensor // F32 [experts], optional: multiplies an expert's weight, last of all

	// Softplus needs Sigmoid, and puts sqrt(log(1 + exp(logit))) in the sigmoid's place.
	Softplus bool
	// Hash, if it has a Table, decides the ids in place of the scores. It needs Sigmoid.
	Hash HashRouting

	// Groups, if above 1, divides the experts into as many equal runs, 32 at most. Only those of the best TopGroups are
	// chosen from, and they are topK or more. A group's score is its best expert's or, with Sigmoid, the sum of its best two,
	// and the lower group wins a tie.
	Groups, TopGroups int

	IDs     Tensor // I32 [rows, topK]
	Weights Tensor // F32 [rows, topK]
	Load    Tensor // U64 [experts], optional: grows by the times that each is chosen
}

// HashRouting gives each token of the vocabulary its experts, once and for all.
type HashRouting struct {
	Table        Tensor // I32 [vocab, topK]; a token's ids are distinct
	Tokens, Last Tensor // as in Embed
	Dealt               // which of Tokens each row is
}

// Choices returns a row's ids, on a back end in host memory.
func (h HashRouting) Choices(row int) []int32 {
	token := Elems[int32](h.Tokens.Host)[h.Token(row)]
	if token < 0 {
		token = Elems[int32](h.Last.Host)[^token]
	}
	topK := h.Table.Dim(1)
	return Elems[int32](h.Table.Host)[int(token)*topK:][:topK]
}

// Experts runs a rank's SwiGLU experts over the tokens of one or more sources, grouped by expert.
// For each source s, token t < Counts[s] and choice k whose slot e = Slots[s, t, k] is not NoExpert:
//
//	Out[s][t, k] = Down[e] · bf16(swiglu(GateUp[e] · In[s, t] + GateUpBias[e])) + DownBias[e]
//
// Other rows of Out are untouched, for they belong to other ranks. Each matrix may cast its rows to FP8, as Matrix.CastsRows says.
// For GateUp it does not matter whether a dispatch has done that.
type Experts struct {
	Counts  Tensor // I32 [sources]
	MaxRows int    // no entry of Counts is larger
	Total   int    // the experts of all ranks together, from which a back end estimates the rows of each

	In       Tensor // BF16 [sources, capacity, hidden]; may be U8, for FP8, if GateUp casts its rows
	InScales Tensor // with FP8 rows: F32 [sources, capacity, ScaleBlocks(hidden)]
	Slots    Tensor // I32 [sources, capacity, topK]; a token's choices are distinct

	GateUp               Matrix // [slots, 2*width, hidden]: the gate's rows, then up's
	Down                 Matrix // [slots, hidden, width]
	GateUpBias, DownBias Tensor // F32 [slots, 2*width] and [slots, hidden]; optional
	// Limit, unless 0, gives gpt-oss's SwiGLU: g * sigmoid(1.702 g) * (u + 1), with g at most Limit and u within ±Limit.
	// With ClampOnly the same bounds go with the usual SwiGLU, as in DeepSeek-V4.
	Limit     float32
	ClampOnly bool

	// Activation may be GELU or SquaredReLU, without a Limit. With SquaredReLU, GateUp and its bias have only up's rows.
	Activation Activation

	Scratch Tensor   // BF16 [sources * capacity * min(topK, slots), width]
	Ordered Tensor   // if a matrix has an Order, more scratch: BF16 [as many rows, max(hidden, width)]
	Out     []Tensor // for each source, BF16 [capacity, topK, hidden]; may lie in that source's window
	Lone    []Tensor // optional: takes Out's place for a token that has one choice here
	Touched Tensor   // I32 [1]: grows by the number of slots that had a token, and wraps round
}

// OutputsOf returns a token's rows of Out or of Lone, on a back end in host memory.
func (e Experts) OutputsOf(source, token int) Tensor {
	if e.Lone != nil && IsLone(Elems[int32](e.Slots.At(source).At(token).Host)) {
		return e.Lone[source].At(token)
	}
	return e.Out[source].At(token)
}

// IsLone reports whether exactly one of a token's choices is not NoExpert.
func IsLone(choices []int32) bool {
	n := 0
	for _, choice := range choices {
		if choice != NoExpert {
			n++
		}
	}
	return n == 1
}

// Combine adds the experts' outputs to the residual stream: Out[t] += Scale * Σₖ Weights[t, k] * In[t, k].
// It sums in float32 in the order of k, and skips choices whose id is NoExpert. If Out is BF16, what it held
// is replaced, and Addend[t], if present, is added in its stead.
type Combine struct {
	Rows    Count
	In      Tensor // BF16 [rows, topK, hidden]
	IDs     Tensor // I32 [rows, topK]
	Weights Tensor // F32 [rows, topK]
	Scale   float32
	Out     Tensor // F32 or BF16 [rows, hidden]
	Addend  Tensor // BF16 [rows, hidden], optional
	// First, if present, is I32 [1], and makes it the sum of a FillRound. An id is then the row of In, which is BF16 [..., hidden], and
	// the rows of Out and Addend are First + t.
	First Tensor

	Multiprocessors int // as in DispatchSend
}

func (Route) op()   {}
func (Experts) op() {}
func (Combine) op() {}
