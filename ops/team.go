package ops

// The operations of ranks that split attention and dense layers. Each has a list of Parts, one for each of the n ranks, which
// may lie in those ranks' windows. Tokens are dealt to the ranks in turn: token t is row t / n of rank t % n, its owner.

// Share returns how many of some tokens a rank owns. Rank 0 has the most.
func Share(tokens, rank, ranks int) int { return (tokens + ranks - 1 - rank) / ranks }

// Dealt says which of a step's tokens a rank owns: its row t is token First + t * Stride.
type Dealt struct{ First, Stride int }

// Token returns the token of a row.
func (d Dealt) Token(row int) int { return d.First + row*d.Stride }

// Reduce is one rank's part of a reduce-scatter. It adds up the partial results for one rank's tokens, in float32 and
// in the order of the ranks, and adds the sum to Out.
type Reduce struct {
	Rows  Count    // of all ranks
	Parts []Tensor // F32 [rows, hidden]
	Rank  int
	Out   Tensor // F32 [share, hidden]

	// ShareSize is I32 [1] and optional. It gets the size of the rank's share, and the sums then replace what Out held.
	ShareSize Tensor
}

// Gather is one rank's part of an all-gather. It copies tokens from their owners: Out[t] is token t, or token Pick[t] if Pick is present.
type Gather struct {
	Rows  Count
	Parts []Tensor // BF16 [share, hidden]
	Pick  Tensor   // I32 [rows], optional
	Out   Tensor   // BF16 [rows, hidden]
}

// Join puts the parts of each row side by side.
type Join struct {
	Rows  Count
	Parts []Tensor // F32 [rows, any], each of its own width
	Out   Tensor   // F32 [rows, those widths together]
}

// Squares is the first half of a norm over heads that several ranks hold. It adds up the squares of each token's queries, and
// those of its keys.
type Squares struct {
	Rows   Count
	QKV    Tensor     // as in Attention
	Widths [2]int     // of the queries and of the keys
	Scales [2]float32 // multiply the sums
	Out    Tensor     // F32 [rows, 2]
}

// Rescale is the second half. It normalises queries and keys in place as Norm does, with the sum of the Parts as mean(x²).
type Rescale struct {
	Rows         Count
	Parts        []Tensor // F32 [rows, 2]
	QNorm, KNorm Tensor   // F32, with an element for each channel
	Eps          float32
	QKV          Tensor
}

func (Reduce) op()  {}
func (Gather) op()  {}
func (Join) op()    {}
func (Squares) op() {}
func (Rescale) op() {}
