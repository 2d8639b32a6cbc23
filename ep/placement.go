package ep

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"slices"
)

// Placement says which expert each slot of each rank holds. An expert may have replicas on several ranks, which
// share its tokens. It is immutable.
type Placement struct {
	held   [][]int  // by rank, then slot
	copies [][]slot // by expert
}

type slot struct{ rank, index int }

func checkExperts(n int) error {
	if n > maxExperts {
		return fmt.Errorf("there are %d experts, and a group holds at most %d", n, maxExperts)
	}
	return nil
}

// NewPlacement takes each rank's experts, by slot. Every expert must be somewhere, and no rank may have one twice or
// have none.
func NewPlacement(experts int, held [][]int) (Placement, error) {
	if err := checkExperts(experts); err != nil {
		return Placement{}, err
	}
	p := Placement{copies: make([][]slot, max(experts, 0))}
	for rank, list := range held {
		if len(list) == 0 {
			return Placement{}, fmt.Errorf("rank %d holds no expert", rank)
		}
		for index, expert := range list {
			if expert < 0 || expert >= experts || slices.Contains(list[:index], expert) {
				return Placement{}, fmt.Errorf("rank %d holds expert %d, which it has already or is not one of the %d", rank, expert, experts)
			}
			p.copies[expert] = append(p.copies[expert], slot{rank, index})
		}
		p.held = append(p.held, slices.Clone(list))
	}
	if missing := slices.IndexFunc(p.copies, func(c []slot) bool { return len(c) == 0 }); missing >= 0 {
		return Placement{}, fmt.Errorf("no rank holds expert %d", missing)
	}
	return p, nil
}

// Spread gives each rank a run of consecutive experts. Where the numbers do not divide, the first ranks hold
// one more.
func Spread(experts, ranks int) (Placement, error) {
	if ranks < 1 || ranks > experts {
		return Placement{}, fmt.Errorf("cannot spread %d experts over %d ranks: each rank needs at least one", experts, ranks)
	}
	if err := checkExperts(experts); err != nil {
		return Placement{}, err
	}
	held, next := make([][]int, ranks), 0
	for rank := range held {
		for range (experts + ranks - 1 - rank) / ranks {
			held[rank], next = append(held[rank], next), next+1
		}
	}
	return NewPlacement(experts, held)
}

// Ranks returns the size of the group.
func (p Placement) Ranks() int { return len(p.held) }

// Experts returns the number of experts, not counting replicas.
func (p Placement) Experts() int { return len(p.copies) }

// Held returns a rank's experts, by slot.
func (p Placement) Held(rank int) []int { return slices.Clone(p.held[rank]) }

// String gives the sizes, and a digest that tells placements apart.
func (p Placement) String() string {
	digest := sha256.Sum256(fmt.Append(nil, p.held))
	return fmt.Sprintf("%d experts on %d ranks (%x)", p.Experts(), p.Ranks(), digest[:8])
}

// MarshalJSON writes each rank's experts, by slot.
func (p Placement) MarshalJSON() ([]byte, error) { return json.Marshal(p.held) }

// UnmarshalJSON checks what it reads, as NewPlacement does.
func (p *Placement) UnmarshalJSON(data []byte) (err error) {
	var held [][]int
	if err := json.Unmarshal(data, &held); err != nil {
		return err
	}
	all := slices.Concat(held...)
	slices.Sort(all)
	*p, err = NewPlacement(len(slices.Compact(all)), held)
	return err
}

func (p Placement) mostSlots() (n int) {
	for _, list := range p.held {
		n = max(n, len(list))
	}
	return n
}
