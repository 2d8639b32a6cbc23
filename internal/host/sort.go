package host

import (
	"slices"

	"github.com/shunt/shunt/ops"
)

func sort(op ops.Sort) {
	sizes, starts := ops.Elems[int32](op.Sizes.Host), ops.Elems[int32](op.Starts.Host)
	clear(sizes)
	eachToken(op.Counts, op.Slots.Dim(1), func(_, _, i int) {
		for _, slot := range row[int32](op.Slots, i) {
			if slot != ops.NoExpert {
				sizes[slot]++
			}
		}
	})
	starts[0] = 0
	for slot, size := range sizes {
		alignment := int32(op.Alignment)
		starts[slot+1] = starts[slot] + (size+alignment-1)/alignment*alignment
	}
	clear(sizes)
	eachToken(op.Counts, op.Slots.Dim(1), func(_, _, i int) {
		for k, slot := range row[int32](op.Slots, i) {
			position := int32(ops.NoExpert)
			if slot != ops.NoExpert {
				position = starts[slot] + sizes[slot]
				ops.Elems[int32](op.Origins.Host)[position] = int32(i)
				sizes[slot]++
			}
			row[int32](op.Positions, i)[k] = position
		}
	})
}

func pack(op ops.Pack) {
	eachToken(op.Counts, op.Positions.Dim(1), func(source, t, i int) {
		for _, position := range row[int32](op.Positions, i) {
			if position != ops.NoExpert {
				copy(row[byte](op.Out, int(position)), row[byte](op.In[source], t))
			}
		}
	})
}

func layout(op ops.Layout) {
	perExpert, perRank, perDomain := ops.Elems[int32](op.PerExpert.Host), ops.Elems[int32](op.PerRank.Host), ops.Elems[int32](op.PerDomain.Host)
	clear(perExpert)
	clear(perRank)
	clear(perDomain)
	var ranks, domains []int32
	countOnce := func(counts, seen []int32, i int32) []int32 {
		if !slices.Contains(seen, i) {
			counts[i]++
		}
		return append(seen, i)
	}
	for t := range Live(op.Rows) {
		ids := row[int32](op.IDs, t)
		ranks, domains = ranks[:0], domains[:0]
		for k, id := range ids {
			if place, _ := lookUp(op.Places, ids, k, op.Rank+t); place != nowhere {
				perExpert[id]++
				ranks = countOnce(perRank, ranks, place.To)
				domains = countOnce(perDomain, domains, ops.Elems[int32](op.Domains.Host)[place.To])
			}
		}
	}
}
