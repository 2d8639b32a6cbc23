package opstest

import (
	"fmt"
	"slices"

	"github.com/shunt/shunt/ops"
)

// RunInvariant checks that a row's result has the same bits whatever else a step holds: in any batch and at any
// Count.Max, fused or alone, from any source and in any slot, and in a decode or in chunks of any size.
// It compares the back end with itself; Run shows that the results are right. Open is as for Run.
func RunInvariant[T Tester[T]](t T, open func(T) ops.Backend) {
	t.Helper()
	runGroup(t, "invariant", open, invariantCases(), true)
}

func invariantCases() []testCase {
	cases := []testCase{
		{"Norm", func(r *rig) {
			c := r.newChain(largest, 2880)
			norm := r.norm(c.rows, c.residual)
			c.add(norm, norm.Out)
			c.sameRows(r)
		}},
		{"Chain/mlp_hidden=136", func(r *rig) { r.mlpChain(largest, 136, 72).sameRows(r) }},
		{"Chain/mlp_hidden=2880", func(r *rig) { r.mlpChain(largest, 2880, 24).sameRows(r) }},
		{"Routing/chain", func(r *rig) { r.routerChain(largest).sameRows(r) }},
		{"Sample/vocab=3001", func(r *rig) { sameSamples(r, largest, 3001) }},
		{"Sample/vocab=49155", func(r *rig) { sameSamples(r, 16, 49_155) }},
	}
	for _, s := range slices.Concat(linearShapes, largeLinearShapes[1:]) {
		cases = append(cases, testCase{s.String(), func(r *rig) { sameGEMMs(r, s) }})
	}
	for _, s := range []expertsShape{raggedExperts, wholeExperts, longExperts, busyExperts} {
		cases = append(cases, testCase{"Chain/moe_" + s.String(), func(r *rig) { r.moeChain(largest, s).sameRows(r) }})
	}
	for _, s := range []expertsShape{raggedExperts, longExperts} {
		cases = append(cases, testCase{"Experts/" + s.String(), func(r *rig) { sameExperts(r, s) }})
	}
	for _, s := range attentionShapes[:5] {
		cases = append(cases, testCase{"Attention/" + s.String(), func(r *rig) { sameAttention(r, s.attentionShape, s.maxima) }})
	}
	for _, s := range variantShapes {
		if s.bidirectional {
			continue // its tokens see to the end of their chunk, so the cut is meant to matter
		}
		cases = append(cases, testCase{"Variants/" + s.prefix + s.String(), func(r *rig) { sameAttention(r, s.attentionShape, s.maxima) }})
	}
	for _, s := range slices.Concat(mlaShapes[:5], mlaShapes[6:]) {
		cases = append(cases, testCase{"MLA/" + s.prefix + s.String(), func(r *rig) { sameMLA(r, s.mlaShape, []int{2, 8, 64}) }})
	}
	for _, s := range deltaShapes {
		cases = append(cases, testCase{"GatedDelta/" + s.prefix + s.String(), func(r *rig) { sameDelta(r, s.deltaShape, []int{2, 64}) }})
	}
	for _, s := range scanShapes {
		cases = append(cases, testCase{"Scan/" + s.prefix + s.String(), func(r *rig) {
			r.scan(s.scanShape, wholeChunks, wholeChunks, chunkedSequences, false).sameInChunks(r, []int{2, 64})
		}})
	}
	return slices.Concat(cases, promptCases(), quantInvariantCases())
}

// quantInvariantCases has, for each format, a long sum, chains, and experts that move between ranks once repacked.
func quantInvariantCases() []testCase {
	var cases []testCase
	for _, s := range slices.Concat(quantLinearShapes, blockLinearShapes) {
		if s.k >= 1024 {
			cases = append(cases, testCase{quantName(s.extras, s.String()), func(r *rig) { sameGEMMs(r, s) }})
		}
	}
	// A GPU casts the rows between the experts' GEMMs in the first of them if they are many, and otherwise after it.
	cases = append(cases, testCase{quantName(manyExperts.extras, "Chain/many"), func(r *rig) { r.moeChain(largest, manyExperts).sameRows(r) }})
	for _, s := range chainedExperts {
		cases = append(cases,
			testCase{quantName(s.extras, "Chain/shared"), func(r *rig) { r.sharedChain(largest, s).sameRows(r) }},
			testCase{quantName(s.extras, "Chain/moe"), func(r *rig) { r.moeChain(largest, s).sameRows(r) }},
			testCase{quantName(s.extras, "Experts"), func(r *rig) { sameExperts(r, s) }})
	}
	return cases
}

// withMax returns operations over the same tensors for another Count.Max.
func withMax(list []ops.Op, most int) []ops.Op {
	list = slices.Clone(list)
	for i, op := range list {
		switch op := op.(type) {
		case ops.Norm:
			op.Rows.Max = most
			list[i] = op
		case ops.Linear:
			op.Rows.Max = most
			list[i] = op
		case ops.Route:
			op.Rows.Max = most
			list[i] = op
		case ops.Experts:
			op.MaxRows = most
			list[i] = op
		case ops.Combine:
			op.Rows.Max = most
			list[i] = op
		case ops.Sample:
			op.Rows.Max = most
			list[i] = op
		}
	}
	return list
}

// rowwise is a list of operations that treat each row alone.
type rowwise struct {
	rows            ops.Count
	list            []ops.Op
	inputs, outputs []ops.Tensor // by row
	state           []ops.Tensor // put back before each run
}

