package engine

import "slices"

// member is a rank in its place.
type member struct {
	// place stays the same from crew to crew, while ranks are numbered without gaps. See Worker.Place.
	place string
	RankStatus
}

// roster is every place that has been part of a crew, in the order of the first.
type roster []member

// enroll takes a crew that is ready, and returns each member's index. A place keeps its totals.
func (r *roster) enroll(members []member) (indexes []int) {
	for i := range *r {
		s := &(*r)[i]
		s.Health, s.Slots, s.Imbalance = Lost, 0, 0
	}
	for _, m := range members {
		i := slices.IndexFunc(*r, func(known member) bool { return known.place == m.place })
		if i < 0 {
			i, *r = len(*r), append(*r, m)
		}
		s := &(*r)[i]
		s.Health, s.Host, s.Device, s.Transport = Healthy, m.Host, m.Device, m.Transport
		indexes = append(indexes, i)
	}
	return indexes
}

// lose takes the end of a crew, for which one place or none is blamed.
func (r roster) lose(blamed string) {
	for i := range r {
		if r[i].Health == Healthy {
			r[i].Health = Recovering
		}
		if r[i].place == blamed {
			r[i].Recoveries++
		}
	}
}
