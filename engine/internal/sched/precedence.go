package sched

import (
	"cmp"
	"slices"
)

// Precedence orders the queue and each group's running sequences, of which the last is preempted first. For one tenant it
// goes by priority, and then by arrival. Among several, a priority above 0 gives way to all, but one below 0 passes only its own
// tenant's sequences, by changing places with them. So no tenant can make another wait for more sequences than came before.
//
//	a0 b0 a1 b1, and then a2 with priority -1:   a2 b0 a0 b1 a1

func byPrecedence(a, b *Sequence) int {
	return cmp.Or(cmp.Compare(max(a.Priority, 0), max(b.Priority, 0)), cmp.Compare(a.place, b.place))
}

// goesBefore is the order of one tenant's sequences.
func goesBefore(a, b *Sequence) bool {
	return cmp.Or(cmp.Compare(a.Priority, b.Priority), cmp.Compare(a.arrival, b.arrival)) < 0
}

// insert adds a sequence to a list that is ordered by precedence.
func insert(list []*Sequence, seq *Sequence) []*Sequence {
	at, _ := slices.BinarySearchFunc(list, seq, byPrecedence)
	list = slices.Insert(list, at, seq)
	for _, direction := range []int{-1, 1} {
		for i := at + direction; 0 <= i && i < len(list); i += direction {
			other := list[i]
			if other.Tenant != seq.Tenant {
				continue
			} else if goesBefore(other, seq) == (i < at) {
				break
			}
			list[i], list[at], at = seq, other, i
			seq.place, other.place = other.place, seq.place
		}
	}
	return list
}

// without removes a sequence that such a list holds.
func without(list []*Sequence, seq *Sequence) []*Sequence {
	i, _ := slices.BinarySearchFunc(list, seq, byPrecedence)
	return slices.Delete(list, i, i+1)
}
