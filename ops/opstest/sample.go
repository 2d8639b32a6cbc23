package opstest

import (
	"fmt"
	"math"
	"slices"

	"github.com/shunt/shunt/ops"
)

const smallVocab, largeVocab = 1003, 151_936

func sampleCases() []testCase {
	cases := forMaxima("Sample/vocab=1003", maxima, func(r *rig, most int) { testSample(r, most, smallVocab, replays(most)) })
	cases = append(cases, forMaxima("Sample/vocab=11", []int{32}, func(r *rig, most int) { testSample(r, most, 11, replays(most)) })...)
	for _, c := range []struct {
		vocab, most int
		runs        []replay
	}{
		{largeVocab, 1, []replay{{live: 1}, {}, {live: 1}, {live: 1}}},
		{largeVocab, 16, []replay{{live: len(strategies)}}},
		{49_155, 64, []replay{{live: len(strategies)}, {1, true}}},
	} {
		name := fmt.Sprintf("Sample/vocab=%d/max=%d", c.vocab, c.most)
		cases = append(cases, testCase{name, func(r *rig) { testSample(r, c.most, c.vocab, c.runs) }})
	}
	return append(cases, testCase{"Sample/edges", testSampleEdges}, testCase{"Sample/no_masks", testSampleWithoutMasks},
		testCase{"Sample/padded", testSamplePadded})
}

// strategies are the settings of steps 3 and 4 that rows take in turn.
var strategies = []ops.SamplingParams{
	{Temperature: 0.8, TopK: 20, TopP: 0.8},
	{Temperature: 1.5, TopP: 0.4},
	{TopP: 1},
	{Temperature: 1, TopP: 1},
	{Temperature: 4, TopP: 1, TopK: 3},
	{Temperature: 2, TopP: 1, MinP: 0.3},
	{Temperature: 3, TopP: 0.5, TopK: 700, MinP: 0.05},
	{Temperature: 0.01, TopP: 0.95, TopK: math.MaxInt32},
	{Temperature: 100, TopP: 0.001},
}

// sample returns a Sample whose sequence slots hold biases, histories and masks. Biases are multiples of 1/4, and the
// penalties of randomParams as round, so that logits which tie in exact arithmetic do in float32.
func (r *rig) sample(rows ops.Count, logits ops.Tensor, seqSlots int) ops.Sample {
	n, vocab := logits.Dim(0), logits.Dim(1)
	op := ops.Sample{
		Rows: rows, Logits: logits, Params: r.zeros("Params", ops.U8, n, ops.SamplingParamsSize),
		Bias: r.alloc("Bias", ops.F32, seqSlots, vocab), Seen: r.alloc("Seen", ops.I32, seqSlots, vocab),
		Last: r.alloc("Last", ops.I32, seqSlots), Masks: r.alloc("Masks", ops.I32, seqSlots, ops.MaskWords(vocab)),
		Out: r.alloc("Sampled (column 0 is Token, 1 Logprob, 2-21 TopTokens)", ops.I32, n, ops.SampledSize/4).View(0, ops.U8, n, ops.SampledSize),
	}
	bias, seen := floats(op.Bias), ints(op.Seen)
	for i := range bias {
		bits := r.Uint32()
		bias[i], seen[i] = float32(bits&15)/4-2, max(0, int32(bits>>4&15)-8)
	}
	fill(op.Masks, func(int) float64 { return float64(int32(r.Uint32()) | 1) })
	return op
}

func params(op ops.Sample) []ops.SamplingParams { return ops.Elems[ops.SamplingParams](op.Params.Host) }

func (r *rig) randomParams(strategy, seqSlot, vocab int) ops.SamplingParams {
	d := strategies[strategy%len(strategies)]
	d.Key, d.SequenceSlot, d.Forced = r.Uint64(), int32(seqSlot), -1
	d.Top = int32(min(vocab, [...]int{-1, -1, 0, 3, ops.MaxTopLogprobs}[r.IntN(5)]))
	d.Repetition, d.Presence, d.Frequency = [...]float32{2, 0.5, 1}[r.IntN(3)], 0.75, [...]float32{0.25, -0.5}[r.IntN(2)]
	d.Penalized, d.Biased, d.Masked = r.IntN(2) == 0, r.IntN(2) == 0, r.IntN(2) == 0
	return d
}

func testSample(r *rig, most, vocab int, runs []replay) {
	seqSlots := 2
	for _, run := range runs {
		seqSlots = max(seqSlots, run.live+1)
	}
	op := r.sample(r.count(most), r.alloc("Logits", ops.F32, most+1, vocab), seqSlots)
	p := r.record(op)
	strategy := 0
	for _, run := range runs {
		setLive(op.Rows, run.live)
		poison(op.Logits)
		for t, seqSlot := range r.Perm(seqSlots)[:run.live] {
			// Logits lie on a grid, coarse enough for many ties or fine enough for few. In some rows all are negative.
			grid, mean := [...]float64{2, 0x1p16}[r.IntN(2)], [...]float64{0, 0, -20}[r.IntN(3)]
			fill(op.Logits.At(t), func(int) float64 { return math.Round((mean+2*r.NormFloat64())*grid) / grid })
			if run.outliers && t%4 == 0 {
				floats(op.Logits.At(t))[r.IntN(vocab)] = outlier
			}
			d := r.randomParams(strategy, seqSlot, vocab)
			if strategy++; t > len(strategies) && r.IntN(8) == 0 {
				d.Forced, d.SequenceSlot = int32(r.IntN(vocab)), params(op)[0].SequenceSlot
			}
			params(op)[t] = d
		}
		blank(op.Out)
		r.check(run, p)
	}
}

