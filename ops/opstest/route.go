package opstest

import (
	"fmt"
	"math"
	"slices"

	"github.com/shunt/shunt/ops"
)

type routeShape struct {
	experts, topK               int
	normalize, sigmoid, bias    bool
	groups, topGroups           int
	load, softplus, hash, gains bool
}

func (s routeShape) String() string {
	return fmt.Sprintf("experts=%d_top=%d", s.experts, s.topK) + when(s.sigmoid, "_sigmoid") + when(s.bias, "_bias") +
		when(s.groups > 0, fmt.Sprintf("_groups=%dof%d", s.topGroups, s.groups)) + when(s.load, "_load") +
		when(s.softplus, "_softplus") + when(s.hash, "_hash") + when(s.gains, "_gains")
}

var groupedRoute = routeShape{experts: 256, topK: 8, normalize: true, sigmoid: true, bias: true, groups: 8, topGroups: 4, load: true}

func routeCases() []testCase {
	var cases []testCase
	for _, c := range []struct {
		name   string
		shape  routeShape
		maxima []int
	}{
		{"Route/", routeShape{experts: 128, topK: 8, normalize: true}, maxima},
		{"Route/", routeShape{experts: 12, topK: 3}, maxima},
		{"Route/", routeShape{experts: 8, topK: 1, normalize: true}, []int{8}},
		{"Route/", routeShape{experts: 32, topK: 32}, []int{8}},
		{"Route/", routeShape{experts: 61, topK: 4}, []int{1, 64}},
		{"Route/", routeShape{experts: 384, topK: 32, normalize: true}, []int{1, 64}},

		{"Routing/", routeShape{experts: 128, topK: 8, normalize: true, gains: true}, []int{2, 64}},
		{"Routing/", groupedRoute, []int{1, 2, 16, largest}},
		{"Routing/", routeShape{experts: 384, topK: 8, normalize: true, sigmoid: true, bias: true, groups: 1, topGroups: 1}, []int{1, 64}},
		{"Routing/", routeShape{experts: 512, topK: 10, normalize: true, load: true}, []int{1, 64}},
		{"Routing/", routeShape{experts: 160, topK: 6, groups: 8, topGroups: 3}, []int{2, 64}},
		{"Routing/", routeShape{experts: 96, topK: 6, normalize: true, groups: 32, topGroups: 2}, []int{32}},
		{"Routing/", routeShape{experts: 12, topK: 3, sigmoid: true, bias: true, groups: 4, topGroups: 2}, []int{2, 32}},
		{"Routing/", routeShape{experts: 61, topK: 4, sigmoid: true, load: true}, []int{2, 64}},
		{"Routing/", routeShape{experts: 256, topK: 6, normalize: true, sigmoid: true, bias: true, softplus: true}, []int{2, 64}},
		{"Routing/", routeShape{experts: 61, topK: 6, normalize: true, sigmoid: true, softplus: true, hash: true, load: true}, []int{2, 64}},
	} {
		cases = append(cases, forMaxima(c.name+c.shape.String(), c.maxima, func(r *rig, most int) { testRoute(r, most, c.shape) })...)
	}
	return append(cases, forMaxima("Routing/chain", []int{1, 8, 64}, func(r *rig, most int) { r.routerChain(most).test(r) })...)
}

func (r *rig) route(rows ops.Count, logits ops.Tensor, s routeShape) ops.Route {
	op := ops.Route{
		Rows: rows, Logits: logits, Normalize: s.normalize, Sigmoid: s.sigmoid, Groups: s.groups, TopGroups: s.topGroups,
		IDs: r.alloc("IDs", ops.I32, logits.Dim(0), s.topK), Weights: r.alloc("Weights", ops.F32, logits.Dim(0), s.topK),
	}
	if s.bias { // few values, so that scores can tie; and so low that none is above a masked expert's zero
		op.Bias = fill(r.alloc("Bias", ops.F32, s.experts), func(int) float64 { return float64(r.IntN(4))/16 - 2 })
	}
	op.Softplus = s.softplus
	if s.hash {
		op.Hash = r.hashRouting(s, logits.Dim(0))
	}
	if s.gains {
		op.Gains = r.gains("Gains", s.experts)
	}
	if s.load {
		op.Load = r.alloc("Load", ops.U64, s.experts)
		repeat(op.Load.Host, 0xfe, 0xff, 0xff, 0xff, 0, 0, 0, 0) // about to carry into the upper half
	}
	return op
}

// hashRouting returns that of the second of three ranks. Some of its tokens have only just been sampled.
func (r *rig) hashRouting(s routeShape, rows int) ops.HashRouting {
	h := ops.HashRouting{
		Table: r.alloc("Table", ops.I32, embedVocab, s.topK), Last: r.below(r.alloc("Last", ops.I32, embedSeqSlots), embedVocab),
		Dealt:  ops.Dealt{First: 1, Stride: 3},
		Tokens: fill(r.alloc("Tokens", ops.I32, 3*rows), func(int) float64 { return float64(r.IntN(embedVocab+embedSeqSlots) - embedSeqSlots) }),
	}
	for token := range embedVocab {
		ids := r.Perm(s.experts)
		fill(h.Table.At(token), func(k int) float64 { return float64(ids[k]) })
	}
	return h
}

