package grammar

import (
	"bytes"
	"slices"
)

// trie holds tokens by their bytes. Its nodes lie in depth-first order, so a walk reads memory forwards.
type trie struct {
	nodes  []trieNode // and one more, which only ends the last one's tokens
	tokens []int32
	depth  int
}

type trieNode struct {
	label byte
	depth uint16 // the bytes before the label
	skip  int32  // the first node that is not below this one
	first int32  // the tokens from here to the next node's first end in this node
}

// newTrie sorts the tokens, and keeps the slice.
func newTrie(tokens []int32, spell func(int32) []byte) *trie {
	slices.SortFunc(tokens, func(a, b int32) int { return bytes.Compare(spell(a), spell(b)) })
	t := &trie{tokens: tokens}
	var path []int
	leave := func(depth int) {
		for _, i := range path[depth:] {
			t.nodes[i].skip = int32(len(t.nodes))
		}
		path = path[:depth]
	}
	for i, id := range tokens {
		spelling, shared := spell(id), 0
		for shared < min(len(path), len(spelling)) && t.nodes[path[shared]].label == spelling[shared] {
			shared++
		}
		leave(shared)
		for _, b := range spelling[shared:] {
			path = append(path, len(t.nodes))
			t.nodes = append(t.nodes, trieNode{label: b, depth: uint16(len(path) - 1), first: int32(i)})
		}
		t.depth = max(t.depth, len(path))
	}
	leave(0)
	t.nodes = append(t.nodes, trieNode{first: int32(len(tokens))})
	return t
}

// walk appends the tokens that the automaton can read from a state.
func (t *trie) walk(a *automaton, from int32, found []int32) []int32 {
	if from == dead {
		return found
	}
	path := make([]int32, t.depth+1)
	path[0] = from
	for i, nodes := 0, t.nodes; i < len(nodes)-1; {
		n := nodes[i]
		to := a.step(path[n.depth], n.label)
		if to == dead {
			i = int(n.skip)
			continue
		}
		path[n.depth+1] = to
		i++
		if first, end := n.first, nodes[i].first; first < end {
			found = append(found, t.tokens[first:end]...)
		}
	}
	return found
}
