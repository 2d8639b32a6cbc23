package ep

import (
	"slices"

	"github.com/shunt/shunt/ops"
)

// DomainsOf returns Config.Domains for domains of one size, the last of which may be smaller. A size of 0 gives one domain.
func DomainsOf(size, ranks int) (sizes []int) {
	for ; ranks > 0 && size > 0; ranks -= size {
		sizes = append(sizes, min(ranks, size))
	}
	return sizes
}

// Refine returns the largest domains that lie within those of both lists. An empty list stands for one domain.
func Refine(a, b []int) (sizes []int) {
	var ends []int
	for _, list := range [][]int{a, b} {
		end := 0
		for _, size := range list {
			end += size
			ends = append(ends, end)
		}
	}
	slices.Sort(ends)
	start := 0
	for _, end := range slices.Compact(ends) {
		sizes, start = append(sizes, end-start), end
	}
	return sizes
}

// Domain is a run of ranks. Index is its place among the domains of its group.
type Domain struct{ Index, First, Size int }

// FindDomain returns a rank's domain, given sizes as in Config.Domains.
func FindDomain(sizes []int, ranks, rank int) Domain { return newTopology(ranks, sizes)[rank] }

// DomainOf returns a rank's domain.
func (c Config) DomainOf(rank int) Domain { return FindDomain(c.Domains, c.Placement.Ranks(), rank) }

// Holds reports whether a rank is in the domain.
func (d Domain) Holds(rank int) bool { return d.First <= rank && rank < d.First+d.Size }

// Ranks lists those of the domain.
func (d Domain) Ranks() (ranks []int) {
	for i := range d.Size {
		ranks = append(ranks, d.First+i)
	}
	return ranks
}

// topology holds each rank's domain. If there is one domain, a token goes straight to its experts' ranks. Otherwise it enters each
// domain through one of its ranks, the gateway, which forwards it. In its own domain, that is its origin.
//
// The ranks outside a domain are dealt to its gateways in turn. Among domains of one size, that keeps a token on one
// rail of the network.
type topology []Domain

func newTopology(ranks int, sizes []int) (t topology) {
	if len(sizes) == 0 {
		sizes = []int{ranks}
	}
	for index, size := range sizes {
		t = append(t, slices.Repeat([]Domain{{index, len(t), size}}, size)...)
	}
	return t
}

func (t topology) forwards() bool { return t[0].Size < len(t) }

// firstStop returns the rank that an origin's token is written to on its way to a rank. If that is a gateway, gatewayIndex is
// the origin's index among those that it serves, of which the first is itself.
func (t topology) firstStop(origin, rank int) (stop, gatewayIndex int) {
	d := t[rank]
	switch {
	case !t.forwards():
		return rank, 0
	case t[origin] == d:
		return origin, 0
	case origin > d.First:
		origin -= d.Size
	}
	return d.First + origin%d.Size, 1 + origin/d.Size
}

// targets returns an origin's first stops, in order.
func (t topology) targets(origin int) (ranks []int) {
	for rank := range t {
		if stop, _ := t.firstStop(origin, rank); stop == rank {
			ranks = append(ranks, rank)
		}
	}
	return ranks
}

// targetIndex returns which of an origin's targets is its first stop on the way to a rank.
func (t topology) targetIndex(rank int) int {
	if t.forwards() {
		return t[rank].Index
	}
	return rank
}

// origins returns the ranks whose tokens first stop at a rank. At a gateway they are in the order of their gateway indexes.
func (t topology) origins(rank int) (ranks []int) {
	for origin := range t {
		if stop, _ := t.firstStop(origin, rank); stop == rank && origin == rank && t.forwards() {
			ranks = slices.Insert(ranks, 0, origin)
		} else if stop == rank {
			ranks = append(ranks, origin)
		}
	}
	return ranks
}

// served returns the number of a gateway's origins.
func (t topology) served(gateway int) int {
	d := t[gateway]
	return 1 + (len(t)-1-(gateway-d.First))/d.Size
}

// extremes returns the most origins that any gateway serves, and the largest domain. Both are 0 if there are no gateways.
func (t topology) extremes() (served, size int) {
	for first := 0; first < len(t) && t.forwards(); first += t[first].Size {
		served, size = max(served, t.served(first)), max(size, t[first].Size)
	}
	return served, size
}

// A gateway is told a choice as a slot of its whole domain.
func domainSlot(d Domain, s slot, slotsPerRank int) int32 {
	return int32((s.rank-d.First)*slotsPerRank + s.index)
}

// outwardPlaces returns the table with which an origin scatters its tokens to its targets.
func (t topology) outwardPlaces(p Placement) [][]ops.Place {
	slotsPerRank := p.mostSlots()
	table := make([][]ops.Place, p.Experts())
	for expert, copies := range p.copies {
		for _, s := range copies {
			place := ops.Place{To: int32(t.targetIndex(s.rank)), ID: int32(s.index), Copies: int32(len(copies))}
			if t.forwards() {
				place.ID = domainSlot(t[s.rank], s, slotsPerRank)
			}
			table[expert] = append(table[expert], place)
		}
	}
	return table
}

func uploadPlaces(a *ops.Arena, table [][]ops.Place) ops.Tensor {
	width := 1
	for _, copies := range table {
		width = max(width, len(copies))
	}
	t := a.New(ops.I32, len(table), width, 3)
	a.Fill(t, flattenPlaces(table, width))
	return t
}

func flattenPlaces(table [][]ops.Place, width int) []byte {
	flat := make([]ops.Place, len(table)*width)
	for id, copies := range table {
		copy(flat[id*width:], copies)
	}
	return ops.Bytes(flat)
}