func testSampleWithoutMasks(r *rig) {
	op := r.sample(r.count(8), r.normal(r.alloc("Logits", ops.F32, 8, smallVocab), 2), 8)
	op.Masks = ops.Tensor{}
	for t := range params(op) {
		params(op)[t] = r.randomParams(t, t, smallVocab)
		params(op)[t].Masked, params(op)[t].Repetition = false, 1.3
	}
	setLive(op.Rows, 8)
	r.check("live=8", r.record(op))
}

// testSamplePadded fills the columns past Vocab with values that would break a row, or win it.
func testSamplePadded(r *rig) {
	const vocab = smallVocab - 70 // so that a mask has words to spare
	rows := 2 * len(strategies)
	op := r.sample(r.count(rows), r.alloc("Logits", ops.F32, rows, smallVocab), rows)
	op.Vocab = vocab
	p := r.record(op)
	setLive(op.Rows, rows)
	for _, padding := range []float32{nan32, outlier} {
		r.normal(op.Logits, 2)
		for t := range rows {
			params(op)[t] = r.randomParams(t, t, vocab)
			setAll(floats(op.Logits.At(t))[vocab:], padding)
		}
		blank(op.Out, op.Last)
		r.check(fmt.Sprint("padded with ", padding), p)
		for t, out := range ops.Elems[ops.Sampled](op.Out.Host) {
			if out.Token < 0 || out.Token >= vocab {
				r.failf("Sample: row %d gave token %d of %d", t, out.Token, vocab)
			}
		}
	}
}

// sampleRow is a row to alter, with its sequence slot's state.
type sampleRow struct {
	*ops.SamplingParams
	logits, bias []float32
	mask         []int32
}

var (
	nan32 = float32(math.NaN())
	inf32 = float32(math.Inf(1))
)

func setAll[T any](s []T, v T) {
	for i := range s {
		s[i] = v
	}
}

var sampleEdges = []struct {
	name  string
	alter func(sampleRow)
}{
	{"a NaN", func(s sampleRow) { s.logits[smallVocab-1] = nan32 }},
	{"a masked NaN", func(s sampleRow) { s.logits[1], s.mask[0], s.Masked = nan32, 1, true }},
	{"+Inf", func(s sampleRow) { s.logits[500] = inf32 }},
	{"all -Inf", func(s sampleRow) { setAll(s.logits, -inf32) }},
	{"all but five -Inf", func(s sampleRow) { setAll(s.logits[:smallVocab-5], -inf32); s.Masked, s.Top = false, 5 }},
	{"all equal", func(s sampleRow) { setAll(s.logits, 3); s.Biased, s.Penalized = false, false }},
	{"zeros of both signs", func(s sampleRow) {
		clear(s.logits)
		setAll(s.logits[:400], -1/inf32)
		s.Biased, s.Penalized = false, false
	}},
	{"a bias of -Inf", func(s sampleRow) { setAll(s.bias[3:], -inf32); s.Biased = true }},
	{"an empty mask", func(s sampleRow) { clear(s.mask); s.Masked = true }},
	{"a mask of the last token", func(s sampleRow) { clear(s.mask); s.mask[len(s.mask)-1], s.Masked = -1<<((smallVocab-1)%32), true }},
	{"a mask of bit 31", func(s sampleRow) { clear(s.mask); s.mask[7], s.Masked = math.MinInt32, true }},
	{"a mask past the vocabulary", func(s sampleRow) { clear(s.mask); s.mask[len(s.mask)-1], s.Masked = -1<<(smallVocab%32), true }},
	{"TopK 1", func(s sampleRow) { s.TopK = 1 }},
	{"MinP 1", func(s sampleRow) { s.MinP = 1 }},
	{"a forced token", func(s sampleRow) { s.Forced, s.Top = smallVocab-1, max(s.Top, 0) }},
	{"a forced token of -Inf", func(s sampleRow) { s.Forced, s.logits[0], s.Top = 0, -inf32, 0 }},
	{"a forced token and a NaN", func(s sampleRow) { s.Forced, s.logits[9] = 4, nan32 }},
}

