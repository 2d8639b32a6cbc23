package ep

import (
	"errors"
	"fmt"
	"slices"

	"github.com/shunt/shunt/ops"
)

// Layer is what a model needs of its group: an Exchange, or Alone.
type Layer interface {
	// Held returns this rank's experts, by slot.
	Held() []int
	// MostReceived returns the most tokens that its experts are given at once.
	MostReceived() int
	// Apply returns the operations that take tokens through their experts, wherever those live, and add up the outputs.
	// Other work, such as a shared expert, may be given to run while the tokens travel. It comes before the sum.
	Apply(t Tokens, experts func(Received) []ops.Op, s Sum, meanwhile ...ops.Op) ([]ops.Op, error)
	// Stages is Apply for half 0 or 1 of a step, cut wherever rows are on their way. The stages of the other half, or any other
	// work, may run between them. In throughput mode it needs a Config.RoundBuffers of 2, and is served best by 4.
	Stages(half int, t Tokens, experts func(Received) []ops.Op, s Sum, meanwhile ...ops.Op) ([][]ops.Op, error)
}

// Held implements Layer.
func (x *Exchange) Held() []int { return x.link.Config.Placement.Held(x.link.Rank) }

// MostReceived implements Layer.
func (x *Exchange) MostReceived() int { return x.link.Config.MostReceived() }

// MostReceived returns that of an Exchange.
func (c Config) MostReceived() int {
	origins := c.Placement.Ranks()
	if c.Host.Present {
		origins = 1
	}
	return origins * max(c.LowLatencyRows, c.RoundRows)
}

// Apply implements Layer, in the mode that Begin picks.
func (x *Exchange) Apply(t Tokens, experts func(Received) []ops.Op, s Sum, meanwhile ...ops.Op) ([]ops.Op, error) {
	rounds, err := x.Begin(t)
	if err != nil {
		return nil, err
	}
	return Pipeline(rounds, serving(experts, rounds[0].borrow()), s, meanwhile...), nil
}

// Stages implements Layer, in the mode that Begin picks.
func (x *Exchange) Stages(half int, t Tokens, experts func(Received) []ops.Op, s Sum, meanwhile ...ops.Op) ([][]ops.Op, error) {
	const halves = 2
	if half < 0 || half >= halves {
		return nil, fmt.Errorf("a step has halves 0 and 1, and not %d", half)
	} else if x.link.Config.Host.Present {
		return nil, errors.New("a host takes one exchange at a time")
	}
	rounds, err := x.begin(t, half, halves)
	if err != nil {
		return nil, err
	}
	calls, buffers := describe(rounds, serving(experts, nil), s)
	return stages(calls, buffers, 0, meanwhile), nil
}

// serving returns what serves a round with experts that write their outputs in place.
func serving(experts func(Received) []ops.Op, borrowed []Received) func(*Handle) []ops.Op {
	return func(h *Handle) (list []ops.Op) {
		for _, received := range slices.Concat([]Received{h.Received()}, borrowed) {
			list = append(list, experts(received)...)
		}
		return append(list, h.SendCombine()...)
	}
}

// Alone returns the Layer of a rank that holds all experts, in the order of their ids. It has no window, and exchanges
// nothing: the experts read the tokens where they lie.
func Alone(a *ops.Arena, experts, rows, topK, hidden int) Layer {
	return alone{experts, a.New(ops.BF16, rows, topK, hidden)}
}

type alone struct {
	experts int
	outputs ops.Tensor
}

func (l alone) Held() []int {
	held := make([]int, l.experts)
	for i := range held {
		held[i] = i
	}
	return held
}

func (l alone) MostReceived() int { return l.outputs.Dim(0) }

func (l alone) Apply(t Tokens, experts func(Received) []ops.Op, s Sum, meanwhile ...ops.Op) ([]ops.Op, error) {
	list := experts(inPlace(t.Rows, t.inbox(), l.outputs))
	sum := ops.Combine{Rows: t.Rows, In: l.outputs, IDs: t.IDs, Weights: t.Weights, Scale: s.Scale, Out: s.Out, Addend: s.Addend}
	return slices.Concat(list, meanwhile, []ops.Op{sum}), nil
}

// Stages has one stage, since nothing travels.
func (l alone) Stages(_ int, t Tokens, experts func(Received) []ops.Op, s Sum, meanwhile ...ops.Op) ([][]ops.Op, error) {
	list, err := l.Apply(t, experts, s, meanwhile...)
	return [][]ops.Op{list}, err
}

// inPlace returns tokens that have not travelled, as those of the only origin.
func inPlace(rows ops.Count, tokens ops.Inbox, outputs ops.Tensor) Received {
	inbox := tokens.Map(func(m ops.Tensor) ops.Tensor { return m.View(0, m.DType, 1, m.Dim(0), m.Dim(1)) })
	return Received{Counts: rows.Live, MaxRows: rows.Max, Tokens: rows.Max, Inbox: inbox, Out: []ops.Tensor{outputs}}
}
