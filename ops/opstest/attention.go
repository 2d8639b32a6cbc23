package opstest

import (
	"cmp"
	"fmt"
	"math"
	"slices"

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
	variant
}

// variant is how an Attention departs from the plainest.
type variant struct {
	rotaryDim, window int // 0 for all channels, and for all positions
	gated, sinks, fp8 bool

	normValues, keysAsValues, bidirectional bool
}

func (s attentionShape) String() string {
	return fmt.Sprintf("dim=%d_kv=%d_group=%d_norm=%s", s.dim, s.kvHeads, s.group, s.norm) +
		when(s.rotaryDim > 0, fmt.Sprint("_rotary=", s.rotaryDim)) + when(s.window > 0, fmt.Sprint("_window=", s.window)) +
		when(s.gated, "_gated") + when(s.sinks, "_sinks") + when(s.fp8, "_fp8") +
		when(s.normValues, "_normvalues") + when(s.keysAsValues, "_keysasvalues") + when(s.bidirectional, "_bidirectional")
}

func (s attentionShape) heads() int { return s.kvHeads * s.group }

// width returns that of QKV.
func (s attentionShape) width() int {
	heads := s.heads() + s.kvHeads
	if !s.keysAsValues {
		heads += s.kvHeads
	}
	if s.gated {
		heads += s.heads()
	}
	return heads * s.dim
}

var attentionShapes = []struct {
	attentionShape
	maxima []int
}{
	{attentionShape{64, 2, 2, noNorm, variant{}}, maxima},
	{attentionShape{128, 1, 8, eachHead, variant{}}, []int{1, 8, 32, 128}},
	{attentionShape{16, 2, 3, allHeads, variant{}}, []int{2, 16, 64, largest}},
	{attentionShape{128, 2, 1, allHeads, variant{}}, []int{1, 64, largest}},
	{attentionShape{256, 1, 2, eachHead, variant{}}, []int{2, 64}},
	{attentionShape{80, 1, 3, noNorm, variant{}}, []int{32}},
}

var variantShapes = []struct {
	prefix string
	attentionShape
	maxima []int
}{
	{"", attentionShape{16, 2, 3, noNorm, variant{window: 5, sinks: true}}, []int{2, 64}},
	{"", attentionShape{64, 1, 4, allHeads, variant{rotaryDim: 32, window: 600}}, []int{8, largest}},
	{"", attentionShape{64, 1, 2, noNorm, variant{window: 1200, sinks: true}}, []int{4}},
	{"", attentionShape{64, 2, 2, noNorm, variant{window: 128, sinks: true, fp8: true}}, []int{32, largest}},
	{"", attentionShape{128, 1, 12, eachHead, variant{rotaryDim: 64, fp8: true}}, []int{1, 32}},
	{"", attentionShape{128, 1, 3, eachHead, variant{rotaryDim: 64}}, []int{1, 32}},
	{"", attentionShape{48, 1, 2, eachHead, variant{rotaryDim: 16, gated: true, sinks: true}}, []int{2, 128}},
	{"", attentionShape{256, 1, 2, eachHead, variant{rotaryDim: 64, gated: true, fp8: true}}, []int{8, 32}},
	{"", attentionShape{32, 2, 2, eachHead, variant{window: 40, normValues: true}}, []int{2, 32}},
	{"", attentionShape{64, 2, 2, eachHead, variant{normValues: true, keysAsValues: true, gated: true}}, []int{2, 32}},
	{"", attentionShape{128, 1, 4, eachHead, variant{bidirectional: true}}, []int{2, 40}},
	{"", attentionShape{32, 2, 2, noNorm, variant{window: 40, fp8: true, bidirectional: true}}, []int{2, 128}},
	{published, attentionShape{512, 1, 3, eachHead, variant{normValues: true, fp8: true}}, []int{2, 16}},
	{published, attentionShape{512, 2, 8, eachHead, variant{normValues: true, keysAsValues: true}}, []int{3, 20}},
	{published, attentionShape{128, 4, 8, eachHead, variant{}}, []int{4, 8}},
	{published, attentionShape{64, 8, 8, noNorm, variant{window: 128, sinks: true}}, []int{8, 32}},
	{published, attentionShape{256, 2, 8, eachHead, variant{rotaryDim: 64, gated: true}}, []int{4, 16}},
}

