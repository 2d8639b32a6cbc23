package opstest

import (
	"slices"

	"github.com/shunt/shunt/ops"
)

func draftCases() []testCase {
	maxima := []int{2, 40, largest}
	cases := slices.Concat(forMaxima("Draft/resolve", maxima, testResolve), forMaxima("Draft/accept", maxima, testAccept),
		forMaxima("Draft/propose", maxima, testPropose))
	for _, s := range []attentionShape{
		{256, 1, 2, eachHead, variant{rotaryDim: 64, gated: true}},
		{128, 1, 12, allHeads, variant{fp8: true}},
		{64, 2, 2, noNorm, variant{window: 5, sinks: true}},
		{32, 2, 8, noNorm, variant{window: 300, sinks: true}},
		{512, 1, 3, eachHead, variant{}},
	} {
		cases = append(cases, forMaxima("Draft/Attention/"+s.String(), []int{8, 32}, func(r *rig, most int) { testDraftAttention(r, s, most) })...)
	}
	cases = append(cases, testCase{"Draft/Attention/many", testManyDrafts})
	for _, s := range []deltaShape{{2, 4, 128, 128, 4, true}, {1, 3, 48, 80, 2, true}, {1, 2, 16, 128, 3, true}, {1, 1, 32, 16, 8, true}} {
		cases = append(cases, forMaxima("Draft/GatedDelta/"+s.String(), []int{2, 32}, func(r *rig, most int) { testDraftDelta(r, s, most, 2) })...)
	}
	cases = append(cases, testCase{"Draft/GatedDelta/deep", func(r *rig) { testDraftDelta(r, deltaShape{1, 2, 16, 16, 4, true}, 4, 18) }})
	for _, s := range []mlaShape{{4, 32, 16, 16, 16, true, false}, {3, 512, 64, 16, 16, false, false}} {
		cases = append(cases, forMaxima("Draft/MLA/"+s.String(), []int{8}, func(r *rig, most int) { testDraftMLA(r, s, most) })...)
	}
	return cases
}

// verifying turns a batch into one that verifies drafts.
func (r *rig) verifying(b *ops.Batch) {
	b.Decodes.Max, b.TokenTableStarts = 0, r.alloc("TokenTableStarts", ops.I32, b.Positions.Len())
}

// planDrafts returns a step of short chunks. The first has a long context, and the second crosses the end of a page.
func (r *rig) planDrafts(tokens, context int) (s step) {
	for left := tokens; left > 0; {
		q := sequence{cached: 1 + r.IntN(shortContext-ops.MaxDraft), tokens: min(left, 1+r.IntN(5))}
		switch len(s.sequences) {
		case 0:
			q.cached, q.tokens = context, min(max(left/2, 2), left, 1+ops.MaxDraft)
		case 1:
			q.cached = ops.PageSize - 1
		}
		s.sequences, left = append(s.sequences, q), left-q.tokens
	}
	return s
}

func testDraftAttention(r *rig, shape attentionShape, most int) {
	op := r.attention(shape, r.count(most), r.alloc("QKV", ops.BF16, capacity(most), shape.width()), false)
	r.verifying(&op.Batch)
	p := r.record(op)
	for _, run := range replays(most) {
		s := r.planDrafts(run.live, 510)
		r.stage(op, s)
		r.activations(op.QKV, replay{live: run.live})
		r.check(s, p)
	}
}

// testManyDrafts has long contexts among more sequences than a warp has lanes.
func testManyDrafts(r *rig) {
	const most = 128
	shape := attentionShape{16, 1, 2, noNorm, variant{}}
	op := r.attention(shape, r.count(most), r.alloc("QKV", ops.BF16, capacity(most), shape.width()), false)
	r.verifying(&op.Batch)
	var s step
	for i := range most / 3 {
		s.sequences = append(s.sequences, sequence{cached: i, tokens: 3})
	}
	s.sequences[5].cached, s.sequences[37].cached = 300, 510
	p := r.record(op)
	r.stage(op, s)
	r.activations(op.QKV, replay{live: 3 * len(s.sequences)})
	r.check(s, p)
}

func testDraftMLA(r *rig, shape mlaShape, most int) {
	op := r.mla(shape, most, capacity(most), false)
	r.verifying(&op.Batch)
	p := r.record(op)
	for _, run := range replays(most) {
		s := r.planDrafts(run.live, 510)
		r.stage(asAttention(op), s)
		r.activations(op.Queries, replay{live: run.live})
		r.activations(op.Latent, replay{live: run.live})
		poison(op.Scratch)
		r.check(s, p)
	}
}

// testDraftDelta verifies drafts in some layers, and then has those take in the accepted tokens.
func testDraftDelta(r *rig, shape deltaShape, most, layers int) {
	batch := r.stateBatch(most, capacity(most), false, true)
	r.verifying(&batch)
	var all []recurrent
	var verifying, replaying []ops.Op
	for range layers {
		c := r.gatedDelta(shape, most, capacity(most), most, false)
		op := c.with(batch)[0].(ops.GatedDeltaRule)
		replayed := op
		op.AllDrafts, replayed.StateOnly = true, true
		all, verifying, replaying = append(all, c), append(verifying, op), append(replaying, replayed)
	}
	verify, replay := r.record(verifying...), r.record(replaying...)
	for _, run := range replays(most) {
		s, slots := r.planDrafts(run.live, 30), all[0].seqSlots(r)
		for i := range s.sequences {
			s.sequences[i].seqSlot, s.sequences[i].drafts = slots[i], s.sequences[i].tokens
		}
		describe(batch, s, 0)
		for _, c := range all {
			for _, t := range c.states {
				r.normal(t, 1)
			}
			for _, t := range c.inputs {
				r.activations(t, run)
			}
			blank(c.out)
		}
		r.check(s, verify)

		for i := range s.sequences {
			q := &s.sequences[i]
			if q.drafts = r.IntN(q.tokens); i == 2 {
				q.cached = 0
			}
		}
		describe(batch, s, 0)
		r.check(s, replay)
	}
}

