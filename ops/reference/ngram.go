package reference

import (
	"math"
	"slices"

	"gonum.org/v1/gonum/floats"

	"github.com/shunt/shunt/internal/host"
	"github.com/shunt/shunt/ops"
)

func nGramEmbed(op ops.NGramEmbed) {
	for _, s := range sequences(op.Batch, 0) {
		text := slices.Clone(ints(op.History.At(s.slot())))
		if ints(op.Batch.Positions)[s.lo] == 0 {
			text = slices.Repeat([]int32{op.Boundary}, ops.NGramHistory)
		}
		for t, token := range ints(op.Tokens)[s.lo:s.hi] {
			if token < 0 {
				token = ints(op.Last)[^token]
			}
			back := slices.Concat(text[len(text)-ops.NGramHistory:], []int32{token})
			slices.Reverse(back)
			for i := 2; i < len(back); i++ {
				if back[i-1] == op.Boundary {
					back[i] = op.Boundary
				}
			}
			store(op.Out.At(s.lo+t), nGramRows(op, back))
			text = append(text, token)
		}
		for slot, end := range s.stores() {
			copy(ints(op.History.At(slot)), text[end-s.lo:])
		}
	}
}

// nGramRows takes a token, and then those before it.
func nGramRows(op ops.NGramEmbed, back []int32) (rows []float64) {
	var first int64
	for head, size := range op.Sizes {
		var hash int64
		for s, token := range back[:op.Order(head)] {
			hash ^= int64(token) * op.Multipliers[s]
		}
		rows = append(rows, load(op.Table.At(int(first+hash%int64(size)))).data...)
		first += int64(size)
	}
	return rows
}

func nGramMatch(op ops.NGramMatch) {
	for t := range host.Live(op.Rows) {
		queries, keys := load(op.Queries.At(t)), load(op.Keys.At(op.Dealt.Token(t)))
		logits := make([]float64, queries.rows())
		for j := range logits {
			if x := floats.Dot(queries.row(j), keys.row(j)) / math.Sqrt(float64(keys.cols)); x != 0 {
				logits[j] = math.Copysign(math.Sqrt(max(math.Abs(x), 1e-6)), x)
			}
		}
		store(op.Out.At(t), logits)
	}
}

func nGramAdd(op ops.NGramAdd) {
	for t := range host.Live(op.Rows) {
		token := op.Dealt.Token(t)
		store(op.Streams.At(t), evaluate(func(g *graph) node {
			return add(g.input(load(op.Streams.At(t))), add(g.input(load(op.Values.At(token))), g.input(load(op.Convolved.At(token)))))
		}).data)
	}
}
