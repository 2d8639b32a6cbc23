package opstest

import (
	"fmt"
	"math"

	"github.com/shunt/shunt/ops"
)

// qkNorm says how queries and keys are normalised.
type qkNorm string

const (
	noNorm   qkNorm = "none"
	eachHead qkNorm = "each"
	allHeads qkNorm = "all"
)

type attentionShape struct {
	dim, kvHeads, group int
	norm                qkNorm
}

func (s attentionShape) String() string {
	return fmt.Sprintf("dim=%d_kv=%d_group=%d_norm=%s", s.dim, s.kvHeads, s.group, s.norm)
}

func (s attentionShape) heads() int { return s.kvHeads * s.group }

// width returns that of QKV.
func (s attentionShape) width() int { return (s.heads() + 2*s.kvHeads) * s.dim }

var attentionShapes = []struct {
	attentionShape
	maxima []int
}{
	{attentionShape{64, 2, 2, noNorm}, maxima},
	{attentionShape{128, 1, 8, eachHead}, []int{1, 8, 32, 128}},
	{attentionShape{16, 2, 3, allHeads}, []int{2, 16, 64, largest}},
	{attentionShape{128, 2, 1, allHeads}, []int{1, 64, largest}},
	{attentionShape{256, 1, 2, eachHead}, []int{2, 64}},
	{attentionShape{80, 1, 3, noNorm}, []int{32}},
}

const (
	longestContext = 3000
	// cacheTokens holds the longest context and a few middling ones, beside the short contexts of other sequences.
	cacheTokens  = longestContext + 1500
	shortContext = 3 * ops.PageSize
)

func attentionCases() []testCase {
	var cases []testCase
	for _, s := range attentionShapes {
		cases = append(cases, forMaxima("Attention/"+s.String(), s.maxima, func(r *rig, most int) {
			testAttention(r, s.attentionShape, most, false)
		})...)
		// A model records its decode steps with no room for chunks.
		cases = append(cases, forMaxima("Attention/"+s.String()+"/decode", s.maxima[:len(s.maxima)*7/8], func(r *rig, most int) {
			testAttention(r, s.attentionShape, most, true)
		})...)
	}
	return cases
}

// sequence is one sequence's part in a step.
type sequence struct {
	cached, tokens int // the positions already in the cache, and those that the step brings
	pages          []int32
}

func (s sequence) slot(position int) int {
	return int(s.pages[position/ops.PageSize])*ops.PageSize + position%ops.PageSize
}

// step lists sequences, of which the first are decodes.
type step struct {
	decodes   int
	sequences []sequence
}

func (s step) tokens() (n int) {
	for _, q := range s.sequences {
		n += q.tokens
	}
	return n
}

func (s step) String() string {
	text := fmt.Sprintf("%d decodes, %d chunks (cached+new:", s.decodes, len(s.sequences)-s.decodes)
	for i, q := range s.sequences {
		if i < 3 || i >= s.decodes && i < s.decodes+4 {
			text += fmt.Sprintf(" %d+%d", q.cached, q.tokens)
		} else if i == 3 || i == s.decodes+4 {
			text += " …"
		}
	}
	return text + ")"
}

