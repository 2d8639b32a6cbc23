package reference

import (
	"math"
	"slices"

	"github.com/shunt/shunt/internal/host"
	"github.com/shunt/shunt/ops"
)

func sparseAttention(op ops.SparseAttention) {
	if tokens := host.Live(op.Batch.Tokens); tokens > 0 {
		store(op.Out, attendSparsely(op, load(op.Queries.Slice(0, tokens)), op.Out.Dim(1)/op.Heads).data)
	}
}

// attendSparsely takes the place of the operation's Queries and Out.
func attendSparsely(op ops.SparseAttention, queries matrix, valueDim int) matrix {
	dim, group := op.KeyDim(), op.Heads/op.KVHeads
	out := matrix{cols: op.Heads * valueDim}
	for t := range queries.rows() {
		for kvHead := range op.KVHeads {
			keys := attended(op, t, kvHead, op.Keys)
			values := keys
			if op.Values.Present() {
				values = attended(op, t, kvHead, ops.EntryCache{Tensor: op.Values, Ratio: op.Keys.Ratio})
			}
			products := project(matrix{dim, queries.row(t)[kvHead*group*dim:][:group*dim]}, keys)
			// The last column is the sink's.
			scores := zeros(group, keys.rows()+1)
			for h := range group {
				for j, product := range products.row(h) {
					scores.row(h)[j] = float64(op.Scale) * product
				}
				scores.row(h)[keys.rows()] = math.Inf(-1)
				if op.Sinks.Present() {
					scores.row(h)[keys.rows()] = load(op.Sinks).data[kvHead*group+h]
				}
			}
			values = matrix{valueDim, slices.Concat(values.columns(0, valueDim).data, make([]float64, valueDim))}
			out.data = append(out.data, evaluate(func(g *graph) node { return matmul(g.softmax(scores), g.input(values)) }).data...)
		}
	}
	return out
}

// attended returns one head's part of the rows that a token attends to: those of its window, and then those of a cache.
func attended(op ops.SparseAttention, token, kvHead int, cache ops.EntryCache) matrix {
	position, rows := int(ints(op.Batch.Positions)[token]), matrix{cols: op.KeyDim()}
	take := func(row ops.Tensor) {
		rows.data = append(rows.data, load(row.Slice(kvHead*rows.cols, (kvHead+1)*rows.cols)).data...)
	}
	for p := max(0, position+1-op.Window); p <= position; p++ {
		take(entryOf(op.WindowBatch, token, ops.EntryCache{Tensor: op.Recent, Ratio: 1}, p))
	}
	if !cache.Present() {
		return rows
	}
	for _, entry := range pickedEntries(op, token, kvHead) {
		take(entryOf(op.Batch, token, cache, entry))
	}
	return rows
}

// pickedEntries returns the entries that a token attends to.
func pickedEntries(op ops.SparseAttention, token, kvHead int) (entries []int) {
	seen, picked := op.Keys.Seen(int(ints(op.Batch.Positions)[token])), func(int) bool { return true }
	if op.Picks.Present() {
		picks, candidates := ints(op.Picks.At(token).At(kvHead%op.Picks.Dim(1))), (seen+op.Block-1)/op.Block
		if op.Tail {
			candidates = seen / op.Block
		}
		picks = picks[:min(len(picks), candidates)]
		picked = func(entry int) bool {
			return entry/op.Block >= candidates || slices.Contains(picks, int32(entry/op.Block))
		}
	}
	for entry := range seen {
		if picked(entry) {
			entries = append(entries, entry)
		}
	}
	return entries
}

// attendPicked takes one head's queries from a token on, and its keys and values for every position of their sequence.
func attendPicked(op ops.SparseAttention, firstToken int, queries, keys, values matrix) matrix {
	products := project(queries, keys)
	scores := matrix{products.cols, slices.Repeat([]float64{math.Inf(-1)}, len(products.data))}
	for t := range scores.rows() {
		for _, j := range pickedEntries(op, firstToken+t, 0) {
			scores.row(t)[j] = float64(op.Scale) * products.row(t)[j]
		}
	}
	return evaluate(func(g *graph) node { return matmul(g.softmax(scores), g.input(values)) })
}
