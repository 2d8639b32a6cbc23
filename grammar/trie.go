package grammar

import "unicode/utf8"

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

// newTrie takes tokens in the order of their bytes.
func newTrie(tokens []int32, spellings [][]byte) *trie {
	t := &trie{tokens: tokens}
	var path []int
	leave := func(depth int) {
		for _, i := range path[depth:] {
			t.nodes[i].skip = int32(len(t.nodes))
		}
		path = path[:depth]
	}
	for i, id := range tokens {
		spelling, shared := spellings[id], 0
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
		for _, id := range t.tokens[n.first:nodes[i].first] {
			found = append(found, id)
		}
	}
	return found
}

// longestRun is the most characters of a token that a split takes for a run.
const longestRun = 32

// split divides a vocabulary into the runs, tokens that are whole characters of one class, and the rest.
type split struct {
	runs [longestRun + 1][]uint32 // masks of the runs with at most so many characters
	rest *trie
}

func newSplit(v *Vocabulary, c class) *split {
	s := &split{}
	for n := range s.runs {
		s.runs[n] = make([]uint32, v.words())
	}
	var rest []int32
	for _, id := range v.trie.tokens {
		if n, ok := runLength(v.spellings[id], c); ok {
			setBit(s.runs[n], id)
		} else {
			rest = append(rest, id)
		}
	}
	for n := 1; n <= longestRun; n++ {
		for i, word := range s.runs[n-1] {
			s.runs[n][i] |= word
		}
	}
	s.rest = newTrie(rest, v.spellings)
	return s
}

func runLength(spelling []byte, c class) (n int, ok bool) {
	for ; len(spelling) > 0; n++ {
		r, size := utf8.DecodeRune(spelling)
		if r == utf8.RuneError && size == 1 || !c.has(r) {
			return 0, false
		}
		spelling = spelling[size:]
	}
	return n, n <= longestRun
}
