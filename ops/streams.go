package ops

// MaxStreams is the most residual streams that a token may have.
const MaxStreams = 4

// HyperConnection lies between two blocks of a model with manifold-constrained hyper-connections (mHC), in which a token has
// n residual streams in place of one. For each token, in order, it
//
//  1. takes the output of the block before into the streams, which mix with each other, and leaves zeros in In for the next
//     block to add to: Streams[j] = Gains[j] * In + Σᵢ Mixes[i, j] * Streams[i];
//
//  2. projects the streams as one row, rounded to BF16: Logits = Streams · Weightᵀ;
//
//  3. divides the logits by sqrt(mean(Streams²) + NormEps). They have three parts, of n, n and n * n. Each is multiplied by
//     its Scale, and Bias is added;
//
//  4. makes the next block's input, and the weights with which the next HyperConnection will take its output:
//
//     Out   = Σᵢ (sigmoid(first[i]) + Eps) * Streams[i], which with a Norm is normalised as by ops.Norm
//     Gains = 2 * sigmoid(second)
//     Mixes = sinkhorn(softmax of each row of third + Eps)
//
// Sinkhorn divides each column by its sum + Eps. Then, Iterations-1 times, it does that to the rows and again to the columns.
//
// Before the first block there is no In, and no step 1. After the last, Weight has only its first part, and Gains and Mixes
// stay as they are. If there is no Weight either, the sum is the mean of the streams.
type HyperConnection struct {
	Rows    Count
	In      Tensor // F32 [rows, hidden]
	Streams Tensor // F32 [rows, n, hidden]
	Gains   Tensor // F32 [rows, n]
	Mixes   Tensor // F32 [rows, n, n]

	Weight       Tensor // BF16 [(2 + n) * n, n * hidden]
	Scale, Bias  Tensor // F32, with an element for each part and for each logit
	Norm         Tensor // F32 [hidden], optional
	Eps, NormEps float32
	Iterations   int

	Scratch Tensor // BF16 [rows, n * hidden]
	Logits  Tensor // F32 [rows, (2 + n) * n], as step 2 leaves them
	Out     Tensor // BF16 [rows, hidden] with a Norm, and otherwise F32; it may then be In
}

// LogitCount returns the rows of Weight.
func (op HyperConnection) LogitCount() int {
	if !op.Weight.Present() {
		return 0
	}
	return op.Weight.Dim(0)
}

// Projection returns step 2, for streams that have been rounded into Scratch.
func (op HyperConnection) Projection() Linear {
	return Linear{Rows: op.Rows, In: op.Scratch, Weight: Matrix{Tensor: op.Weight}, Scale: 1, Out: op.Logits}
}

func (HyperConnection) op() {}