// attention returns an Attention with a new batch and cache.
func (r *rig) attention(s attentionShape, tokens ops.Count, qkv ops.Tensor, decodeOnly bool) ops.Attention {
	rows, chunks := qkv.Dim(0), tokens.Max
	if decodeOnly {
		chunks = 0
	}
	pages := (cacheTokens + tokens.Max*(shortContext+ops.PageSize)) / ops.PageSize
	op := ops.Attention{
		Batch: ops.Batch{
			Tokens: tokens, Decodes: r.count(tokens.Max), Chunks: r.count(chunks),
			Positions: r.alloc("Positions", ops.I32, rows), CacheSlots: r.alloc("CacheSlots", ops.I32, rows),
			Starts: r.alloc("Starts", ops.I32, rows+1), PageStarts: r.alloc("PageStarts", ops.I32, rows),
			Pages: r.alloc("Pages", ops.I32, pages+rows),
		},
		QKV: qkv, Heads: s.heads(), Eps: 1e-3, Scale: float32(2 / math.Sqrt(float64(s.dim))),
		Rotary: r.alloc("Rotary", ops.F32, longestContext, s.dim),
		Keys:   r.alloc("Keys", ops.BF16, pages, s.kvHeads, ops.PageSize, s.dim),
		Values: r.alloc("Values", ops.BF16, pages, s.kvHeads, ops.PageSize, s.dim),
		Out:    r.alloc("attention's Out", ops.BF16, rows, s.heads()*s.dim),
	}
	switch s.norm {
	case eachHead:
		op.QNorm, op.KNorm = r.gains("QNorm", s.dim), r.gains("KNorm", s.dim)
	case allHeads:
		op.QNorm, op.KNorm = r.gains("QNorm", s.heads()*s.dim), r.gains("KNorm", s.kvHeads*s.dim)
	case noNorm:
	}
	table, half := floats(op.Rotary), s.dim/2
	for i := range half {
		sin, cos := math.Sincos(math.Pow(100, -float64(i)/float64(half)))
		for position, turn := 0, complex(1, 0); position < longestContext; position++ {
			table[position*s.dim+i], table[position*s.dim+half+i] = float32(real(turn)), float32(imag(turn))
			turn *= complex(cos, sin)
		}
	}
	return op
}

// placePages fills the cache with NaN, and gives each sequence shuffled pages. Page 1, which is what blank
// entries of the batch name, stays unused.
func (r *rig) placePages(op ops.Attention, sequences []sequence) {
	poison(op.Keys, op.Values)
	free := r.Perm(op.Keys.Dim(0) - 1)
	for i := range sequences {
		s := &sequences[i]
		s.pages = make([]int32, (s.cached+s.tokens+ops.PageSize-1)/ops.PageSize)
		for j := range s.pages {
			s.pages[j], free = int32(free[0]+min(free[0], 1)), free[1:]
		}
	}
}

// cacheRow returns one head's key or value in a cache slot.
func cacheRow(cache ops.Tensor, slot, head int) ops.Tensor {
	dim := cache.Dim(3)
	at := (slot/ops.PageSize*cache.Dim(1)+head)*ops.PageSize + slot%ops.PageSize
	return cache.View(at*dim*cache.DType.Size(), cache.DType, dim)
}

// fillHistory writes a sequence's cached positions with noise from a seed.
func fillHistory(op ops.Attention, s sequence, seed uint64) {
	var n uint64
	for position := range s.cached {
		for h := range op.KVHeads() {
			for _, cache := range []ops.Tensor{op.Keys, op.Values} {
				channels := ops.Elems[ops.BFloat16](cacheRow(cache, s.slot(position), h).Host)
				for c := range channels {
					channels[c], n = ops.ToBF16(ops.Noise(seed, n)), n+1
				}
			}
		}
	}
}

// describe writes a step into a batch.
func describe(b ops.Batch, s step) {
	blank(b.Positions, b.CacheSlots, b.Starts, b.PageStarts, b.Pages)
	token, page := 0, 0
	for i, q := range s.sequences {
		ints(b.Starts)[i], ints(b.PageStarts)[i] = int32(token), int32(page)
		page += copy(ints(b.Pages)[page:], q.pages) + i%2
		for position := q.cached; position < q.cached+q.tokens; position++ {
			ints(b.Positions)[token], ints(b.CacheSlots)[token] = int32(position), int32(q.slot(position))
			token++
		}
	}
	ints(b.Starts)[len(s.sequences)] = int32(token)
	setLive(b.Tokens, token)
	setLive(b.Decodes, s.decodes)
	setLive(b.Chunks, len(s.sequences)-s.decodes)
}

