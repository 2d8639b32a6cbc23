package ep

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/shunt/shunt/ops"
)

// Exchange is one rank's side of a group.
type Exchange struct {
	link     Link
	channels [WindowBuffers]*channel // by buffer; nil for one that has no room

	places, domains ops.Tensor // as in ops.Layout
	idle            ops.Tensor // as in ops.Await; only in Layers
	borrower        *borrower  // nil unless the rank has spare slots
	staying         ops.Tensor // as in ops.Borrow

	staged int // bytes

	// Load is U64 [experts], and counts this rank's choices of each expert. Waited is U64 [ranks], and counts the
	// nanoseconds that it has waited for each peer. Both grow with every exchange, until the caller clears them.
	Load, Waited ops.Tensor
}

// NewExchange allocates a rank's own state. Its errors go to the arena.
func NewExchange(a *ops.Arena, link Link) *Exchange {
	c := link.Config
	ranks := c.Placement.Ranks()
	x := &Exchange{
		link: link, Load: a.New(ops.U64, c.Placement.Experts()), Waited: a.New(ops.U64, ranks),
		places: uploadPlaces(a, newTopology(ranks, nil).outwardPlaces(c.Placement)), domains: a.New(ops.I32, ranks),
		borrower: newBorrower(a, link), staying: newStaying(a, link),
	}
	var buffers [WindowBuffers][]buffer
	var domains []int32
	t := newTopology(ranks, c.Domains)
	absent, _ := c.layout(unmapped)
	for i := range buffers {
		buffers[i] = make([]buffer, 0, ranks)
	}
	for rank, window := range link.Windows {
		laid := absent
		if window.Present() {
			laid, _ = c.layout(window)
		} else if link.Wire == nil || t[rank] == t[link.Rank] {
			a.Err = cmp.Or(a.Err, fmt.Errorf("rank %d cannot address the window of rank %d, which needs a wire and another domain", link.Rank, rank))
		}
		for i := range buffers {
			buffers[i] = append(buffers[i], laid[i])
		}
		domains = append(domains, int32(t[rank].Index))
	}
	a.Fill(x.domains, ops.Bytes(domains))
	if link.hasHost() {
		keepInboxes(a, buffers)
	}
	s := &staging{carver{memory: link.Staging}, a}
	for i := range x.channels {
		x.addChannel(a, s, i, buffers[i])
	}
	x.staged = s.used
	return x
}

// Tokens are the rows that a rank sends, with their routing. IDs and Weights must stay as they are until the combine.
type Tokens struct {
	Rows    ops.Count  // Max is the same on all ranks
	Hidden  ops.Tensor // BF16 [rows, hidden]
	IDs     ops.Tensor // I32 [rows, topK]: distinct experts, or ops.NoExpert
	Weights ops.Tensor // F32 [rows, topK]
}

func (t Tokens) inbox() ops.Inbox { return ops.Inbox{Rows: t.Hidden, IDs: t.IDs, Weights: t.Weights} }

// Counts are how many of a rank's tokens go to each expert, rank and domain. All are I32.
type Counts struct{ PerExpert, PerRank, PerDomain ops.Tensor }

// NewCounts allocates what Layout fills.
func (x *Exchange) NewCounts(a *ops.Arena) Counts {
	c := x.link.Config
	return Counts{a.New(ops.I32, c.Placement.Experts()), a.New(ops.I32, c.Placement.Ranks()), a.New(ops.I32, max(len(c.Domains), 1))}
}

// Layout returns the operation that counts where tokens would go. A dispatch does not need it.
func (x *Exchange) Layout(t Tokens, out Counts) ops.Op {
	return ops.Layout{
		Rows: t.Rows, IDs: t.IDs, Rank: x.link.Rank, Places: x.places, Domains: x.domains,
		PerExpert: out.PerExpert, PerRank: out.PerRank, PerDomain: out.PerDomain,
	}
}

// ErrTooManyRows is the error of LowLatency for more tokens than its buffers hold.
var ErrTooManyRows = errors.New("too many rows for low-latency mode")

