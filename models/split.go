package models

import (
	"fmt"

	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/ops"
	"github.com/shunt/shunt/weights"
)

// Part returns what one rank of an attention group holds of the model under tensor parallelism: some of its heads, of its
// dense layers' width and of its vocabulary. The part has the whole's dimensions and experts, and its own sizes in bytes.
func (m *Model) Part(rank, ranks int) (*Model, error) {
	switch {
	case m.place == place{rank, ranks}:
		return m, nil
	case ranks < 1 || ranks > m.limit.ranks:
		return nil, fmt.Errorf("the model can be split over 1 to %d ranks, and not over %d: %s", m.limit.ranks, ranks, m.limit.reason)
	case rank < 0 || rank >= ranks:
		return nil, fmt.Errorf("an attention group of %d has no rank %d", ranks, rank)
	}
	return build(m.arch, m.formats, place{rank, ranks}), nil
}

// MostRanks returns the size of the largest attention group that the model can be split over.
func (m *Model) MostRanks() int { return m.limit.ranks }

// TeamConfig returns what attention groups of some size need, for shards with so many Tokens and LogitRows.
func (m *Model) TeamConfig(size, tokens, logitRows int) ep.TeamConfig {
	return ep.TeamConfig{Size: size, Rows: tokens, Hidden: m.Hidden, JoinRows: logitRows, JoinWidth: ops.Share(m.Vocab, 0, size)}
}

// splitLimit is the most ranks that a model can be split over, and why.
type splitLimit struct {
	ranks  int
	reason string
}

// lower notes that each rank needs at least one of some things.
func (l *splitLimit) lower(count int, things string) {
	if count < l.ranks {
		*l = splitLimit{count, fmt.Sprintf("it has %d %s", count, things)}
	}
}

// place is a rank's position in its attention group.
type place struct{ rank, ranks int }

var wholeModel = place{0, 1}

// dealt says which of a step's tokens the rank owns.
func (p place) dealt() ops.Dealt { return ops.Dealt{First: p.rank, Stride: p.ranks} }

// cut is a rank's run of some equal things, such as heads: count of the total, from first on.
type cut struct{ first, count, total int }

// cut divides things as evenly as it can. The first ranks get the most.
func (p place) cut(things int) cut {
	return cut{p.rank*(things/p.ranks) + min(p.rank, things%p.ranks), ops.Share(things, p.rank, p.ranks), things}
}

// times returns the cut in channels, of which each thing has some number.
func (c cut) times(size int) cut { return cut{c.first * size, c.count * size, c.total * size} }

// of narrows a part whose rows divide evenly among the cut's things.
func (c cut) of(p weights.Part) weights.Part {
	rows := c.times(p.Len() / c.total)
	return p.Narrow(rows.first, rows.count)
}

// headCuts is a rank's heads, and the key heads that they read. Copies counts the ranks that hold those.
type headCuts struct {
	heads, keys cut
	copies      int
}

// of narrows parts, of which the first few go by key head and the others by head.
func (h headCuts) of(byKey int, parts []weights.Part) (own []weights.Part) {
	for _, p := range parts[:byKey] {
		own = append(own, h.keys.of(p))
	}
	for _, p := range parts[byKey:] {
		own = append(own, h.heads.of(p))
	}
	return own
}

func (s scope) cutHeads(heads, keyHeads int) headCuts {
	s.model.limit.lower(heads, "heads in a layer")
	return s.model.place.cutHeads(heads, keyHeads)
}

// cutHeads divides the key heads among the ranks. Where the ranks are more, it divides them among the key heads, and
// each key head's own heads among the ranks that hold it.
func (p place) cutHeads(heads, keyHeads int) headCuts {
	headsPerKey := heads / keyHeads
	if p.ranks <= keyHeads {
		keys := p.cut(keyHeads)
		return headCuts{keys.times(headsPerKey), keys, 1}
	}
	for key := 0; ; key++ {
		holders := place{key, keyHeads}.cut(p.ranks)
		if p.rank < holders.first+holders.count {
			own := place{p.rank - holders.first, holders.count}.cut(headsPerKey)
			return headCuts{cut{key*headsPerKey + own.first, own.count, heads}, cut{key, 1, keyHeads}, holders.count}
		}
	}
}

// cutWidth divides an MLP's channels in whole blocks of scales or, where those are too few, in equal parts of one. The
// last rank takes what is left over.
func (s scope) cutWidth(width int) cut {
	const least = 8
	s.model.limit.lower(width/least, "runs of 8 channels in a dense or shared MLP")
	p, unit := s.model.place, ops.ScaleBlock
	for unit > least && width/unit < p.ranks {
		unit /= 2
	}
	c := p.cut(width / unit).times(unit)
	c.total = width
	if p.rank == p.ranks-1 {
		c.count = width - c.first
	}
	return c
}
