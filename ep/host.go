package ep

import (
	"errors"
	"slices"

	"github.com/shunt/shunt/ops"
)

// HostRank is the rank that HostConfig describes.
const HostRank = 1

// HostConfig is for a pair in which rank 0 is a GPU and rank 1 its host, which has experts and no tokens.
//
// A host cannot write to a GPU's memory, so both windows are in the host's: the host polls and reads nothing across the
// bus, and the GPU only its flags and each output, once. The exception is the GPU's inbox, which its experts read many
// times. Only the GPU itself writes there, so that stays in its own memory.
type HostConfig struct {
	Present bool
	// StandInRows, unless 0, has the GPU do the host's work for more tokens than low-latency mode holds, and up to so
	// many. It is for the Apply of Layers.
	StandInRows int
}

func (c Config) checkHost() error {
	switch {
	case c.Host.Present && (c.Placement.Ranks() != 2 || len(c.Domains) > 1 || c.Fetch):
		return errors.New("a host is the second of two ranks in one domain, and fetches no rows")
	case c.Host.StandInRows != 0 && (!c.Host.Present || c.LowLatencyRows == 0 || c.Host.StandInRows <= c.LowLatencyRows):
		return errors.New("to stand in takes a host and low-latency mode, and more rows than that mode holds")
	}
	return nil
}

func (l Link) isHost() bool { return l.Config.Host.Present && l.Rank == HostRank }

// standIn is the memory with which a GPU does its host's work. The host allocates only the field none.
type standIn struct {
	none         ops.Tensor // I32 [1]: 0
	ids, weights ops.Tensor // [ranks, rows, topK]: each rank's part of the routing
	outputs      ops.Tensor // BF16 [rows, topK, hidden]
	tally        ops.Tensor // only in Layers
}

// pairWithHost allocates what a rank of such a pair needs besides its window, which it is given as laid out.
func (x *Exchange) pairWithHost(a *ops.Arena, buffers [windowBuffers][]buffer) {
	c, s := x.link.Config, &x.standIn
	if s.none = a.New(ops.I32, 1); x.link.isHost() {
		return
	}
	for _, byRank := range buffers {
		own := &byRank[x.link.Rank]
		own.inbox = own.inbox.Map(func(t ops.Tensor) ops.Tensor { return a.New(t.DType, t.Shape...) })
	}
	rows := c.Host.StandInRows
	s.ids, s.weights, s.outputs = a.New(ops.I32, 2, rows, c.TopK), a.New(ops.F32, 2, rows, c.TopK), a.New(ops.BF16, rows, c.TopK, c.Hidden)
}

func (x *Exchange) standsIn(t Tokens) bool {
	c := x.link.Config
	return c.LowLatencyRows < t.Rows.Max && t.Rows.Max <= c.Host.StandInRows
}

// applyStandingIn leaves the tokens where they lie, and gives them to the experts twice: for the GPU's slots, and for the host's.
//
// That happens within an exchange of no tokens. So the host keeps in step, and its slots, which it may change between
// two passes, are read only while it waits for the combine.
func (x *Exchange) applyStandingIn(t Tokens, experts func(Received) []ops.Op, s Sum, meanwhile []ops.Op) ([]ops.Op, error) {
	own, empty := x.standIn, t
	if empty.Rows = (ops.Count{Live: own.none, Max: 1}); x.link.isHost() {
		return x.Apply(empty, experts, s)
	}
	h, err := x.LowLatency(0, empty)
	if err != nil {
		return nil, err
	}
	deal := ops.Scatter{Rows: t.Rows, In: t.inbox(), Places: x.places, Tally: own.tally}
	var work []ops.Op
	for rank := range 2 {
		inbox := ops.Inbox{Rows: t.Hidden, IDs: own.ids.At(rank), Weights: own.weights.At(rank)}
		deal.To = append(deal.To, inbox)
		r := inPlace(t.Rows, inbox, own.outputs)
		r.Borrowed = rank == HostRank
		work = append(work, experts(r)...)
	}
	sum := sumInPlace(t, own.outputs, s)
	return slices.Concat(h.SendDispatch(), meanwhile, h.ReceiveDispatch(), []ops.Op{deal}, work, h.SendCombine(), h.ReceiveCombine(s), []ops.Op{sum}), nil
}