// test runs all the rows together, then some of them in another order at each Count.Max.
func (w rowwise) test(r *rig) {
	inputs, state := clones(w.inputs), clones(w.state)
	r.label = "all rows"
	setLive(w.rows, w.rows.Max)
	r.run(r.record(w.list...))
	want := clones(w.outputs)

	try := func(most, rows int, programs ...program) {
		picked := r.Perm(w.rows.Max)[:rows]
		setLive(w.rows, rows)
		blank(w.outputs...)
		for i, t := range w.state {
			copy(t.Host, state[i].Host)
		}
		for i, t := range w.inputs {
			for to, from := range picked {
				copy(t.At(to).Host, inputs[i].At(from).Host)
			}
		}
		r.label = fmt.Sprintf("max=%d live=%d programs=%d", most, rows, len(programs))
		for _, p := range programs {
			r.run(p)
		}
		for i, t := range w.outputs {
			for to, from := range picked {
				r.expectBits(t.At(to), want[i].At(from))
			}
		}
		r.report(fmt.Sprint("differs from max=", w.rows.Max))
	}
	for _, most := range maxima {
		if most > w.rows.Max {
			break
		}
		list := withMax(w.list, most)
		p := r.record(list...)
		try(most, most-most/4, p)
		try(most, 1, p)
		if len(list) > 1 && most <= 2 { // as when an exchange stands between the operations
			var apart []program
			for _, op := range list {
				apart = append(apart, r.record(op))
			}
			try(most, most, apart...)
		}
	}
}

func (c *chain) sameRows(r *rig) {
	c.stage(r, replay{live: c.rows.Max})
	r.activations(c.residual.Slice(0, c.rows.Max/2), replay{c.rows.Max / 2, true})
	rowwise{rows: c.rows, list: c.list, inputs: []ops.Tensor{c.residual}, outputs: append(c.outputs, c.residual)}.test(r)
}

func sameGEMMs(r *rig, s linearShape) {
	op := r.linear("", s, r.count(largest), r.normal(r.alloc("In", ops.BF16, capacity(largest), s.k), 1))
	inputs := []ops.Tensor{op.In}
	if s.mode == ops.Accumulate {
		inputs = append(inputs, r.normal(op.Out, 1))
	}
	if s.gate {
		inputs = append(inputs, op.Gate)
	}
	rowwise{rows: op.Rows, list: []ops.Op{op}, inputs: inputs, outputs: []ops.Tensor{op.Out}}.test(r)
}

func sameSamples(r *rig, most, vocab int) {
	op := r.sample(r.count(most), r.normal(r.alloc("Logits", ops.F32, most, vocab), 2), most)
	for t := range most {
		params(op)[t] = r.randomParams(t, t, vocab)
		params(op)[t].Top = ops.MaxTopLogprobs // so that all of a Sampled is defined
	}
	rowwise{
		rows: op.Rows, list: []ops.Op{op}, state: []ops.Tensor{op.Seen},
		inputs: []ops.Tensor{op.Logits, op.Params}, outputs: []ops.Tensor{op.Out.View(0, ops.I32, most, ops.SampledSize/4)},
	}.test(r)
}

// sameExperts runs tokens on a rank that holds every expert, then on one that holds a third of them in other
// slots and gets the tokens from three sources, in FP8 if it can take that.
func sameExperts(r *rig, s expertsShape) {
	const tokens = 128
	whole := r.loneExperts(s, tokens)
	r.normal(whole.In, 1)
	for t := range tokens {
		r.choose(ints(whole.Slots.At(0).At(t)), s.slots, s.total, t%2 == 0)
	}
	ints(whole.Counts)[0] = tokens
	r.label = "one rank"
	r.run(r.record(whole))

	s.slots, s.sources, s.fp8Rows = s.slots/3, 3, s.format == ops.QuantFP8 && !s.weightOnly
	part := r.loneExperts(s, tokens)
	for _, most := range []int{1, 8, 32, tokens} {
		held := r.Perm(s.total)[:s.slots]
		for slot, expert := range held {
			for i, t := range slotted(part) {
				copy(t.At(slot).Host, slotted(whole)[i].At(expert).Host)
			}
		}
		same := map[choice]choice{}
		for source := range s.sources {
			picked := r.Perm(tokens)[:most-source*most/4]
			ints(part.Counts)[source] = int32(len(picked))
			for to, from := range picked {
				deliver(part, source, to, whole.In.At(0).At(from), false)
				for k, expert := range ints(whole.Slots.At(0).At(from)) {
					slot := slices.Index(held, int(expert)) // NoExpert if absent
					ints(part.Slots.At(source).At(to))[k] = int32(slot)
					if slot != ops.NoExpert {
						same[choice{source, to, k}] = choice{0, from, k}
					}
				}
			}
		}
		blank(part.Out...)
		part.MaxRows, r.label = most, fmt.Sprintf("max=%d, experts %v", most, held)
		r.run(r.record(part))
		for here, there := range same {
			r.expectBits(here.in(part.Out), there.in(whole.Out))
		}
		r.report("differs from one rank's")
	}
}

// slotted returns the tensors that have an entry for each slot.
func slotted(op ops.Experts) []*ops.Tensor {
	tensors := slices.Concat(op.GateUp.Tensors(), op.Down.Tensors())
	if op.GateUpBias.Present() {
		tensors = append(tensors, &op.GateUpBias, &op.DownBias)
	}
	return tensors
}
