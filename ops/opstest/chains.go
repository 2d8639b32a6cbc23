package opstest

import (
	"fmt"
	"slices"

	"github.com/shunt/shunt/ops"
)

// chain is a run of operations as a model records it.
type chain struct {
	rows     ops.Count
	residual ops.Tensor
	list     []ops.Op
	outputs  []ops.Tensor // all but the residual
}

func (r *rig) newChain(most, hidden int) *chain {
	return &chain{rows: r.count(most), residual: r.alloc("residual", ops.F32, capacity(most), hidden)}
}

func (c *chain) hidden() int { return c.residual.Dim(1) }

func (c *chain) add(op ops.Op, outputs ...ops.Tensor) {
	c.list, c.outputs = append(c.list, op), append(c.outputs, outputs...)
}

// project adds a Norm of the residual and a Linear, with which every block starts.
func (c *chain) project(r *rig, name string, s linearShape) (ops.Norm, ops.Linear) {
	norm := r.norm(c.rows, c.residual)
	s.k = c.hidden()
	linear := r.linear(name+"'s ", s, c.rows, norm.Out)
	c.add(norm, norm.Out)
	c.add(linear, linear.Out)
	return norm, linear
}

// accumulate adds a Linear into the residual.
func (c *chain) accumulate(r *rig, in ops.Tensor) {
	weight := r.matrix("down's Weight", c.hidden(), in.Dim(1))
	c.add(ops.Linear{Rows: c.rows, In: in, Weight: ops.Matrix{Tensor: weight}, Scale: 0.22, Mode: ops.Accumulate, Out: c.residual})
}

// next adds the start of the block that follows.
func (c *chain) next(r *rig) {
	c.project(r, "next block", linearShape{out: ops.BF16, n: 48, bias: true, scale: 1})
}

func (r *rig) mlpChain(most, hidden, width int) *chain {
	c := r.newChain(most, hidden)
	_, up := c.project(r, "gate and up", linearShape{mode: ops.SwiGLU, out: ops.BF16, n: 2 * width, scale: 1})
	c.accumulate(r, up.Out)
	c.next(r)
	return c
}

// routed adds a Norm, a router and a Route.
func (c *chain) routed(r *rig, s expertsShape) (normed ops.Tensor, route ops.Route) {
	norm, router := c.project(r, "router", linearShape{out: ops.F32, n: s.total, scale: 1})
	route = r.route(c.rows, router.Out, routeShape{topK: s.topK, normalize: s.topK%2 == 0})
	c.add(route, route.IDs, route.Weights)
	return norm.Out, route
}

func (r *rig) moeChain(most int, s expertsShape) *chain {
	c, rows := r.newChain(most, s.hidden), capacity(most)
	normed, route := c.routed(r, s)
	experts := r.experts(s, most, c.rows.Live, normed.View(0, ops.BF16, 1, rows, s.hidden), route.IDs.View(0, ops.I32, 1, rows, s.topK))
	c.add(experts, experts.Out...)
	c.add(ops.Combine{Rows: c.rows, In: experts.Out[0], IDs: route.IDs, Weights: route.Weights, Scale: 0.22, Out: c.residual})
	c.next(r)
	return c
}

// stage gives a chain new inputs.
func (c *chain) stage(r *rig, run replay) {
	setLive(c.rows, run.live)
	r.residual(c.residual, run)
	blank(c.outputs...)
}

func (c *chain) test(r *rig) {
	p := r.record(c.list...)
	for _, run := range replays(c.rows.Max) {
		c.stage(r, run)
		r.check(run, p)
	}
}

