package opstest

import "github.com/shunt/shunt/ops"

// oneTokenCases are for back ends that fuse a lone token's GEMMs with their neighbours. Those meet every format of
// weights, and every kind of router, in a way of their own.
func oneTokenCases() []testCase {
	var cases []testCase
	for _, s := range []linearShape{
		{ops.Store, ops.F32, 37, 7168, true, 1, extras{}},
		{ops.Store, ops.BF16, 40, 8184, false, 1, extras{}},
		{ops.Store, ops.BF16, 4500, 136, true, 1, extras{}},
		{ops.Store, ops.BF16, 264, 2880, true, 0.75, extras{packing: fp8(32, false)}},
		{ops.SwiGLU, ops.BF16, 256, 4096, false, 1, extras{packing: fp8(128, false)}},
		{ops.Store, ops.BF16, 4504, 1024, false, 1, extras{packing: int4s(128, ops.F16, true)}},
		{ops.Store, ops.F32, 37, 4352, false, 1, extras{packing: int4s(32, ops.BF16, false)}},
		{ops.Store, ops.F32, 40, 1536, false, 1, extras{packing: int4s(512, ops.F16, true)}},
		{ops.SwiGLU, ops.BF16, 144, 2880, true, 1, extras{packing: mxfp4}},
		{ops.SwiGLU, ops.BF16, 144, 2304, true, 1, extras{packing: nvfp4}},
		{ops.Store, ops.F32, 37, 1152, true, 1, extras{packing: mxfp8}},
		{ops.Store, ops.F32, 37, 1152, true, 1, extras{packing: int8s(64)}},
		{ops.Store, ops.F32, 37, 1152, true, 1, extras{packing: weightOnlyFP8(128, true)}},
	} {
		cases = append(cases, testCase{"OneToken/" + s.format.String() + "_" + s.String(), func(r *rig) {
			c := r.newChain(1, s.k)
			c.project(r, "projection", s)
			c.test(r)
		}})
	}
	for _, s := range []oneTokenMoE{
		{route: routeShape{experts: 40, topK: 8, normalize: true, sigmoid: true, bias: true, groups: 8, topGroups: 4, load: true}, extras: extras{packing: fp8(32, true), castsOnly: "down"}},
		{route: routeShape{experts: 61, topK: 6, normalize: true, sigmoid: true, softplus: true, hash: true, load: true}},
		{route: routeShape{experts: 40, topK: 10, gains: true}, extras: extras{activation: ops.GELU, biases: true}},
		{route: routeShape{experts: 24, topK: 22, sigmoid: true}},
		{route: routeShape{experts: 12, topK: 1}, extras: extras{activation: ops.SquaredReLU}, latent: true},
		{route: routeShape{experts: 16, topK: 4, normalize: true}, extras: extras{packing: int4s(32, ops.F16, true)}, shared: true},
	} {
		name := "OneToken/" + s.route.String() + s.String() + when(s.shared, "_shared") + when(s.latent, "_latent")
		cases = append(cases, testCase{name, func(r *rig) { s.chain(r).test(r) }})
	}
	return cases
}

type oneTokenMoE struct {
	route routeShape
	extras
	shared bool // a shared expert's GEMM comes between the experts and their sum
	latent bool // the sum is stored as BF16
}

func (s oneTokenMoE) chain(r *rig) *chain {
	const hidden, width = 96, 160
	c, rows, topK := r.newChain(1, hidden), capacity(1), s.route.topK
	norm, router := c.project(r, "router", linearShape{out: ops.F32, n: s.route.experts, scale: 1})
	route := r.route(c.rows, router.Out, s.route)
	c.add(route, route.IDs, route.Weights)
	experts := r.experts(expertsShape{hidden, width, s.route.experts, s.route.experts, topK, 1, s.extras},
		1, c.rows.Live, norm.Out.View(0, ops.BF16, 1, rows, hidden), route.IDs.View(0, ops.I32, 1, rows, topK))
	c.add(experts, experts.Out...)
	if s.shared {
		up := r.linear("shared expert's ", linearShape{mode: ops.SwiGLU, out: ops.BF16, n: 2 * width, k: hidden, scale: 1}, c.rows, norm.Out)
		c.add(up, up.Out)
	}
	sum := ops.Combine{Rows: c.rows, In: experts.Out[0], IDs: route.IDs, Weights: route.Weights, Scale: 0.22, Out: c.residual}
	if s.latent {
		sum.Out = r.alloc("sum", ops.BF16, rows, hidden)
		c.outputs = append(c.outputs, sum.Out)
	}
	c.add(sum)
	c.next(r)
	return c
}