// integers fills a tensor with numbers from lo to hi-1.
func (r *rig) integers(t ops.Tensor, lo, hi int) ops.Tensor {
	return fill(t, func(int) float64 { return float64(lo + r.IntN(hi-lo)) })
}

func testResolve(r *rig, most int) {
	const slots, pages = 9, 5
	rows := capacity(most)
	op := ops.Resolve{
		Batch: r.batch(r.count(most), rows, false), Tokens: r.alloc("Tokens", ops.I32, rows), Moves: r.alloc("Moves", ops.I32, rows),
		Last: r.integers(r.alloc("Last", ops.I32, slots), 0, 1000), Accepted: r.integers(r.alloc("Accepted", ops.I32, slots), 0, ops.MaxDraft+1),
	}
	plain := op.Batch
	withTables := func() ops.Batch {
		b := plain
		b.SlotMapping, b.BlockTables = r.alloc("SlotMapping", ops.I32, rows), r.integers(r.alloc("BlockTables", ops.I32, rows+pages), 0, 1000)
		b.BlockTableStarts = r.integers(r.alloc("BlockTableStarts", ops.I32, rows), 0, rows)
		return b
	}
	op.Batch, op.WindowBatch = withTables(), plain
	if most > 2 {
		op.WindowBatch = withTables()
	}
	p := r.record(op)
	for _, run := range replays(most) {
		s := r.planDrafts(run.live, 30)
		describe(plain, s, 0)
		r.integers(op.Tokens, -slots, slots)
		r.integers(op.Moves, ops.NoMove, slots)
		r.check(s, p)
	}
}

// testAccept has so few tokens that drafts are often right.
func testAccept(r *rig, most int) {
	const vocab, tokens = 4501, 3
	rows := capacity(most)
	v := ops.Verification{
		Batch: r.stateBatch(most, rows, false, most > 2), Tokens: r.alloc("Tokens", ops.I32, rows), FirstRows: r.alloc("FirstRows", ops.I32, rows+1),
		Params: r.alloc("Params", ops.U8, rows, ops.SamplingParamsSize), Seen: r.integers(r.alloc("Seen", ops.I32, rows, vocab), 0, 5),
	}
	fork := ops.Fork{Verification: v, Rows: r.count(most), Bias: r.normal(r.alloc("Bias", ops.F32, rows, vocab), 1)}
	accept := ops.Accept{
		Verification: v, Sampled: r.alloc("Sampled", ops.U8, rows, ops.SampledSize), Last: r.alloc("Last", ops.I32, rows), Accepted: r.alloc("Accepted", ops.I32, rows),
	}
	if most > 2 {
		accept.Next = r.alloc("Next", ops.I32, rows)
	}
	p := r.record(fork, accept)
	params, sampled := ops.Elems[ops.SamplingParams](v.Params.Host), ops.Elems[ops.Sampled](accept.Sampled.Host)
	for _, run := range replays(most) {
		s, slots, row := r.planDrafts(run.live, 30), r.Perm(rows), 0
		describe(v.Batch, s, 0)
		fill(v.Tokens, func(int) float64 { return float64(r.IntN(tokens) * (vocab / tokens)) })
		ints(v.FirstRows)[0] = 0
		for i, q := range s.sequences {
			for j := range q.tokens - r.IntN(2)*r.IntN(q.tokens+1) {
				params[row] = ops.SamplingParams{SequenceSlot: int32(slots[row]), Penalized: i%2 == 0, Biased: i%3 == 0}
				right := ints(v.Tokens)[int(ints(v.Batch.Starts)[i])+j+1]
				sampled[row].Token = [...]int32{ops.Broken, 0, right, right, right, right}[r.IntN(6)]
				row++
			}
			ints(v.FirstRows)[i+1] = int32(row)
		}
		setLive(fork.Rows, row)
		r.check(s, p)
	}
}

func testPropose(r *rig, most int) {
	const slots = 9
	rows := capacity(most)
	op := ops.Propose{
		Rows: r.count(most), Moves: r.integers(r.alloc("Moves", ops.I32, rows), ops.NoMove, slots),
		Accepted:  r.integers(r.alloc("Accepted", ops.I32, slots), 0, ops.MaxDraft+1),
		Positions: r.integers(r.alloc("Positions", ops.I32, rows), 0, 1<<20), Params: r.integers(r.alloc("Params", ops.U8, rows, ops.SamplingParamsSize), 0, 2),
	}
	if most > 2 {
		op.Pick = r.integers(r.alloc("Pick", ops.I32, rows), 0, rows)
	}
	p := r.record(op)
	for _, run := range replays(most) {
		setLive(op.Rows, run.live)
		r.check(run, p)
	}
}