func (r *rig) routerChain(most int) *chain {
	c := r.newChain(most, 136)
	_, router := c.project(r, "router", linearShape{out: ops.F32, n: groupedRoute.experts, bias: true, scale: 1})
	route := r.route(c.rows, router.Out, groupedRoute)
	c.add(route, route.IDs, route.Weights)
	return c
}

func testRoute(r *rig, most int, s routeShape) {
	op := r.route(r.count(most), r.alloc("Logits", ops.F32, capacity(most), s.experts), s)
	p := r.record(op)
	for _, run := range replays(most) {
		setLive(op.Rows, run.live)
		r.activations(op.Logits, run)
		blank(op.IDs, op.Weights)
		r.check(run, p)
	}
	among := func(v ...float64) func(int) float64 { return func(int) float64 { return v[r.IntN(len(v))] } }
	setLive(op.Rows, min(most, 8))
	for _, c := range []struct {
		name  string
		logit func(int) float64
	}{
		{"ties", among(-1, 0.5, 2)},
		{"neighbouring floats", among(1, 1+ulp, 1+2*ulp, 1+3*ulp)},
		{"zeros of both signs", among(0, math.Copysign(0, -1))},
		{"far below zero", func(int) float64 { return r.NormFloat64() - 3000 }},
		{"some NaN and -Inf", among(math.NaN(), -math.NaN(), math.Inf(-1), 1, -2)},
		{"only NaN and -Inf", among(math.NaN(), math.Inf(-1))},
		{"+Inf", among(math.Inf(1), 0, 1, 2)},
	} {
		fill(op.Logits, c.logit)
		r.check(c.name, p)
	}
}

func (r *rig) verifyRoute(op ops.Route) {
	rows, topK := live(op.Rows), op.IDs.Dim(1)
	exact := op
	exact.IDs, exact.Weights, exact.Load = temporary(ops.I32, rows, topK), temporary(ops.F32, rows, topK), ops.Tensor{}
	consult(exact)
	for t := range rows {
		logits, ids, e := values(op.Logits.At(t)), exact.IDs.At(t), around(exact.Weights.At(t))
		boundWeights(op, e, logits, ints(ids))
		if got := r.got(op.IDs.At(t)); !slices.Equal(ints(got), ints(ids)) && distinct(ints(got), len(logits)) && tooClose(op, logits, ints(ids)) {
			ids, e.slack = got, slices.Repeat([]float64{math.Inf(1)}, topK)
		}
		r.expect(op.Weights.At(t), e)
		// The mirror keeps ids that are safe for later operations to index with.
		r.expectBits(op.IDs.At(t), ids)
		copy(op.IDs.At(t).Host, ids.Host)
		if op.Load.Present() {
			for _, id := range ints(ids) {
				ops.Elems[uint64](op.Load.Host)[id]++
			}
		}
	}
}

// boundWeights sets the slack of a row's weights.
func boundWeights(op ops.Route, e estimate, logits []float64, ids []int32) {
	var worst float64 // of the chosen experts' sigmoids; NaN if one is
	for _, id := range ids {
		worst = max(worst, sigmoidError(max(logits[id], -100)))
	}
	for k, w := range e.want {
		switch {
		case math.IsNaN(w) || op.Sigmoid && math.IsNaN(worst): // the row has no finite maximum, or NaN was chosen
			e.slack[k] = math.Inf(1)
		case op.Sigmoid:
			e.slack[k] = w*(2*worst+sumError(len(ids))) + tiny/1e-20
		case w > 0:
			e.slack[k] = w * (2*expError(math.Log(w)) + sumError(len(logits)))
		}
	}
}

func distinct(ids []int32, experts int) bool {
	sorted := slices.Compact(slices.Sorted(slices.Values(ids)))
	return len(sorted) == len(ids) && sorted[0] >= 0 && int(sorted[len(ids)-1]) < experts
}

// tooClose reports whether float32 may rank a row's groups, or one of its chosen experts, another way. Scores that are
// made of the same numbers tie on any back end.
func tooClose(op ops.Route, logits []float64, ids []int32) bool {
	if !op.Sigmoid || op.Hash.Table.Present() {
		return false
	}
	const margin = 32 * ulp
	scores := make([]float64, len(logits))
	for e, logit := range logits {
		scores[e] = sigmoid(logit)
		if op.Softplus {
			scores[e] = math.Sqrt(softplus(logit))
		}
		if math.IsNaN(logit) {
			scores[e] = math.Inf(-1)
		} else if op.Bias.Present() {
			scores[e] += element(op.Bias, e)
		}
	}
	for _, id := range ids {
		for e, score := range scores {
			if math.Abs(score-scores[id]) < margin && logits[e] != logits[id] {
				return true
			}
		}
	}
	var pairs [][]float64
	for group := range slices.Chunk(scores, len(scores)/max(1, op.Groups)) {
		pair := slices.Sorted(slices.Values(group))[len(group)-2:]
		for _, other := range pairs {
			if math.Abs(pair[0]+pair[1]-other[0]-other[1]) < 2*margin && !slices.Equal(pair, other) {
				return true
			}
		}
		pairs = append(pairs, pair)
	}
	return false
}
