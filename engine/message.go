package engine

import (
	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/ops"
)

// A step reaches a rank as two messages, so that the forward pass can be queued before the tokens of the
// step before it are known. Neither shares memory that the leader will change.

// forward asks a rank to run tokens through the model.
type forward struct {
	groupTokens int     // the most that any rank has in this step
	chunks      []chunk // those of one token first
}

// chunk is a run of one sequence's tokens.
type chunk struct {
	seat   int32
	start  int     // the first token's position
	tokens []int32 // as in ops.Embed

	// The seat's page table is cut to keepPages, and newPages are added.
	keepPages int
	newPages  []int32
}

// sample asks a rank to draw or score after some tokens of its last forward pass.
type sample struct {
	picks []int32 // for each row, the token's index in the pass
	draws []ops.Draw
	seats []seating
	masks []seatMask
}

// seating is the state of a sequence that has yet to draw in its seat.
type seating struct {
	seat           int32
	bias           map[int32]float32
	prompt, output []int32 // empty without penalties
}

type seatMask struct {
	seat  int32
	words []uint32
}

// result answers a sample.
type result struct {
	drawn   []ops.Drawn
	asked   []ops.Draw // tells how much of each Drawn holds data; it does not travel
	touched int        // as in StepInfo
}

// A worker process begins with an offer. The leader answers all with an assignment, and each is then ready, or has
// given up its transport and makes another offer.

// offer is what the leader needs to plan a rank's memory.
type offer struct {
	ops.Info
	Domains []int // its transport's
}

// assignment is a layout, and where the weights come from.
type assignment struct {
	Exchange               ep.Config
	Context, Tokens, Seats int
	Pages                  []int
	RandomWeights          bool
}

type ready struct{}

// finish follows the last step of an engine that ends in order. A worker sends it back when it has no work left.
type finish struct{}

// failure is a worker's error. It may come at any time.
type failure struct {
	Text string
	Echo bool // it is an ops.ErrPeerFailed
}
