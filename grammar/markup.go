package grammar

import (
	"maps"
	"slices"
	"unicode/utf8"
)

// Markup matches text as a chat template writes it: the name of a special token stands for that token, and the
// rest is as for [Text]. Give it a format's own punctuation, not what a client wrote.
func (v *Vocabulary) Markup(s string) Expr {
	var parts []Expr
	var plain []rune
	for _, symbol := range v.symbols(s) {
		if symbol < firstToken {
			plain = append(plain, symbol)
		} else {
			parts, plain = append(parts, Text(string(plain)), Expr{class{symbol, symbol}.node()}), nil
		}
	}
	return Sequence(append(parts, Text(string(plain)))...)
}

// Until matches any output, special tokens included, up to and with the first occurrence of a marker. The output
// cannot end before it. The marker is meant to be short, like "</think>". It may be written as [Vocabulary.Markup]
// reads it or as plain text, since whoever reads the output cannot tell the two apart.
func (v *Vocabulary) Until(marker string) Expr { return v.scan(map[string]Expr{marker: {}}, nothing) }

// Unless matches any output, special tokens included, unless a marker occurs in it: all that follows the first one
// must match that marker's expression. Markers are as for [Vocabulary.Until].
func (v *Vocabulary) Unless(markers map[string]Expr) Expr { return v.scan(markers, empty) }

// scan builds the Aho-Corasick automaton of some markers. Short of a marker, the output may go on with otherwise.
func (v *Vocabulary) scan(markers map[string]Expr, otherwise *node) Expr {
	type place struct {
		read []rune // the start of a marker, or all of it
		node *node
	}
	var whole, partial []place
	for _, marker := range slices.Sorted(maps.Keys(markers)) {
		if marker == "" {
			return markers[marker]
		}
		for _, symbols := range [][]rune{v.symbols(marker), []rune(marker)} {
			whole = append(whole, place{symbols, markers[marker].node()})
			for n := range symbols {
				if !slices.ContainsFunc(partial, func(p place) bool { return slices.Equal(p.read, symbols[:n]) }) {
					partial = append(partial, place{symbols[:n], rule()})
				}
			}
		}
	}
	if partial == nil {
		return Expr{repeat(allSymbols.node(), 0, Unbounded)}
	}
	slices.SortStableFunc(partial, func(a, b place) int { return len(b.read) - len(a.read) })
	start, targets := partial[len(partial)-1].node, slices.Concat(whole, partial[:len(partial)-1])
	for _, from := range partial {
		subs := []*node{otherwise}
		var progress []rune // the symbols after which some of a marker is matched
		for _, to := range targets {
			n := len(to.read) - 1
			if symbol := to.read[n]; n <= len(from.read) && slices.Equal(to.read[:n], from.read[len(from.read)-n:]) &&
				!slices.Contains(progress, symbol) {
				progress, subs = append(progress, symbol), append(subs, seq(class{symbol, symbol}.node(), to.node))
			}
		}
		if other := allSymbols.without(progress...).node(); from.node == start {
			start.define(seq(repeat(other, 0, Unbounded), alt(subs...)))
		} else {
			from.node.define(alt(append(subs, seq(other, start))...))
		}
	}
	return Expr{start}
}

// symbols reads characters and, wherever one's name starts, the special token with the longest name.
func (v *Vocabulary) symbols(s string) []rune {
	var symbols []rune
	for s != "" {
		symbol, size := utf8.DecodeRuneInString(s)
		for _, id := range v.specials {
			if name := v.spellings[id]; len(name) >= size && len(name) <= len(s) && s[:len(name)] == string(name) {
				symbol, size = firstToken+id, len(name)
			}
		}
		symbols, s = append(symbols, symbol), s[size:]
	}
	return symbols
}
