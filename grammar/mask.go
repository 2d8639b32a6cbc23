package grammar

import "slices"

// tokenSet is a mask, which other sets may share, and some more tokens.
type tokenSet struct {
	base []uint32
	more []int32
}

func setBit(mask []uint32, id int32) {
	if word := uint(id) / 32; word < uint(len(mask)) {
		mask[word] |= 1 << (uint(id) % 32)
	}
}

func clearBit(mask []uint32, id int32) {
	if word := uint(id) / 32; word < uint(len(mask)) {
		mask[word] &^= 1 << (uint(id) % 32)
	}
}

func (s *tokenSet) write(mask []uint32) {
	clear(mask[copy(mask, s.base):])
	for _, id := range s.more {
		setBit(mask, id)
	}
}

// allowed works out the tokens that can follow a state.
func (g *Grammar) allowed(index int32) *tokenSet {
	a, v, set := g.automaton, g.vocabulary, &tokenSet{}
	st, found := a.states[index], g.found[:0]
	if c, loops, longest := a.runs(st); loops == nil {
		found = v.trie.walk(a, index, found)
	} else {
		split := v.split(c)
		set.base, found = split.runs[longest], split.rest.walk(a, index, found)
		if others := a.expand(st.stack, loops...).leaves; others != nil && longest < longestRun {
			found = v.trie.walk(a, a.index(a.union(others)), found)
		}
	}
	for _, s := range st.leaves {
		if n := s.node; n.kind == kindTokens {
			for _, id := range v.specials {
				if n.lo <= int(id) && int(id) <= n.hi {
					found = append(found, id)
				}
			}
		}
	}

	if g.found = found; len(found) < v.words()/8 {
		set.more = slices.Clone(found)
		a.memory += 4 * len(found)
		return set
	}
	set.more = found
	dense := make([]uint32, v.words())
	set.write(dense)
	a.memory += 4 * len(dense)
	return &tokenSet{base: dense}
}

// wideClass is the fewest characters for which a split is quicker than a walk.
const wideClass = 20

// runs picks a state's widest repeated class. It returns loops over it that together take every run of up to
// longest characters, and no longer one.
func (a *automaton) runs(st *state) (widest class, loops []*stack, longest int) {
	size := wideClass - 1
	for _, s := range st.loops {
		if c := s.node.subs[0].class; c.size() > size {
			widest, size = c, c.size()
		}
	}
	for _, s := range st.loops {
		if !slices.Equal(s.node.subs[0].class, widest) {
			continue
		}
		left := s.node.hi - s.at
		if s.node.hi == Unbounded || left >= longestRun {
			return widest, []*stack{s}, longestRun
		}
		if !a.mayStartWith(s.next, widest) {
			loops, longest = append(loops, s), max(longest, left)
		}
	}
	return widest, loops, longest
}

func (a *automaton) mayStartWith(s *stack, c class) bool {
	var first byteSet
	for _, leaf := range a.expand(s).leaves {
		for i, word := range leaf.reads() {
			first[i] |= word
		}
	}
	for b := range 256 {
		if first.has(byte(b)) && c.mayStart(byte(b)) {
			return true
		}
	}
	return false
}
