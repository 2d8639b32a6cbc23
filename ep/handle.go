package ep

import (
	"errors"
	"slices"

	"github.com/shunt/shunt/ops"
)

// Handle is one dispatch and the combine that reverses it. Its methods return operations, which must run in the order
// of the methods below. Other work may run between any two, and while it does the exchange holds no multiprocessor.
type Handle struct {
	x *Exchange
	*channel
	tokens      Tokens
	first, rows int         // its share of the tokens; with a filling, only the most rows of a message
	filling     *filling    // nil unless the routing decides its share
	borrowing   *ops.Borrow // nil unless its dispatch picks experts to borrow
}

// Replay returns a handle that sends other rows along the same routing. Groups sorted for this one hold for that too.
func (h *Handle) Replay(hidden ops.Tensor) (*Handle, error) {
	again := *h
	again.tokens.Hidden = hidden
	return &again, h.x.check(again.tokens)
}

func (h *Handle) share(t ops.Tensor) ops.Tensor {
	if !t.Present() {
		return t
	}
	return t.Slice(h.first, h.first+h.rows)
}

// SendDispatch writes the tokens to their first stops, and signals.
func (h *Handle) SendDispatch() []ops.Op {
	if h.borrowing != nil {
		return append([]ops.Op{*h.borrowing}, h.sendBy(h.borrowing.Out)...)
	}
	return h.sendBy(h.outwardPlaces)
}

func (h *Handle) sendBy(places ops.Tensor) []ops.Op {
	t := h.tokens
	send := ops.DispatchSend{
		Rows: ops.Count{Live: t.Rows.Live, Max: h.rows}, Skip: h.first, Rank: h.x.link.Rank,
		In:     t.inbox().Map(h.share),
		Places: places, To: h.targets, PowerOfTwo: h.x.link.Config.Precision == FP8PowerOfTwo,
		Sent: h.sent, Firsts: h.firsts, Factors: h.factors, Load: h.x.Load, Tally: h.outwardTally, Multiprocessors: h.budget,
	}
	if h.compact == nil {
		return h.finish(h.outward, send)
	}
	fill := h.fill(&send)
	return h.finish(h.outward, fill, send)
}

// ReceiveDispatch forwards what passes through this rank, and awaits every rank's tokens.
func (h *Handle) ReceiveDispatch() []ops.Op {
	if !h.forwards {
		return h.receive(h.await(h.dispatched, h.outward), h.outward)
	}
	c, origins := h.x.link.Config, h.transited.peers
	forward := ops.Forward{
		Counts: h.transited.counts, MaxRows: h.rows, In: h.own.transit, Origins: origins, To: h.members, Slots: c.Placement.mostSlots(),
		Tally: h.onwardTally, Multiprocessors: h.budget,
	}
	if c.Fetch {
		forward.In.Rows, forward.In.Scales = ops.Tensor{}, ops.Tensor{}
	}
	list, onward := append(h.useInbox(true), h.receive(h.awaitAsGateway(h.transited, h.outward), h.outward)...), h.onward
	if h.agrees() { // a gateway tells its domain the most rounds of its origins, so each rank learns the most of all
		list = append(list, ops.AgreeRounds{Counts: h.transited.counts, Passed: h.compact.passed})
		onward.signal.Counts = h.compact.passed
	}
	list = append(append(list, h.finish(onward, forward)...), h.await(h.dispatched, onward))
	if h.agrees() {
		list = append(list, ops.AgreeRounds{Counts: h.dispatched.counts, Most: h.compact.rounds}, h.filling.agreed)
	}
	return list
}

// ErrInboxInUse is the error of Program.Run for rounds that the experts would have to serve at once.
var ErrInboxInUse = errors.New("a ReceiveDispatch of throughput mode lies between another's and its SendCombine, and would overwrite its tokens")

// useInbox returns the guard for the beginning or the end of a round's use of the inbox that all rounds share.
func (h *Handle) useInbox(begins bool) []ops.Op {
	inUse := h.inUse
	if inUse == nil {
		return nil
	}
	return []ops.Op{ops.Guard{Check: func() error {
		if begins && *inUse {
			return ErrInboxInUse
		}
		*inUse = begins
		return nil
	}}}
}

// Received is the work of a rank's experts, in the form that ops.Experts takes.
type Received struct {
	Counts  ops.Tensor // I32 [origins]: the tokens of each rank, but for a host
	MaxRows int        // no count is larger
	// Tokens is how many of an origin's tokens so many rows are typically picked from. Only with Config.Compact is that more than MaxRows.
	Tokens int
	// Inbox has a first axis for the origins. Its IDs are this rank's slots, and a row is valid if one of them is.
	ops.Inbox
	// Out is, for each origin, BF16 [capacity, topK, hidden]: where the experts' unweighted outputs go. Unless this
	// rank adds them up, that is the window of the origin or of its gateway.
	Out []ops.Tensor
	// Lone, unless nil, takes Out's place for a token that has only one choice on this rank. With nothing to add up, such an
	// output goes straight on its way.
	Lone []ops.Tensor
	// Borrowed, if present, says that the IDs are the spare slots of a GPU, and is the Picks of the ops.Transfer that fills those.
	// With Stays, they are the layer's staying slots.
	Borrowed ops.Tensor
	Stays    bool
}

