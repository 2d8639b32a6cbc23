package models

import (
	"fmt"

	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/ops"
)

// Part returns what one rank of a team holds of the model: some of its heads, of its dense layers' width and of its vocabulary.
// The part has the whole's dimensions and experts, and its own sizes in bytes. Its shard must Join a team.
func (m *Model) Part(rank, ranks int) (*Model, error) {
	switch {
	case ranks == m.ranks && rank == m.rank:
		return m, nil
	case ranks < 1 || ranks > m.mostRanks:
		return nil, fmt.Errorf("the model can be split over 1 to %d ranks, and not over %d: %s", m.mostRanks, ranks, m.narrowest)
	case rank < 0 || rank >= ranks:
		return nil, fmt.Errorf("a team of %d has no rank %d", ranks, rank)
	}
	return describePart(new(m.config), m.precision, member{rank, ranks})
}

// MostRanks returns the size of the largest team that the model can be split over.
func (m *Model) MostRanks() int { return m.mostRanks }

// Teams returns what teams of some size need for shards of the model.
func (m *Model) Teams(size int, c Capacity) ep.TeamConfig {
	return ep.TeamConfig{Size: size, Rows: c.Tokens, JoinRows: c.LogitRows, JoinWidth: ops.Share(m.Vocab, 0, size)}
}

// Join gives the shard of a Part its team. It must come before the shard is recorded.
func (s *Shard) Join(team *ep.Team) { s.team, s.owned = team, team.Own }

// member is a rank's place in its team. The whole model is the only member of its own.
type member struct{ rank, ranks int }

// cut is a run of some equal things, such as heads.
type cut struct{ first, count, of int }

// cut divides things as evenly as it can. The first ranks get the most.
func (t member) cut(things int) cut {
	return cut{t.rank*(things/t.ranks) + min(t.rank, things%t.ranks), ops.Share(things, t.rank, t.ranks), things}
}

// times returns the cut in channels.
func (c cut) times(size int) cut { return cut{c.first * size, c.count * size, c.of * size} }

// limit notes that each rank needs one of some things.
func (m *Model) limit(most int, things string) {
	if most < m.mostRanks {
		m.mostRanks, m.narrowest = most, fmt.Sprintf("it has %d %s", most, things)
	}
}

// headCuts is a rank's heads, and the key heads that they read. Copies counts the ranks that hold those.
type headCuts struct {
	heads, keys cut
	copies      int
}

// cutHeads divides the key heads among the ranks or, where those are more, the ranks among the key heads.
func (m *Model) cutHeads(heads, keyHeads int) headCuts {
	m.limit(heads, "heads in a layer")
	group := heads / keyHeads
	if m.ranks <= keyHeads {
		keys := m.cut(keyHeads)
		return headCuts{keys.times(group), keys, 1}
	}
	for key := 0; ; key++ {
		if holders := (member{key, keyHeads}).cut(m.ranks); m.rank < holders.first+holders.count {
			own := member{m.rank - holders.first, holders.count}.cut(group)
			return headCuts{cut{key*group + own.first, own.count, heads}, cut{key, 1, keyHeads}, holders.count}
		}
	}
}

// cutWidth divides a dense layer's channels in whole blocks of scales or, where those are too few, in equal parts of one.
func (m *Model) cutWidth(width int) cut {
	const least = 8
	m.limit(width/least, "runs of 8 channels in a dense or shared MLP")
	unit := ops.ScaleBlock
	for unit > least && width/unit < m.ranks {
		unit /= 2
	}
	c := m.cut(width / unit).times(unit)
	if c.of = width; m.rank == m.ranks-1 {
		c.count = width - c.first
	}
	return c
}

// cut narrows a part whose rows divide evenly among the cut's things.
func (p part) cut(c cut) part {
	size := p.Len() / c.of
	p.Rows, p.skipped = p.Within(c.first*size, c.count*size), c.first*size
	return p
}

// output declares a projection that takes a rank's channels to its part of a sum over the team.
func (s scope) output(name string, inputs cut, bias bool) linear {
	l := s.plainLinear(inputs.count, bias, whole(name, s.model.Hidden))
	l.weight.firstColumn, l.weight.depth = inputs.first, inputs.of
	return s.pack(l)
}
