package reference

import (
	"math"

	"github.com/shunt/shunt/ops"
	"github.com/shunt/shunt/ops/host"
)

func attention(op ops.Attention) {
	tokens := host.Live(op.Batch.Tokens)
	if tokens == 0 {
		return
	}
	qkv := load(op.QKV.Slice(0, tokens))
	dim, kvHeads := op.HeadDim(), op.KVHeads()
	firstKey, firstValue := op.Heads*dim, (op.Heads+kvHeads)*dim
	queries := normalizeAndRotate(op, qkv.columns(0, firstKey), op.QNorm)
	keys := normalizeAndRotate(op, qkv.columns(firstKey, firstValue), op.KNorm)
	values := qkv.columns(firstValue, qkv.cols)

	for t, slot := range ints(op.Batch.CacheSlots)[:tokens] {
		for h := range kvHeads {
			store(cached(op.Keys, int(slot), h), keys.row(t)[h*dim:][:dim])
			store(cached(op.Values, int(slot), h), values.row(t)[h*dim:][:dim])
		}
	}

	starts, pageStarts := ints(op.Batch.Starts), ints(op.Batch.PageStarts)
	for s := range host.Live(op.Batch.Decodes) + host.Live(op.Batch.Chunks) {
		for h := range kvHeads {
			attend(op, queries, int(starts[s]), int(starts[s+1]), ints(op.Batch.Pages)[pageStarts[s]:], h)
		}
	}
}

// normalizeAndRotate takes queries or keys, [tokens, heads * headDim], through steps 1 and 2.
func normalizeAndRotate(op ops.Attention, x matrix, weight ops.Tensor) matrix {
	if weight.Present() {
		// Rows as long as the weight are single heads, or all of a token's heads together.
		parts := matrix{weight.Len(), x.data}
		x.data = evaluate(func(g *graph) node { return g.rmsNorm(g.input(parts), load(weight), op.Eps) }).data
	}
	half := op.HeadDim() / 2
	for t := range x.rows() {
		rotary := load(op.Rotary.At(int(ints(op.Batch.Positions)[t]))).data
		cos, sin := rotary[:half], rotary[half:]
		for head := x.row(t); len(head) > 0; head = head[2*half:] {
			for i := range half {
				a, b := head[i], head[i+half]
				head[i], head[i+half] = a*cos[i]-b*sin[i], b*cos[i]+a*sin[i]
			}
		}
	}
	return rounded(x)
}

// cached returns one head's key or value in a cache slot.
func cached(cache ops.Tensor, slot, head int) ops.Tensor {
	return cache.At(slot / ops.PageSize).At(head).At(slot % ops.PageSize)
}

// history returns one head's keys or values at a sequence's first positions, [length, headDim].
func history(cache ops.Tensor, pages []int32, head, length int) matrix {
	m := matrix{cols: cache.Dim(3)}
	for _, page := range pages[:(length+ops.PageSize-1)/ops.PageSize] {
		m.data = append(m.data, load(cache.At(int(page)).At(head)).data...)
	}
	return matrix{m.cols, m.data[:length*m.cols]}
}

// attend does step 4 for one sequence's tokens, lo to hi-1, and the query heads that share a key-value head.
func attend(op ops.Attention, queries matrix, lo, hi int, pages []int32, kvHead int) {
	dim, group, positions := op.HeadDim(), op.Heads/op.KVHeads(), ints(op.Batch.Positions)
	length := int(positions[hi-1]) + 1

	q := matrix{cols: dim} // [tokens * group, headDim]
	for t := lo; t < hi; t++ {
		q.data = append(q.data, queries.row(t)[kvHead*group*dim:][:group*dim]...)
	}
	scores := evaluate(func(g *graph) node {
		return g.scale(g.project(g.input(q), history(op.Keys, pages, kvHead, length)), op.Scale)
	})
	for i := range scores.rows() {
		for future := int(positions[lo+i/group]) + 1; future < length; future++ {
			scores.row(i)[future] = math.Inf(-1)
		}
	}
	out := evaluate(func(g *graph) node {
		return matmul(g.softmax(scores), g.input(history(op.Values, pages, kvHead, length)))
	})
	for i := range out.rows() {
		head := kvHead*group + i%group
		store(op.Out.At(lo+i/group).Slice(head*dim, (head+1)*dim), out.row(i))
	}
}
