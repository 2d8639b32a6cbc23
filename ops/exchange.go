package ops

// The operations that move rows between ranks. If one has a field Multiprocessors, and it is not 0, a GPU gives the
// operation no more than that many.

// Place is where a copy of an expert is found.
type Place struct {
	To     int32 // an index of DispatchSend.To
	ID     int32 // what the receiver knows it by
	Copies int32 // of this expert; the entries after them are unused
}

// Inbox is rows with their routing, as they lie in a window.
type Inbox struct {
	Rows    Tensor // BF16 [capacity, hidden], or U8 for FP8
	Scales  Tensor // with FP8: F32 [capacity, ScaleBlocks(hidden)]
	IDs     Tensor // I32 [capacity, topK]
	Weights Tensor // F32 [capacity, topK]
}

// At returns entry i of an Inbox whose tensors have one more axis.
func (b Inbox) At(i int) Inbox { return b.Map(func(t Tensor) Tensor { return t.At(i) }) }

// Map returns the Inbox with each tensor that is present replaced.
func (b Inbox) Map(f func(Tensor) Tensor) Inbox {
	for _, t := range []*Tensor{&b.Rows, &b.Scales, &b.IDs, &b.Weights} {
		if t.Present() {
			*t = f(*t)
		}
	}
	return b
}

// DispatchSend writes each row, once, to every inbox that one of its choices leads to. Choice k of row t leads to
// Places[id, (Rank + Skip + t) % Copies]. In that inbox, IDs[t, k] becomes the place's ID, and in all others NoExpert.
// Every inbox gets the weights. Rows are cast, as by ToFP8, if the inboxes are FP8. Inboxes may share
// their Rows, Scales and Weights.
//
// An id that is out of range, or that its row repeats, goes nowhere and fails the rank with ErrBadExpert.
type DispatchSend struct {
	// Rows.Live counts Skip rows that come before In's first. Of the rest, Rows.Max at most are sent.
	Rows Count
	Skip int
	In   Inbox // of BF16 rows
	Rank int

	Places     Tensor // I32 [ids, copies, 3]: a Place for each
	To         []Inbox
	PowerOfTwo bool // rounds the scales of a cast up

	Sent  Tensor // I32 [1], optional: gets the number of rows sent
	Load  Tensor // U64 [ids], optional: grows by the times that each is chosen
	Tally Tensor // U64 [len(To), 2], optional: grows by the rows, and by the choices, that each inbox gets
	// Firsts and Factors are the IDs and Weights with which to add up what comes back from a CombineSend with Sum. They are optional,
	// both or neither. A row's first choice of each inbox has the id 0, and the others NoExpert. Its factor is its weight if
	// it is the only one there, and otherwise 1.
	Firsts, Factors Tensor
	// First and Positions are optional, both or neither, and are a FillRound's in place of Skip. Row t is then In[First + t]. It goes only to the
	// inboxes of its choices, with its ids and weights, and is row Positions[t, k] there. They then share nothing.
	First, Positions Tensor

	Multiprocessors int
}

// Forward passes the tokens of some origins on to the ranks of a domain. An id of In is member * Slots + slot. For each source s and
// token t < Counts[s], the entry [Origins[s], t] of To[member] gets the weights, the slots of that member's choices with NoExpert for
// all others, and the row if it has a choice. If In has no Rows, none are written.
type Forward struct {
	Counts  Tensor // I32 [sources]
	MaxRows int    // no entry of Counts is larger
	In      Inbox  // with a first axis for the sources, or more
	Origins []int
	To      []Inbox // each with a first axis for all origins
	Slots   int
	Tally   Tensor // as in DispatchSend

	Multiprocessors int
}

// CombineSend writes the outputs of choices to the ranks that await them. For each source s, token t < Counts[s] and
// choice k that is not NoExpert, the output y is In[s, t, k] or, if Indexed, In[Choices[s, t, k]].
//
// Without Sum, Out[s][t, k] = y. With it, the outputs of a token, times their Weights, are added in float32 in
// the order of k, and go to the Out[s][t, k] of the first, or to Out[s][t, 0] if that has room for only one. A lone output is not
// weighted, so it need not pass through here at all: LoneSent says that it has not.
type CombineSend struct {
	Counts  Tensor // I32 [sources]
	MaxRows int    // no entry of Counts is larger

	In                     Tensor // BF16 [..., hidden]
	Choices                Tensor // I32 [sources, capacity, topK]
	Weights                Tensor // F32 [sources, capacity, topK]
	Indexed, Sum, LoneSent bool
	Out                    []Tensor // for each source, BF16 [capacity, topK, hidden], or with Sum [capacity, 1, hidden]

	Multiprocessors int
}

// Sort gives each received choice a row, such that a slot's rows are consecutive, begin at a multiple of
// Alignment, and are ordered by source and token.
type Sort struct {
	Counts    Tensor // I32 [sources]
	MaxRows   int    // no entry of Counts is larger
	Slots     Tensor // I32 [sources, capacity, topK]
	Alignment int

	Sizes     Tensor // I32 [slots]: each slot's rows
	Starts    Tensor // I32 [slots+1]: its first row; the last entry is the aligned end
	Positions Tensor // I32 [sources, capacity, topK]: each choice's row, or NoExpert
	Origins   Tensor // I32 [rows]: each row's token, as source * capacity + t; those between slots are untouched

	Multiprocessors int
}

// Pack copies received rows to their sorted places: Out[Positions[s, t, k]] = In[s][t].
type Pack struct {
	Counts    Tensor   // I32 [sources]
	MaxRows   int      // no entry of Counts is larger
	Positions Tensor   // as Sort gives them
	In        []Tensor // for each source, [capacity, width] of any type; a row is a multiple of 4 bytes
	Out       Tensor   // [rows, width]

	Multiprocessors int
}

// Layout counts where rows would go. Places and Rank are as in DispatchSend, with To a rank. Ids out of range count nowhere.
type Layout struct {
	Rows    Count
	IDs     Tensor // I32 [rows, topK]
	Rank    int
	Places  Tensor
	Domains Tensor // I32 [ranks]: each rank's domain

	// Each is I32, and gets the rows that have a choice there.
	PerExpert, PerRank, PerDomain Tensor
}

func (DispatchSend) op() {}
func (Forward) op()      {}
func (CombineSend) op()  {}
func (Sort) op()         {}
func (Pack) op()         {}
func (Layout) op()       {}
