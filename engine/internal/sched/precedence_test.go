package sched

import (
	"math/rand/v2"
	"slices"
	"strconv"
	"testing"
)

// Sequences come, and go back and forth between the queue and a group.
func TestListsKeepEveryTenantsOwnOrder(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	var lists [2][]*Sequence
	for arrival := range uint64(300) {
		r := Request{Tenant: strconv.Itoa(random.IntN(3)), Priority: random.IntN(5) - 2}
		lists[0] = insert(lists[0], &Sequence{Request: r, arrival: arrival, place: arrival})
		if from := random.IntN(2); len(lists[from]) > 0 {
			seq := lists[from][random.IntN(len(lists[from]))]
			if lists[from] = without(lists[from], seq); slices.Contains(lists[from], seq) {
				t.Fatalf("sequence %d was not found", seq.arrival)
			}
			lists[1-from] = insert(lists[1-from], seq)
		}
		for _, list := range lists {
			last := map[string]*Sequence{}
			for i, seq := range list {
				if own := last[seq.Tenant]; own != nil && !goesBefore(own, seq) || i > 0 && byPrecedence(list[i-1], seq) >= 0 {
					t.Fatalf("after %d arrivals, sequence %d is out of order", arrival, seq.arrival)
				}
				last[seq.Tenant] = seq
			}
		}
	}
}