// LowLatency begins an exchange in which every token goes straight to its experts' ranks, and every output straight
// back. It uses buffer 0 or 1, so two can be in flight.
func (x *Exchange) LowLatency(buffer int, t Tokens) (*Handle, error) {
	if err := x.check(t); err != nil {
		return nil, err
	}
	switch most := x.link.Config.LowLatencyRows; {
	case buffer < 0 || buffer >= lowLatencyBuffers:
		return nil, fmt.Errorf("low-latency mode has buffers 0 and 1, and not %d", buffer)
	case t.Rows.Max > most:
		return nil, fmt.Errorf("%w: %d, and it holds %d", ErrTooManyRows, t.Rows.Max, most)
	}
	return &Handle{x: x, channel: x.channels[buffer], tokens: t, rows: t.Rows.Max}, nil
}

// Throughput begins an exchange in which a token crosses once to each rank and once to each domain, and partial sums
// come back. It returns a handle for each round of Config.RoundRows tokens.
//
// The rounds take the buffers in turn, and a round must be combined before the next in its buffer is dispatched. The experts serve
// one round at a time, of whichever exchange: no ReceiveDispatch of this mode may lie between another's and its SendCombine.
// Pipeline keeps to both rules, and a program that breaks the second fails with ErrInboxInUse.
func (x *Exchange) Throughput(t Tokens) ([]*Handle, error) { return x.throughput(t, 0, 1) }

// throughput takes every so many buffers, from one on.
func (x *Exchange) throughput(t Tokens, first, stride int) (rounds []*Handle, err error) {
	c := x.link.Config
	if err := x.check(t); err != nil {
		return nil, err
	} else if c.RoundRows == 0 {
		return nil, errors.New("throughput mode has no room, since Config.RoundRows is 0")
	} else if c.roundBuffers() < stride {
		return nil, fmt.Errorf("%d exchanges in flight need as many buffers, and Config.RoundBuffers is %d", stride, c.RoundBuffers)
	} else if c.compacts() && t.Rows.Max/c.RoundRows >= maxCompactRounds {
		return nil, fmt.Errorf("%d tokens may take over %d rounds of %d rows, which is too many for Config.Compact", t.Rows.Max, maxCompactRounds, c.RoundRows)
	}
	for done := 0; done < t.Rows.Max; done += c.RoundRows {
		buffer := firstRoundBuffer + first + len(rounds)%(c.roundBuffers()/stride)*stride
		rounds = append(rounds, &Handle{x: x, channel: x.channels[buffer], tokens: t, first: done, rows: min(c.RoundRows, t.Rows.Max-done)})
	}
	return rounds, nil
}

// Begin takes low-latency mode, in buffer 0, if that holds Rows.Max, and otherwise throughput mode. Over a Link with FixedSizes it
// prefers throughput mode. Since all ranks have the same Rows.Max, they pick alike.
func (x *Exchange) Begin(t Tokens) ([]*Handle, error) { return x.begin(t, 0, 1) }

// begin is Begin for one of some exchanges that are in flight together.
func (x *Exchange) begin(t Tokens, index, together int) ([]*Handle, error) {
	if c := x.link.Config; t.Rows.Max > c.LowLatencyRows || x.link.FixedSizes && c.RoundRows > 0 {
		return x.throughput(t, index, together)
	}
	h, err := x.LowLatency(index, t)
	if err != nil {
		return nil, err
	}
	return []*Handle{h}, nil
}

func (x *Exchange) check(t Tokens) error {
	if t.Rows.Max < 1 {
		return fmt.Errorf("Rows.Max is %d, and must be at least 1", t.Rows.Max)
	}
	c := x.link.Config
	want := func(name string, got ops.Tensor, dtype ops.DType, width int) error {
		if got.DType != dtype || len(got.Shape) != 2 || got.Dim(0) < t.Rows.Max || got.Dim(1) != width {
			return fmt.Errorf("%s is %v, and must be %v with %d rows or more of %d", name, got, dtype, t.Rows.Max, width)
		}
		return nil
	}
	return cmp.Or(want("Hidden", t.Hidden, ops.BF16, c.Hidden), want("IDs", t.IDs, ops.I32, c.TopK), want("Weights", t.Weights, ops.F32, c.TopK))
}
