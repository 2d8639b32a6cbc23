package cpu

import (
	"fmt"
	"math"

	"github.com/shunt/shunt/cpu/internal/kernel"
	"github.com/shunt/shunt/ops"
	"github.com/shunt/shunt/ops/host"
)

const (
	// keyBlock is the number of positions between updates of a query's running softmax. Blocks start at its
	// multiples, so the arithmetic is the same however a token arrived.
	keyBlock = 16 * ops.PageSize
	// spanQueries is the most queries that share one reading of the cache.
	spanQueries = 8 * kernel.TileRows
)

// attention is an ops.Attention bound to its back end. As a job, its units are a span and a key-value head.
type attention struct {
	ops.Attention
	*Backend
	keys, values        []uint16
	kvHeads, group, dim int
	width               int // of a row of QKV
}

// querySpan is consecutive queries of one sequence, for any one key-value head. Query q is that of token
// q / group, and of member q % group of the heads that share the key-value head.
type querySpan struct{ sequence, first, count int }

func (b *Backend) attention(op ops.Attention) (func(), error) {
	a := &attention{
		Attention: op, Backend: b, keys: bf16s(op.Keys), values: bf16s(op.Values),
		kvHeads: op.KVHeads(), dim: op.HeadDim(), width: op.QKV.Dim(1),
	}
	if a.dim%kernel.MaxLanes != 0 || op.Heads%a.kvHeads != 0 {
		return nil, fmt.Errorf("attention has %d heads of size %d over %d key-value heads: "+
			"the size must be a multiple of 16, and the heads of the key-value heads", op.Heads, a.dim, a.kvHeads)
	}
	a.group = op.Heads / a.kvHeads
	prepare := b.eachRow(op.Batch.Tokens, a.width, a.prepare)
	return func() {
		prepare()
		a.plan()
		b.pool.deal(a, len(b.queries)*a.kvHeads)
	}, nil
}

// prepare normalises and rotates a token's queries in place, and puts its keys and values in the cache.
func (a *attention) prepare(w *worker, t int) {
	qkv, queries := rowOf(bf16s(a.QKV), t, a.width), a.Heads*a.dim
	x := w.a.take(queries + a.kvHeads*a.dim)
	w.Widen(x, qkv[:len(x)])
	if a.QNorm.Present() {
		w.normalize(x[:queries], f32s(a.QNorm), a.Eps)
		w.normalize(x[queries:], f32s(a.KNorm), a.Eps)
	}
	angles, half := rowOf(f32s(a.Rotary), int(i32s(a.Batch.Positions)[t]), a.dim), a.dim/2
	for h := range a.Heads + a.kvHeads {
		head := rowOf(x, h, a.dim)
		w.Rotate(head[:half], head[half:], angles[:half], angles[half:])
	}
	w.Narrow(qkv, x[:queries])

	slot := int(i32s(a.Batch.CacheSlots)[t])
	for h := range a.kvHeads {
		at := (slot/ops.PageSize*a.kvHeads+h)*ops.PageSize + slot%ops.PageSize
		w.Narrow(rowOf(a.keys, at, a.dim), rowOf(x, a.Heads+h, a.dim))
		copy(rowOf(a.values, at, a.dim), rowOf(qkv, a.Heads+a.kvHeads+h, a.dim))
	}
}

// plan cuts the step's queries into spans, small ones if threads would otherwise be idle.
func (a *attention) plan() {
	size := max(1, min(spanQueries, host.Live(a.Batch.Tokens)*a.Heads/len(a.pool.workers)))
	decodes, starts := host.Live(a.Batch.Decodes), i32s(a.Batch.Starts)
	a.queries = a.queries[:0]
	for s := range decodes + host.Live(a.Batch.Chunks) {
		lo, hi := s, s+1
		if s >= decodes {
			lo, hi = int(starts[s]), int(starts[s+1])
		}
		// The last tokens see the most, and long work should start first.
		for end := hi * a.group; end > lo*a.group; end -= size {
			first := max(end-size, lo*a.group)
			a.queries = append(a.queries, querySpan{s, first, end - first})
		}
	}
}

func (a *attention) run(w *worker, lo, hi int) {
	for unit := lo; unit < hi; unit++ {
		a.attend(w, a.queries[unit%len(a.queries)], unit/len(a.queries))
	}
}

// softmax is a query's progress through the keys.
type softmax struct {
	length    int     // positions that the query sees
	most, sum float32 // the largest score so far, and the sum of the weights relative to it
}