// plan returns a step of some tokens: decodes, then chunks. The first sequence's context has the given
// length, the next ones' end around the edges of pages and blocks, and the others' are short.
func (r *rig) plan(tokens, decodes, context int) step {
	s := step{decodes: decodes}
	edges := []int{511, 0, 256, 15, 16, 127, 64}
	for left := tokens; left > 0; {
		q, i := sequence{cached: r.IntN(shortContext), tokens: 1}, len(s.sequences)
		if chunk := i - decodes; chunk >= 0 && chunk != 1 { // the second chunk has one token
			q.tokens = left - r.IntN(left/2+1)
		}
		if i == 0 {
			q.tokens = min(q.tokens, max(1, 60_000/context)) // bounds the reference's work
			q.cached = max(0, context-q.tokens)
		} else if i <= len(edges) && q.tokens < 64 {
			q.cached = edges[i-1]
		}
		s.sequences = append(s.sequences, q)
		left -= q.tokens
	}
	return s
}

// stage puts a step and its sequences' histories in place.
func (r *rig) stage(op ops.Attention, s step) {
	r.placePages(op, s.sequences)
	for _, q := range s.sequences {
		fillHistory(op, q, r.Uint64())
	}
	describe(op.Batch, s)
	blank(op.Out)
}

func testAttention(r *rig, shape attentionShape, most int, decodeOnly bool) {
	op := r.attention(shape, r.count(most), r.alloc("QKV", ops.BF16, capacity(most), shape.width()), decodeOnly)
	p := r.record(op)
	some := max(1, most*5/8-1)
	type run struct {
		step
		alter func(ops.Attention, step)
		note  string
	}
	runs := []run{
		{r.plan(some, (some+2)/3, 1025), withOutliers, " with outliers"},
		{step: step{}},
		{step: step{sequences: []sequence{{tokens: most}}}},
		{r.plan(min(most, 7), 0, longestContext-r.IntN(40)), census, " as a census"},
		{step: r.plan(some, 0, 333)},
	}
	if decodeOnly {
		runs = []run{
			{r.plan(some, some, 700), withOutliers, " with outliers"},
			{step: step{}},
			{step: r.plan(most, most, 2049)},
			{r.plan(min(most, 3), min(most, 3), longestContext), census, " as a census"},
			{step: r.plan(1, 1, 1)},
		}
	}
	for _, run := range runs {
		r.stage(op, run.step)
		r.activations(op.QKV, replay{live: run.tokens()})
		if run.alter != nil {
			run.alter(op, run.step)
		}
		r.check(run.String()+run.note, p)
	}
}

// eachValue calls f with every value of a step's sequences, cached or new.
func eachValue(op ops.Attention, s step, f func(position int, value ops.Tensor)) {
	dim, token := op.HeadDim(), 0
	for _, q := range s.sequences {
		for position := range q.cached + q.tokens {
			for h := range op.KVHeads() {
				if position < q.cached {
					f(position, cacheRow(op.Values, q.slot(position), h))
				} else {
					first := (op.Heads + op.KVHeads() + h) * dim
					f(position, op.QKV.At(token+position-q.cached).Slice(first, first+dim))
				}
			}
		}
		token += q.tokens
	}
}

// withOutliers enlarges a channel of all values, and one of the first query head, whose scores then overflow exp.
func withOutliers(op ops.Attention, s step) {
	enlarge := func(t ops.Tensor) {
		channel := &ops.Elems[ops.BFloat16](t.Host)[5]
		*channel = ops.ToBF16(outlier * channel.Float32())
	}
	eachValue(op, s, func(_ int, value ops.Tensor) { enlarge(value) })
	for t := range s.tokens() {
		enlarge(op.QKV.At(t))
	}
}

// census makes all scores equal, and gives each position a channel that few others share. One position left out
// or counted twice, which noise would hide among thousands, then moves that channel by percents.
func census(op ops.Attention, s step) {
	eachValue(op, s, func(position int, value ops.Tensor) {
		clear(value.Host)
		ops.Elems[ops.BFloat16](value.Host)[position%op.HeadDim()] = ops.ToBF16(1)
	})
	for t := range s.tokens() {
		clear(op.QKV.At(t).Slice(0, op.Heads*op.HeadDim()).Host)
	}
}
