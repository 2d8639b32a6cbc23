package ep

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/shunt/shunt/ops"
)

// Layers is a rank's side of a model's sparse layers. They share one Exchange, and each has a placement of its own. That
// lives in tables which recorded programs read, so it can change while they stay as they are.
type Layers struct {
	link   Link
	layers []*Exchange
	stops  []stop

	// Tally grows with every exchange of any layer. Traffic explains it.
	Tally ops.Tensor
}

// stop is a peer to which one buffer's tokens are scattered. It has a row in the tally.
type stop struct {
	peer int
	sums bool // as in channel
	last bool // the peer does not forward them

	borrowed bool // the peer is the rank itself, with copies of its host's experts
}

// NewLayers allocates the tables of some layers, whose ranks have as many slots as in the exchange's own placement. No
// expert may ever have more than so many copies. Its errors go to the arena.
func (x *Exchange) NewLayers(a *ops.Arena, placements []Placement, copies int) *Layers {
	c, rank := x.link.Config, x.link.Rank
	l := &Layers{link: x.link}
	var bounds [WindowBuffers][3]int // of each buffer's outward stops, and then its onward ones
	for i, ch := range x.channels {
		if ch == nil {
			continue
		}
		_, t := c.shapeOf(i)
		bounds[i][0] = len(l.stops)
		for _, peer := range t.targets(rank) {
			l.stops = append(l.stops, stop{peer: peer, sums: ch.sums, last: !ch.forwards})
		}
		l.stops = append(l.stops, slices.Repeat([]stop{{peer: rank, last: true, borrowed: true}}, x.link.borrowRounds(ch.capacity))...)
		bounds[i][1] = len(l.stops)
		for member := range ch.members {
			l.stops = append(l.stops, stop{peer: t[rank].First + member, last: true})
		}
		bounds[i][2] = len(l.stops)
	}
	l.Tally = a.New(ops.U64, len(l.stops)+1, 2) // the last row has the time waited
	idle := entry(l.Tally.At(len(l.stops)), 0)

	for index, p := range placements {
		table := func() ops.Tensor { return a.New(ops.I32, c.Placement.Experts(), copies, 3) }
		layer := &Exchange{link: x.link, places: table(), domains: x.domains, idle: idle, borrower: x.borrower, staying: newStaying(a, x.link)}
		for i, shared := range x.channels {
			if shared == nil {
				continue
			}
			own := *shared
			own.outwardPlaces = layer.places
			if i == firstRoundBuffer {
				own.outwardPlaces = table()
			} else if i > firstRoundBuffer {
				own.outwardPlaces = layer.channels[firstRoundBuffer].outwardPlaces
			}
			own.outwardTally, own.onwardTally = l.Tally.Slice(bounds[i][0], bounds[i][1]), l.Tally.Slice(bounds[i][1], bounds[i][2])
			layer.channels[i] = &own
		}
		l.layers = append(l.layers, layer)
		if a.Backend != nil && a.Err == nil {
			a.Err = l.Place(a.Backend, index, p)
		}
	}
	return l
}

// All returns what a model needs of each layer.
func (l *Layers) All() (all []Layer) {
	for _, layer := range l.layers {
		all = append(all, layer)
	}
	return all
}

// Place queues the change of a layer's tables. All ranks must do so between the same two exchanges, and have the experts
// in their slots by the second.
func (l *Layers) Place(b ops.Backend, layer int, p Placement) error {
	x := l.layers[layer]
	c, width := &x.link.Config, x.places.Dim(1)
	if p.Experts() != c.Placement.Experts() || !slices.EqualFunc(p.held, c.Placement.held, func(a, b []int) bool { return len(a) == len(b) }) {
		return fmt.Errorf("a placement of %v has other slots than the group's, of %v", p, c.Placement)
	} else if expert := slices.IndexFunc(p.copies, func(c []slot) bool { return len(c) > width }); expert >= 0 {
		return fmt.Errorf("expert %d has %d copies, and the tables hold %d", expert, len(p.copies[expert]), width)
	}
	c.Placement = p
	write := func(table ops.Tensor, domains []int) error {
		return b.Write(table, flattenPlaces(newTopology(p.Ranks(), domains).outwardPlaces(p), width))
	}
	if ch := x.channels[firstRoundBuffer]; ch != nil {
		return cmp.Or(write(x.places, nil), write(ch.outwardPlaces, c.Domains))
	}
	return write(x.places, nil)
}

// Include adds the time that a team waits to the tally. It must precede the team's calls, and there must be a layer.
func (l *Layers) Include(t *Team) {
	for kind := range t.barriers {
		t.barriers[kind].await.Idle = l.layers[0].idle
	}
}

// Traffic is what the tokens that one rank has sent or forwarded have asked of each rank, and how long it has waited.
// The lists of all ranks add up to the group's.
type Traffic struct {
	Choices []int64 // that each rank's experts computed; borrowed ones count as the GPU's
	Bytes   []int64 // of tokens and of outputs, that each rank sent to another
	Waited  time.Duration

	Borrowed int64 // those of its own Choices that it computed from copies of its host's experts
}

// Traffic explains a copy of Tally. Any goroutine may call it.
func (l *Layers) Traffic(tally []uint64) Traffic {
	c, rank := l.link.Config, l.link.Rank
	tokenBytes, outputBytes := c.Precision.RowBytes(c.Hidden), int64(BF16.RowBytes(c.Hidden))
	t := Traffic{Choices: make([]int64, c.Placement.Ranks()), Bytes: make([]int64, c.Placement.Ranks()), Waited: time.Duration(tally[2*len(l.stops)])}
	for i, s := range l.stops {
		tokens, outputs := int64(tally[2*i]), int64(tally[2*i+1])
		if s.last {
			t.Choices[s.peer] += outputs
		}
		if s.borrowed {
			t.Borrowed += outputs
		}
		if s.sums {
			outputs = tokens
		}
		if s.peer != rank {
			t.Bytes[rank] += tokens * int64(tokenBytes)
			t.Bytes[s.peer] += outputs * outputBytes
		}
	}
	return t
}