// attend computes the outputs of a span of queries.
func (a *attention) attend(w *worker, span querySpan, kvHead int) {
	locate := func(i int) (token, head int) {
		return (span.first + i) / a.group, kvHead*a.group + (span.first+i)%a.group
	}
	var states [spanQueries]softmax
	packedLen := w.PackedLen(a.dim)
	packed, sums := w.a.take(span.count*packedLen), w.b.take(span.count*a.dim)
	clear(sums)
	for first, n := range tiles(span.count) {
		for i := range n {
			token, head := locate(first + i)
			w.Pack(packed[first*packedLen:], i, n, bf16s(a.QKV)[token*a.width+head*a.dim:][:a.dim])
			states[first+i] = softmax{length: int(i32s(a.Batch.Positions)[token]) + 1, most: minusInf}
		}
	}

	table := i32s(a.Batch.Pages)[i32s(a.Batch.PageStarts)[span.sequence]:]
	for start := 0; start < states[span.count-1].length; start += keyBlock {
		keys := cacheBlock{a, table[start/ops.PageSize:], kvHead, start}
		for first, n := range tiles(span.count) {
			keys.absorb(w, states[first:first+n], packed[first*packedLen:], sums[first*a.dim:])
		}
	}

	for i := range span.count {
		token, head := locate(i)
		y := rowOf(sums, i, a.dim)
		w.Scale(y, 1/states[i].sum)
		w.Narrow(rowOf(bf16s(a.Out), token*a.Heads+head, a.dim), y)
	}
}

// cacheBlock is up to keyBlock positions of one head of one sequence.
type cacheBlock struct {
	*attention
	pages  []int32
	kvHead int
	start  int // the first position
}

// from returns keys or values from the block's position i on.
func (c *cacheBlock) from(cache []uint16, i int) []uint16 {
	return cache[((int(c.pages[i/ops.PageSize])*c.kvHeads+c.kvHead)*ops.PageSize+i%ops.PageSize)*c.dim:]
}

func (c *cacheBlock) visible(s softmax) int { return min(s.length-c.start, keyBlock) }

// absorb adds the block's weighted values to the sums of a tile of queries, whose lengths do not fall.
func (c *cacheBlock) absorb(w *worker, states []softmax, packed, sums []float32) {
	rows := len(states)
	scores := w.c.take(rows * keyBlock)
	c.score(w, scores, packed, rows, c.visible(states[rows-1]))
	for r := range states {
		if n := c.visible(states[r]); n > 0 {
			states[r].update(w, rowOf(scores, r, keyBlock), n, c.Scale, rowOf(sums, r, c.dim))
		}
	}
	// A query leaves the tile at its last position: even with a weight of zero, a later value could be NaN.
	for r, i := 0, 0; r < rows; r++ {
		for end := c.visible(states[r]); i < end; {
			n := min(end-i, ops.PageSize-i%ops.PageSize)
			next := c.from(c.values, min(i+n, end-1))
			w.Blend(sums[r*c.dim:], rows-r, c.dim, scores[r*keyBlock+i:], keyBlock, c.from(c.values, i), n, next)
			i += n
		}
	}
}

// score multiplies a tile of queries by the block's first n keys, and by the rest of their last page.
func (c *cacheBlock) score(w *worker, scores, packed []float32, rows, n int) {
	clear(scores)
	for i := 0; i < n; i += ops.PageSize {
		next := c.from(c.values, 0)
		if i+ops.PageSize < n {
			next = c.from(c.keys, i+ops.PageSize)
		}
		ahead := kernel.Prefetch(next, 1)
		w.Product(scores[i:], keyBlock, packed, rows, c.from(c.keys, i), c.dim, ops.PageSize, c.dim, &ahead)
	}
}

// update turns a block's first n scores into weights, and rescales what earlier blocks gave to match them.
func (s *softmax) update(w *worker, scores []float32, n int, scale float32, sums []float32) {
	scores = scores[:roundUp(n, kernel.MaxLanes)]
	for i := n; i < len(scores); i++ {
		scores[i] = minusInf
	}
	if most := w.Max(scores); most > s.most {
		if s.sum != 0 {
			shrink := float32(math.Exp(float64((s.most - most) * scale)))
			w.Scale(sums, shrink)
			s.sum *= shrink
		}
		s.most = most
	}
	s.sum += w.Exp(scores, scores, s.most, scale)
}