const (
	// sparePage is what blank entries of a batch name. No sequence has it.
	sparePage = 1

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
	for _, s := range variantShapes {
		name := "Variants/" + s.prefix + s.String()
		cases = slices.Concat(cases,
			forMaxima(name+"/decode", s.maxima[:1], func(r *rig, most int) { testAttention(r, s.attentionShape, most, true) }),
			forMaxima(name, s.maxima[1:], func(r *rig, most int) { testAttention(r, s.attentionShape, most, false) }))
	}
	return cases
}

// attention returns an Attention with a new batch and cache.
func (r *rig) attention(s attentionShape, tokens ops.Count, qkv ops.Tensor, decodeOnly bool) ops.Attention {
	rows, pages := qkv.Dim(0), cachePages(tokens.Max)
	op := ops.Attention{
		Batch: r.pagedBatch(tokens, rows, decodeOnly), QKV: qkv, Heads: s.heads(), Gated: s.gated, Window: s.window,
		NormValues: s.normValues, KeysAsValues: s.keysAsValues, Bidirectional: s.bidirectional,
		Eps: 1e-3, Scale: float32(2 / math.Sqrt(float64(s.dim))), RoPE: r.ropeTable(cmp.Or(s.rotaryDim, s.dim)),
		Keys:   r.alloc("Keys", activationType(s.fp8), pages, s.kvHeads, ops.PageSize, s.dim),
		Values: r.alloc("Values", activationType(s.fp8), pages, s.kvHeads, ops.PageSize, s.dim),
		Out:    r.alloc("attention's Out", ops.BF16, rows, s.heads()*s.dim),
	}
	if s.fp8 {
		op.KeyFactor, op.ValueFactor = 0.5, 2
	}
	switch s.norm {
	case eachHead:
		op.QNorm, op.KNorm = r.gains("QNorm", s.dim), r.gains("KNorm", s.dim)
	case allHeads:
		op.QNorm, op.KNorm = r.gains("QNorm", s.heads()*s.dim), r.gains("KNorm", s.kvHeads*s.dim)
	case noNorm:
	}
	if s.sinks { // from one that hardly counts to one that rivals the longest context
		op.Sinks = fill(r.alloc("Sinks", ops.F32, s.heads()), func(h int) float64 { return 12*(float64(h)+r.Float64())/float64(s.heads()) - 2 })
	}
	return op
}

func (r *rig) ropeTable(rotaryDim int) ops.Tensor {
	t, half := r.alloc("RoPE", ops.F32, longestContext, rotaryDim), rotaryDim/2
	for i := range half {
		sin, cos := math.Sincos(math.Pow(100, -float64(i)/float64(half)))
		for position, turn := 0, complex(1, 0); position < longestContext; position++ {
			floats(t)[position*rotaryDim+i], floats(t)[position*rotaryDim+half+i] = float32(real(turn)), float32(imag(turn))
			turn *= complex(cos, sin)
		}
	}
	return t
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
		for position := oldestSeen(q.cached, op.Window); position < q.cached+q.tokens; position++ {
			for h := range op.KVHeads() {
				if position < q.cached {
					f(position, cacheRow(op.Values, q.slot(position), h))
				} else {
					first := (op.FirstValue() + h) * dim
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
		v := values(t.Slice(5, 6))[0]
		set(t, 5, outlier*(v+math.Copysign(0.5, v))) // past FP8's largest
	}
	eachValue(op, s, func(_ int, value ops.Tensor) { enlarge(value) })
	for t := range s.tokens() {
		enlarge(op.QKV.At(t))
	}
}

// census makes all scores equal, and gives each position a channel that few others share. One position left out
// or counted twice, which noise would hide among thousands, then moves that channel by percents.
func census(op ops.Attention, s step) {
	eachValue(op, s, func(position int, value ops.Tensor) { oneHot(value, position%op.HeadDim()) })
	for t := range s.tokens() {
		clear(op.QKV.At(t).Slice(0, op.Heads*op.HeadDim()).Host)
	}
}
