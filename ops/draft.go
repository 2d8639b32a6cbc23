package ops

// The operations of speculative decoding. A sequence brings its last token and some drafted ones, and a row of logits is sampled
// after each. How many of the draft were right stays on the device, so later work can be queued before the host knows.

// Resolve completes a batch that was written before the step ahead of it had ended. It moves each sequence on by the tokens that
// were accepted there, which changes its Positions and its SlotMapping, and replaces each negative token as Embed would.
type Resolve struct {
	Batch        Batch  // its block tables reach as far as a sequence may move
	WindowBatch  Batch  // the same tokens with other block tables, or with none
	Tokens, Last Tensor // as in Embed
	Moves        Tensor // I32 [sequences]: the entry of Accepted by which each moves, or NoMove
	Accepted     Tensor // as in Accept
}

// NoMove is for a sequence whose position the host knows.
const NoMove = -1

// Verification pairs a batch with the rows that are sampled after it. A sequence's rows follow its first tokens, in order. It may
// have fewer rows than tokens, or none. Its first row samples in its sequence slot, and each other in a slot of its own.
type Verification struct {
	Batch     Batch  // all of chunks
	Tokens    Tensor // I32 [tokens], none of them negative
	FirstRows Tensor // I32 [sequences+1]: sequence s has rows FirstRows[s] to FirstRows[s+1]-1
	Params    Tensor // as in Sample
	Seen      Tensor // likewise
}

// Fork comes before Sample. It gives the slot of each row but a sequence's first what the sequence's would hold after the drafted
// tokens up to that row's: its Bias if the row is Biased, and if it is Penalized its Seen with those tokens counted.
type Fork struct {
	Verification
	Rows Count
	Bias Tensor // as in Sample
}

// Accept follows Sample. A drafted token is accepted if those before it are, the row before its own sampled it, and its own row is
// not Broken. For a sequence that has rows, with n such tokens and its slot s:
//
//   - Accepted[s] becomes n, and Last[s] the token of its row n;
//   - if it is Penalized, the tokens of its rows 1 to n are counted in Seen[s];
//   - Next gets the tokens of its rows 0 to n, at the places of its first tokens.
//
// A Broken token is written as 0. If the batch has Drafts, every sequence's becomes the number of its tokens after the first n+1.
type Accept struct {
	Verification
	Sampled  Tensor // Sample's Out
	Last     Tensor // as in Sample
	Accepted Tensor // I32 [sequence slots]
	Next     Tensor // I32 [tokens], optional
}

// Propose comes before a draft's logits are sampled, and moves its rows on by the tokens that were accepted. A row's Key holds a
// seed, and becomes Hash(seed, position). A draft so gets the very noise with which it will be verified.
type Propose struct {
	Rows      Count
	Moves     Tensor // I32 [rows], as in Resolve
	Accepted  Tensor
	Positions Tensor // I32 [rows], before the move
	Pick      Tensor // I32 [rows], optional: moves too
	Params    Tensor // as in Sample
}

func (Resolve) op() {}
func (Fork) op()    {}
func (Accept) op()  {}
func (Propose) op() {}
