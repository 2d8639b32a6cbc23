package ops

// FillRound picks the tokens of one round of an exchange, and gives each the next row of every inbox that it has a choice of.
// The round begins with token Skip + After. It ends with the rows, after MostTokens, or before the token that
// would give an inbox more than Quota rows. Places and Rank are as in DispatchSend, and an improper id takes no row.
type FillRound struct {
	Rows         Count
	IDs, Weights Tensor // [rows, topK]
	Rank         int
	Places       Tensor

	Skip              int
	After             Tensor // I32 [1], optional; it may be the end in Span
	MostTokens, Quota int

	Span   Tensor // I32 [2]: gets the round's first token, and its end
	Counts Tensor // I32 [inboxes+1]: gets the rows of each inbox, and then the tokens
	// Signalled gets the same. With CountRounds, each inbox's also has the number of rounds that all the rows take from this one on, as
	// AgreeRounds reads it.
	Signalled   Tensor
	CountRounds bool

	// These are [MostTokens or more, topK], and get a row for each of the round's tokens. Positions has each choice's row in its inbox,
	// or NoExpert. Returns and Factors are the IDs and Weights of the Combine, whose In is [inboxes, Capacity, topK, hidden]. With Sum
	// it is [inboxes, Capacity, hidden], and they are as DispatchSend's Firsts and Factors.
	Positions, Returns, Factors Tensor
	Capacity                    int
	Sum                         bool
}

// RoundsShift is where a count has the rounds that its sender needs:
//
//	bits 30-16: the rounds    15-0: the rows
const RoundsShift = 16

// AgreeRounds takes the rounds out of counts that have been awaited, and leaves the rows.
type AgreeRounds struct {
	Counts Tensor // I32 [n]
	Passed Tensor // I32 [n], optional: gets each one's rows, with the most rounds of any
	Most   Tensor // I32 [1], optional: gets those
}

func (FillRound) op()   {}
func (AgreeRounds) op() {}
