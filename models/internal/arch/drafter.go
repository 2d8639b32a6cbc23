package arch

// Drafter is an MTP, an EAGLE3 or a DFlash. It guesses tokens from a model's hidden states.
type Drafter interface{ isDrafter() }

func (MTP) isDrafter()    {}
func (EAGLE3) isDrafter() {}
func (DFlash) isDrafter() {}

// MTP is a checkpoint's own draft layer, for multi-token prediction. It normalises a token's final hidden state and the next
// token's embedding, projects both to a residual stream, and runs layers on that. The model's head then scores the token after next.
type MTP struct {
	// Prefix starts all its names, and lies within Names.Body if InBody.
	Prefix string
	InBody bool

	EmbeddingNorm, HiddenNorm, FinalNorm string
	// Projection takes the embedding and then the hidden state, side by side.
	Projection string
	// HiddenProjection is set if the draft layer has the model's Streams. It then takes each stream as it is before the model's
	// head, and Projection takes only the embedding, which is added to all.
	HiddenProjection string
	// FeedsRawState says that a further draft takes this layer's residual stream, and not what FinalNorm makes of it.
	FeedsRawState bool
	// RoundsHead gives it a copy of the model's head in 8-bit integers.
	RoundsHead bool

	Layers []NamedLayer
}

// NamedLayer is a layer whose tensors lie within a module, or within none.
type NamedLayer struct {
	Name string
	Layer
}

// DraftModel is what the drafters that are checkpoints of their own have in common. Each reads its target's residual stream at
// several depths, side by side, through the projection fc.
type DraftModel struct {
	// Model has the target's Hidden and MaxPositions. Its Vocab, if that is smaller than the target's, counts the tokens that d2t lists.
	*Model
	Dir string
	// Taps are the target's layers before which it reads the stream. The number of layers stands for the end.
	Taps []int
	// What it has not of its own, it shares with its target.
	OwnEmbedding, OwnHead bool
}

// EAGLE3 drafts token after token. Its first attention reads the next token's embedding and a hidden state, each normalised, side
// by side. The residual stream starts as that state.
type EAGLE3 struct {
	DraftModel
	// Before fc, the taps may be normalised together by input_norm, or each by its own fc_norm.
	NormAllTaps, NormEachTap bool
	NormedResidual           bool // the stream starts as the normalised state
	FeedsNormedState         bool // a further draft takes the state after the final norm, and not before
}

// DFlash drafts a block of tokens at once, from a token and then masks. Each layer attends to the block, and to keys and values that
// it projects from the target's hidden states.
type DFlash struct {
	DraftModel
	Block int
	Mask  int32
}
