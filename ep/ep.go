// Package ep moves tokens to the ranks that hold their experts (dispatch), and the experts' outputs back
// (combine).
//
// Every rank owns a window of memory that its peers write into. An exchange is a list of operations, so it
// runs on any back end, and on a GPU it needs no help from the host:
//
//	dispatch: write each token into the windows of its experts' ranks; signal all; await all
//	experts:  read the own window, and write each output straight into its token's window
//	combine:  signal all; await all; add each token's outputs in the order of its choices
//
// One buffer for each direction is enough, since the two phases alternate. A rank writes the next dispatch
// only after every peer's combine signal, which says that the peer has read the last one; and the next outputs
// only after the peer's dispatch signal, which follows its sum of the last ones.
package ep

import (
	"time"

	"github.com/shunt/shunt/ops"
)

// Config is what the ranks of a group agree on.
type Config struct {
	Placement Placement
	Hidden    int // a token's channels; a multiple of 8
	TopK      int
	Capacity  int           // the most tokens that one rank sends in an exchange
	Timeout   time.Duration // the longest wait for a peer
}

// Link is one rank's way to its group, as a transport supplies it. The zero Link serves a group of one.
type Link struct {
	Rank int
	// Windows holds every rank's window, of Config.WindowSize zeroed bytes, as this rank addresses it.
	Windows []ops.Tensor
}

// Tokens are the rows that a rank sends, with their routing.
type Tokens struct {
	Rows    ops.Count  // Max is at most the capacity, and the same on all ranks
	Hidden  ops.Tensor // BF16 [capacity, hidden]
	IDs     ops.Tensor // I32 [capacity, topK]: distinct experts, or ops.NoExpert
	Weights ops.Tensor // F32 [capacity, topK]
}

// Received is the work of a rank's experts, in the form that ops.Experts takes.
type Received struct {
	Counts ops.Tensor   // I32 [ranks]: the tokens of each source
	Hidden ops.Tensor   // BF16 [ranks, capacity, hidden]; a row is valid if one of its slots is
	Slots  ops.Tensor   // I32 [ranks, capacity, topK]
	Out    []ops.Tensor // for each source, BF16 [capacity, topK, hidden]: where the outputs go
}

// Exchange is one rank's side of a group. Its methods only describe work. Every rank must run the same
// sequence of dispatches and combines, in strict alternation, even when it has no tokens.
type Exchange struct {
	config  Config
	rank    int
	windows []window

	places  ops.Tensor
	rounds  ops.Tensor // I32 [2]: for each phase
	arrived ops.Tensor // I32 [2, ranks]: the counts of each phase's last Await
}

// NewExchange allocates a rank's state. A group of one exchanges nothing, and keeps only the outputs' buffer.
func NewExchange(a *ops.Arena, c Config, link Link) *Exchange {
	x := &Exchange{config: c, rank: link.Rank}
	if x.alone() {
		x.windows = []window{{outputs: a.New(ops.BF16, c.Capacity, c.TopK, c.Hidden)}}
		return x
	}
	for _, memory := range link.Windows {
		w, _ := c.layout(memory)
		x.windows = append(x.windows, w)
	}
	places := c.Placement.places
	x.places = a.New(ops.I32, len(places), 2)
	a.Fill(x.places, ops.Bytes(places))
	x.rounds = a.New(ops.I32, 2)
	x.arrived = a.New(ops.I32, 2, x.Ranks())
	return x
}

// Ranks returns the size of the group.
func (x *Exchange) Ranks() int { return x.config.Placement.Ranks() }

// Held returns the experts of this rank, by slot.
func (x *Exchange) Held() []int { return x.config.Placement.Held(x.rank) }

func (x *Exchange) alone() bool { return x.Ranks() == 1 }

// Dispatch returns the operations that send tokens to their experts, and where this rank's share arrives.
func (x *Exchange) Dispatch(t Tokens) ([]ops.Op, Received) {
	c, own := x.config, x.windows[x.rank]
	if x.alone() {
		return nil, Received{
			Counts: t.Rows.Live,
			Hidden: t.Hidden.View(0, ops.BF16, 1, c.Capacity, c.Hidden),
			Slots:  t.IDs.View(0, ops.I32, 1, c.Capacity, c.TopK),
			Out:    []ops.Tensor{own.outputs},
		}
	}
	scatter := ops.Scatter{Rows: t.Rows, In: t.Hidden, IDs: t.IDs, Places: x.places}
	received := Received{Counts: x.counts(ops.PhaseDispatch), Hidden: own.tokens, Slots: own.slots}
	for _, peer := range x.windows {
		scatter.ToRows = append(scatter.ToRows, peer.tokens.At(x.rank))
		scatter.ToSlots = append(scatter.ToSlots, peer.slots.At(x.rank))
		received.Out = append(received.Out, peer.outputs)
	}
	return append([]ops.Op{scatter}, x.meet(ops.PhaseDispatch, t.Rows.Live)...), received
}

// Combine returns the operations that wait for the outputs of the tokens last dispatched, and add their
// weighted sum, times scale, to out: F32 [capacity, hidden].
func (x *Exchange) Combine(t Tokens, scale float32, out ops.Tensor) []ops.Op {
	sum := ops.Combine{Rows: t.Rows, In: x.windows[x.rank].outputs, IDs: t.IDs, Weights: t.Weights, Scale: scale, Out: out}
	if x.alone() {
		return []ops.Op{sum}
	}
	// Each rank echoes the counts that it received, so a rank's own count comes back to it, unless a wait
	// has failed: then it is zero, and the sum reads nothing.
	sum.Rows.Live = x.counts(ops.PhaseCombine).Slice(x.rank, x.rank+1)
	return append(x.meet(ops.PhaseCombine, x.counts(ops.PhaseDispatch)), sum)
}

func (x *Exchange) counts(phase ops.Phase) ops.Tensor { return x.arrived.At(int(phase)) }

// meet signals the end of a phase to all ranks, and waits for theirs.
func (x *Exchange) meet(phase ops.Phase, counts ops.Tensor) []ops.Op {
	round := x.rounds.Slice(int(phase), int(phase)+1)
	signal := ops.Signal{Round: round, Counts: counts}
	for _, peer := range x.windows {
		signal.Flags = append(signal.Flags, peer.flags[phase].Slice(x.rank, x.rank+1))
	}
	return []ops.Op{signal, ops.Await{
		Phase: phase, Round: round, Flags: x.windows[x.rank].flags[phase], Timeout: x.config.Timeout, Counts: x.counts(phase),
	}}
}
