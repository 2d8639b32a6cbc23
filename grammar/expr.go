package grammar

import (
	"fmt"
	"slices"
	"unicode/utf8"
)

// Expr is a set of outputs. It never changes, and may be part of many others. The zero Expr is the empty text.
type Expr struct{ n *node }

func (e Expr) node() *node {
	if e.n == nil {
		return empty
	}
	return e.n
}

func nodes(exprs []Expr) []*node {
	list := make([]*node, len(exprs))
	for i, e := range exprs {
		list[i] = e.node()
	}
	return list
}

// Text matches exactly s, in any division into ordinary tokens. If s is not UTF-8 it matches nothing.
// For text that may name special tokens, use [Vocabulary.Markup].
func Text(s string) Expr {
	if !utf8.ValidString(s) {
		return Expr{nothing}
	}
	return Expr{text(s)}
}

// Sequence matches its parts one after another.
func Sequence(parts ...Expr) Expr { return Expr{seq(nodes(parts)...)} }

// Either matches any one of the alternatives, which may begin alike.
func Either(alternatives ...Expr) Expr { return Expr{alt(nodes(alternatives)...)} }

// Unbounded is the upper limit of a Repeat that has none.
const Unbounded = -1

// Repeat matches e from least to most times. Repeat(e, 0, 1) makes it optional.
func Repeat(e Expr, least, most int) Expr { return Expr{repeat(e.node(), max(least, 0), most)} }

// Choice matches exactly one of the texts. It refuses an empty list, more than 10,000 texts or 1 MiB in all.
func Choice(texts ...string) (Expr, error) {
	if len(texts) == 0 || len(texts) > maxChoices {
		return Expr{}, fmt.Errorf("there are %d choices, and there must be from 1 to %d", len(texts), maxChoices)
	}
	size := 0
	for i, s := range texts {
		if size += len(s); size > maxChoiceBytes {
			return Expr{}, fmt.Errorf("the choices are longer than the limit of %d bytes in all", maxChoiceBytes)
		}
		if !utf8.ValidString(s) {
			return Expr{}, fmt.Errorf("choice %d is not UTF-8", i)
		}
	}
	return Expr{anyText(texts)}, nil
}

type kind uint8

const (
	kindText   kind = iota // the bytes of text
	kindByte               // one byte of a set
	kindTokens             // one special token with an id from lo to hi
	kindSeq                // all subs in order
	kindAlt                // one of subs
	kindRepeat             // subs[0], from lo to hi times
)

// node is a part of an expression. Nodes may form cycles, but none that can be followed without reading a byte
// while the stack grows. Every node but nothing matches some output, so no position is a dead end.
type node struct {
	kind   kind
	fewest uint16 // see fewestBytes
	lo, hi int
	text   string
	bytes  *byteSet
	subs   []*node

	// character, if set, says that the node matches one of many characters, so that no match starts another.
	// Nodes with equal names match the same.
	character string
}

var (
	empty   = &node{kind: kindSeq}
	nothing = &node{kind: kindAlt}
)

func text(s string) *node {
	if s == "" {
		return empty
	}
	return &node{kind: kindText, text: s}
}

// anyText matches one of the texts. Those that start alike share their start, so a state has few positions.
func anyText(texts []string) *node {
	return textsFrom(slices.Compact(slices.Sorted(slices.Values(texts))), 0)
}

// textsFrom takes distinct texts in order, whose bytes are the same up to an offset.
func textsFrom(texts []string, offset int) *node {
	var subs []*node
	for len(texts) > 0 {
		first, alike, shared := texts[0], 1, offset
		for len(first) > offset && alike < len(texts) && texts[alike][offset] == first[offset] {
			alike++
		}
		for shared < len(first) && texts[alike-1][shared] == first[shared] {
			shared++
		}
		n := text(first[offset:shared])
		if alike > 1 {
			n = seq(n, textsFrom(texts[:alike], shared))
		}
		subs, texts = append(subs, n), texts[alike:]
	}
	return alt(subs...)
}

