package grammar

import (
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
			parts, plain = append(parts, Text(string(plain)), Token(symbol-firstToken)), nil
		}
	}
	return Sequence(append(parts, Text(string(plain)))...)
}

// Until matches any output, special tokens included, up to and with the first occurrence of a marker, which is
// read as by [Vocabulary.Markup]. The output cannot end before it. The marker is meant to be short, like "</think>".
func (v *Vocabulary) Until(marker string) Expr {
	symbols := v.symbols(marker)
	// This is the Knuth-Morris-Pratt automaton: matched[i] follows the marker's first i symbols.
	matched := make([]*node, len(symbols)+1)
	for i := range symbols {
		matched[i] = rule()
	}
	matched[len(symbols)] = empty
	for i := range symbols {
		var subs []*node
		var progress []rune // the symbols after which some of the marker is matched
		for length := i + 1; length > 0; length-- {
			symbol := symbols[length-1]
			if !slices.Contains(progress, symbol) && slices.Equal(symbols[:length-1], symbols[i+1-length:i]) {
				progress, subs = append(progress, symbol), append(subs, seq(class{symbol, symbol}.node(), matched[length]))
			}
		}
		if other := allSymbols.without(progress...).node(); i == 0 {
			matched[i].define(seq(repeat(other, 0, Unbounded), subs[0]))
		} else {
			matched[i].define(alt(append(subs, seq(other, matched[0]))...))
		}
	}
	return Expr{matched[0]}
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
