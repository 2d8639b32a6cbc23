package ep

import (
	"fmt"

	"github.com/shunt/shunt/ops"
)

// Placement says which rank holds each expert, and in which slot.
type Placement struct {
	places []ops.Place // by expert
	held   [][]int     // by rank, then slot
}

// Spread gives each rank a run of consecutive experts. Where the numbers do not divide, the first ranks hold
// one more.
func Spread(experts, ranks int) (Placement, error) {
	if ranks < 1 || ranks > experts {
		return Placement{}, fmt.Errorf("cannot spread %d experts over %d ranks: each rank needs at least one", experts, ranks)
	}
	p := Placement{held: make([][]int, ranks)}
	for rank := range ranks {
		for slot := range (experts + ranks - 1 - rank) / ranks {
			p.held[rank] = append(p.held[rank], len(p.places))
			p.places = append(p.places, ops.Place{Rank: int32(rank), Slot: int32(slot)})
		}
	}
	return p, nil
}

// Ranks returns the size of the group.
func (p Placement) Ranks() int { return len(p.held) }

// Held returns a rank's experts, by slot. The caller must not change them.
func (p Placement) Held(rank int) []int { return p.held[rank] }