// oneOf matches one of some ASCII characters.
func oneOf(characters string) *node {
	set := new(byteSet)
	for _, b := range []byte(characters) {
		set.add(b)
	}
	return &node{kind: kindByte, bytes: set}
}

func seq(parts ...*node) *node {
	if slices.Contains(parts, nothing) {
		return nothing
	}
	return join(kindSeq, empty, parts)
}

func alt(alternatives ...*node) *node { return join(kindAlt, nothing, alternatives) }

func join(k kind, neutral *node, subs []*node) *node {
	subs = slices.DeleteFunc(slices.Clone(subs), func(n *node) bool { return n == neutral })
	switch len(subs) {
	case 0:
		return neutral
	case 1:
		return subs[0]
	}
	return &node{kind: k, subs: subs, fewest: fewestOf(k, subs)}
}

func optional(n *node) *node { return alt(n, empty) }

func repeat(n *node, least, most int) *node {
	switch {
	case most >= 0 && least > most, n == nothing && least > 0:
		return nothing
	case most == 0, n == nothing, n == empty:
		return empty
	}
	return &node{kind: kindRepeat, lo: least, hi: max(most, Unbounded), subs: []*node{n}}
}

// mayRead is false only if every match starts with something other than b. It looks so many nodes deep.
func (n *node) mayRead(b byte, depth int) bool {
	switch {
	case n.kind == kindText:
		return n.text[0] == b
	case n.kind == kindByte:
		return n.bytes.has(b)
	case n.kind == kindRepeat, len(n.subs) == 0, depth == 0:
		return true
	case n.kind == kindSeq:
		return n.subs[0].mayRead(b, depth-1)
	}
	return slices.ContainsFunc(n.subs, func(sub *node) bool { return sub.mayRead(b, depth-1) })
}

// rule returns a node that others can refer to before define says what it matches.
func rule() *node { return &node{kind: kindAlt} }

func (n *node) define(body *node) *node {
	n.subs = []*node{body}
	return n
}

// reachable lists a graph's nodes, the root first, and gives the index of each. It stops after maxNodes.
func reachable(root *node) ([]*node, map[*node]int) {
	list, index := []*node{root}, map[*node]int{root: 0}
	for i := 0; i < len(list) && len(list) <= maxNodes; i++ {
		for _, sub := range list[i].subs {
			if _, seen := index[sub]; !seen {
				index[sub] = len(list)
				list = append(list, sub)
			}
		}
	}
	return list, index
}

// prune removes the branches that can never end, as rules that must contain themselves do. It changes only nodes
// that lead to such a rule, which are never shared with another expression.
func prune(root *node) *node {
	list, index := reachable(root)
	missing, parents := make([]int, len(list)), make([][]int, len(list)) // the subs that a node still needs
	var ending []int
	for i, n := range list {
		switch {
		case n.kind == kindSeq:
			missing[i] = len(n.subs)
		case n.kind == kindAlt, n.kind == kindRepeat && n.lo > 0:
			missing[i] = 1
		}
		if missing[i] == 0 {
			ending = append(ending, i)
		}
		for _, sub := range n.subs {
			parents[index[sub]] = append(parents[index[sub]], i)
		}
	}
	for i := 0; i < len(ending); i++ {
		for _, parent := range parents[ending[i]] {
			if missing[parent]--; missing[parent] == 0 {
				ending = append(ending, parent)
			}
		}
	}
	endless := func(n *node) bool { return missing[index[n]] > 0 }
	for _, i := range ending {
		if n := list[i]; slices.ContainsFunc(n.subs, endless) {
			if n.subs = slices.DeleteFunc(n.subs, endless); n.kind == kindRepeat {
				*n = *empty
			}
		}
	}
	if endless(root) {
		return nothing
	}
	return root
}