// Received returns where the dispatch's tokens are, from ReceiveDispatch until SendCombine.
func (h *Handle) Received() Received {
	r := Received{Counts: h.dispatched.counts, MaxRows: h.rows, Tokens: h.rows, Inbox: h.own.inbox, Out: slices.Clone(h.returns)}
	if h.filling != nil {
		r.Tokens = h.filling.typical
	}
	if h.x.link.Config.Fetch {
		r.Rows, r.Scales = ops.Tensor{}, ops.Tensor{}
	}
	if h.unsummed.Present() {
		r.Lone = slices.Clone(h.returns)
		for origin := range r.Out {
			r.Out[origin] = h.unsummed.At(origin)
		}
	}
	if h.x.link.Config.Host.Present {
		return r.withoutHost()
	}
	return r
}

// SendCombine sends the outputs that were written where Received says. SendGrouped is the other way to do it. At a gateway,
// both wait for the experts of its domain, and relay their outputs.
func (h *Handle) SendCombine() []ops.Op {
	if !h.unsummed.Present() {
		return h.sendBack()
	}
	op := h.combineSend(h.unsummed, h.own.inbox.IDs)
	op.LoneSent = true
	return h.sendBack(op)
}

func (h *Handle) combineSend(outputs, choices ops.Tensor) ops.CombineSend {
	return ops.CombineSend{
		Counts: h.dispatched.counts, MaxRows: h.rows, In: outputs, Choices: choices, Weights: h.own.inbox.Weights,
		Sum: h.unsummed.Present(), Out: h.returns, Multiprocessors: h.budget,
	}
}

// sendBack ends the writes of this rank's outputs, and relays those that pass through it.
func (h *Handle) sendBack(writes ...ops.Op) []ops.Op {
	list := h.finish(h.back, writes...)
	if !h.forwards {
		return list
	}
	relay := ops.CombineSend{
		Counts: h.homeward.signal.Counts, MaxRows: h.rows, In: h.own.relay, Choices: h.own.transit.IDs, Weights: h.own.transit.Weights,
		Sum: h.sums, Out: h.homes, Multiprocessors: h.budget,
	}
	return slices.Concat(list, h.finish(h.homeward, h.awaitAsGateway(h.relayed, h.back), relay), h.useInbox(false))
}

// Sum says where a combine's result goes: Scale times the weighted sum of each token's outputs, taken in float32.
type Sum struct {
	Scale float32
	// Out is [rows, hidden]. If it is F32, as a residual stream is, the result is added to it. If it is BF16 it is
	// replaced by the result plus Addend, an optional BF16 tensor such as a shared expert's output.
	Out, Addend ops.Tensor
}

// ReceiveCombine awaits the outputs of this rank's tokens, and adds them up.
func (h *Handle) ReceiveCombine(s Sum) []ops.Op {
	final := h.back
	if h.forwards {
		final = h.homeward
	}
	sum := ops.Combine{
		Rows: ops.Count{Live: entry(h.combined.counts, 0), Max: h.rows}, In: h.own.outputs,
		IDs: h.share(h.tokens.IDs), Weights: h.share(h.tokens.Weights),
		Scale: s.Scale, Out: h.share(s.Out), Addend: h.share(s.Addend), Multiprocessors: h.budget,
	}
	if h.compact != nil {
		h.gather(&sum, s)
	} else if h.sums {
		sum.IDs, sum.Weights = h.firsts, h.factors
	}
	list := h.receive(h.await(h.combined, final), final)
	if h.fromHost != nil {
		op := *h.fromHost
		op.MaxRows = h.rows
		list = append(list, op)
	}
	return append(list, sum)
}

// finish ends a leg's writes with its signal and its batch of messages.
func (h *Handle) finish(l leg, list ...ops.Op) []ops.Op {
	list, l.batch.MaxRows = append(list, l.signal), h.rows
	if l.wired() {
		list = append(list, h.x.link.Wire.Send(l.batch)...)
	}
	return list
}

// await waits for the round that this rank has signalled on a leg.
func (h *Handle) await(a arrival, signalled leg) ops.Await {
	return ops.Await{
		Phase: signalled.batch.Phase, Round: signalled.signal.Round, Flags: a.flags, Peers: a.peers, Watch: h.own.flags,
		Timeout: h.x.link.Config.Timeout, Counts: a.counts, Waited: h.x.Waited, Idle: h.x.idle,
	}
}

// receive returns the wait at the end of a leg, with what its wire does before and after that.
func (h *Handle) receive(wait ops.Await, l leg) []ops.Op {
	if !l.wired() {
		return []ops.Op{wait}
	}
	wire := h.x.link.Wire
	l.batch.MaxRows = h.rows
	return slices.Concat(wire.Flush(l.batch), []ops.Op{wait}, wire.Verify(l.batch, wait))
}

// awaitAsGateway gives up sooner than those who wait behind it. They would blame the gateway; it knows who is late.
func (h *Handle) awaitAsGateway(a arrival, signalled leg) ops.Await {
	op := h.await(a, signalled)
	op.Timeout /= 2
	return op
}