func chainCases() []testCase {
	cases := slices.Concat(
		forMaxima("Chain/mlp_hidden=136", maxima, func(r *rig, most int) { r.mlpChain(most, 136, 72).test(r) }),
		forMaxima("Chain/mlp_hidden=2880", []int{1, 2, 8, 16}, func(r *rig, most int) { r.mlpChain(most, 2880, 24).test(r) }),
		forMaxima("Chain/head", []int{1, 8, 64}, testHeadChain),
		oneTokenCases())
	for _, c := range []struct {
		shape  expertsShape
		maxima []int
	}{{raggedExperts, maxima}, {wholeExperts, []int{1, 2, 16, 64}}, {longExperts, []int{1, 8}}, {expertsShape{64, 64, 128, 128, 8, 1, extras{}}, []int{1, 8}}} {
		cases = append(cases, forMaxima("Chain/moe_"+c.shape.String(), c.maxima, func(r *rig, most int) { r.moeChain(most, c.shape).test(r) })...)
	}
	for _, s := range attentionShapes[:3] {
		cases = append(cases, forMaxima("Chain/attention_"+s.String(), s.maxima[:4], func(r *rig, most int) {
			testAttentionChain(r, s.attentionShape, most)
		})...)
	}
	return cases
}

// hide says that a Linear's output may be overwritten, and makes it exact. Given a residual of ±1, a Norm with
// gains of 1 gives ±1; weights of 0 and ±unit then give small multiples of the unit, which BF16 holds.
func (r *rig) hide(norm ops.Norm, linear ops.Linear, unit float64) {
	b, _ := r.find(linear.Out)
	b.hidden = true
	fill(norm.Weight, func(int) float64 { return 1 })
	fill(linear.Weight.Tensor, func(int) float64 { return unit * float64(r.IntN(3)-1) })
	if linear.Bias.Present() {
		fill(linear.Bias, func(int) float64 { return unit * float64(r.IntN(9)-4) })
	}
}

func (r *rig) signs(t ops.Tensor) {
	fill(t, func(int) float64 { return float64(2*r.IntN(2) - 1) })
}

func testAttentionChain(r *rig, s attentionShape, most int) {
	decodeOnly := most <= 8
	c := r.newChain(most, 136)
	norm, qkv := c.project(r, "QKV", linearShape{out: ops.BF16, n: s.width(), bias: s.norm == noNorm, scale: 1})
	r.hide(norm, qkv, 1.0/8)
	op := r.attention(s, c.rows, qkv.Out, decodeOnly)
	c.add(op)
	c.accumulate(r, op.Out)
	c.next(r)
	p := r.record(c.list...)
	for _, run := range replays(most) {
		decodes := run.live
		if !decodeOnly {
			decodes /= 3
		}
		step := r.plan(run.live, decodes, 600)
		c.stage(r, run)
		r.signs(c.residual)
		r.stage(op, step)
		r.check(step, p)
	}
}

// testHeadChain ends one step and starts the next, which embeds the tokens just sampled.
func testHeadChain(r *rig, most int) {
	const hidden, tokens = 72, 100
	rows := r.count(most)
	norm := r.norm(rows, r.alloc("residual", ops.F32, tokens, hidden))
	norm.Pick = r.alloc("Pick", ops.I32, capacity(most))
	head := r.linear("head's ", linearShape{out: ops.F32, n: smallVocab, k: hidden, scale: 2}, rows, norm.Out)
	r.hide(norm, head, 1.0/8)
	sample := r.sample(rows, head.Out, capacity(most))
	embed := ops.Embed{
		Rows: rows, Tokens: fill(r.alloc("Tokens", ops.I32, capacity(most)), func(i int) float64 { return float64(^i) }),
		Last: sample.Last, Table: head.Weight.Tensor, Scale: 12, Out: r.alloc("embedding's Out", ops.F32, capacity(most), hidden),
	}
	p := r.record(norm, head, sample, embed)
	for _, run := range replays(most) {
		setLive(rows, run.live)
		r.signs(norm.In)
		r.below(norm.Pick, tokens)
		for t := range run.live {
			params(sample)[t] = r.randomParams(t, run.live-1-t, smallVocab)
		}
		blank(norm.Out, head.Out, sample.Out, embed.Out)
		r.check(fmt.Sprint("live=", run.live), p)
	}
}