// testSampleEdges tries each edge under every strategy.
func testSampleEdges(r *rig) {
	rows := len(strategies)
	op := r.sample(r.count(16), r.alloc("Logits", ops.F32, 17, smallVocab), rows)
	p := r.record(op)
	setLive(op.Rows, rows)
	bias, masks := clone(op.Bias), clone(op.Masks)
	for _, edge := range sampleEdges {
		copy(op.Bias.Host, bias.Host)
		copy(op.Masks.Host, masks.Host)
		r.normal(op.Logits, 2)
		for t := range rows {
			params(op)[t] = r.randomParams(t, t, smallVocab)
			edge.alter(sampleRow{&params(op)[t], floats(op.Logits.At(t)), floats(op.Bias.At(t)), ints(op.Masks.At(t))})
		}
		blank(op.Out, op.Last)
		r.check(edge.name, p)
	}
}

func (r *rig) verifySample(op ops.Sample) {
	rows, vocab := live(op.Rows), op.Tokens()
	explained := false
	for t, d := range params(op)[:rows] {
		out, logits := op.Out.At(t), op.Logits.At(t)
		got, want := ops.Elems[ops.Sampled](r.got(out).Host)[0], sampleOne(op, d, logits)
		valid := got.Token >= 0 && int(got.Token) < vocab
		if got.Token != want.Token && valid && want.Token != ops.Broken && closeCall(op, d, logits, got.Token) {
			given := d
			given.Forced = got.Token
			want = sampleOne(op, given, logits)
		}
		if got.Token != want.Token && !explained {
			explained = true
			r.failf("Sample: row %d sampled %d, want %d; %+v", t, got.Token, want.Token, d)
		}
		r.expect(out.View(0, ops.I32, 1), estimate{[]float64{float64(want.Token)}, []float64{0}})
		if got.Token == want.Token && want.Token != ops.Broken {
			r.verifyLogprobs(out, want, int(d.Top), logits.Slice(0, vocab))
		}
		r.adopt(out)

		// The sequence slot follows the back end's own token, so that a wrong one is reported once.
		if d.Forced < 0 {
			ints(op.Last)[d.SequenceSlot] = max(got.Token, 0)
			if d.Penalized && valid {
				ints(op.Seen.At(int(d.SequenceSlot)))[got.Token] += 2
			}
		}
	}
	r.adopt(op.Logits.Slice(0, rows))
}

// sampleOne returns the reference's outcome for one row, and changes no sequence slot.
func sampleOne(op ops.Sample, d ops.SamplingParams, logits ops.Tensor) ops.Sampled {
	seqSlot := func(t ops.Tensor) ops.Tensor { return t.Slice(int(d.SequenceSlot), int(d.SequenceSlot)+1) }
	one := ops.Sample{
		Rows: fixed(1), Logits: logits.View(0, ops.F32, 1, logits.Len()), Vocab: op.Vocab, Params: temporary(ops.U8, 1, ops.SamplingParamsSize),
		Bias: seqSlot(op.Bias), Seen: clone(seqSlot(op.Seen)), Last: temporary(ops.I32, 1), Out: temporary(ops.U8, 1, ops.SampledSize),
	}
	if d.Masked {
		one.Masks = seqSlot(op.Masks)
	}
	d.SequenceSlot = 0
	params(one)[0] = d
	consult(one)
	return ops.Elems[ops.Sampled](one.Out.Host)[0]
}

// closeCall reports whether the reference samples the token too, once the token's score and the limits of step 4
// move by what float32 can lose.
func closeCall(op ops.Sample, d ops.SamplingParams, logits ops.Tensor, token int32) bool {
	if d.Temperature == 0 || d.Forced >= 0 {
		return false
	}
	const gumbel = 23 // the most that it adds
	d.Top = -1
	raised := clone(logits)
	logit := &floats(raised)[token]
	*logit += 8 * ulp * (max(*logit, -*logit) + gumbel*d.Temperature)
	for _, factor := range []float64{1, 1 - softmaxError(logits.Len()), 1 + softmaxError(logits.Len())} {
		moved := d
		if d.TopP < 1 {
			moved.TopP *= float32(factor)
		}
		if sampleOne(op, moved, raised).Token == token {
			return true
		}
	}
	return false
}

// softmaxError bounds the relative error of a sum of exponentials over a vocabulary, taken in eight lanes or more.
func softmaxError(vocab int) float64 { return sumError(vocab/8) + expError(16) }

func (r *rig) verifyLogprobs(out ops.Tensor, want ops.Sampled, top int, logits ops.Tensor) {
	const logprob, topTokens, topLogprobs = 4, 8, 8 + 4*ops.MaxTopLogprobs // offsets in a Sampled
	wanted := ops.Tensor{DType: ops.U8, Shape: []int{ops.SampledSize}, Host: ops.Bytes([]ops.Sampled{want})}
	peak := math.Abs(float64(slices.Max(floats(logits))))
	expect := func(offset, n int) {
		e := around(wanted.View(offset, ops.F32, n))
		for i, v := range e.want {
			if top >= 0 && !math.IsInf(v, 0) {
				e.slack[i] = softmaxError(logits.Len()) + 4*ulp*(peak+math.Abs(v))
			}
		}
		r.expect(out.View(offset, ops.F32, n), e)
	}
	expect(logprob, 1)
	if top > 0 {
		r.expectBits(out.View(topTokens, ops.I32, top), wanted.View(topTokens, ops.I32, top))
		expect(topLogprobs, top)
	}
}
