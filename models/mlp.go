package models

import (
	"cmp"

	"github.com/shunt/shunt/models/internal/arch"
	"github.com/shunt/shunt/ops"
	"github.com/shunt/shunt/weights"
)

// mlp is down(silu(gate(x)) * up(x)), or the like with another activation: a dense layer's, or a shared expert.
type mlp struct {
	arch.MLP
	gateUp, down linear
	gated        buffer

	outputGate  linear // without a weight, unless arch.MLP has one
	outputGates buffer
}

func (s scope) mlp(d arch.MLP) *mlp {
	hidden, own, inner := s.model.Hidden, s.cutWidth(d.Width), s.in(d.Name)
	gateUp := []weights.Part{own.of(weights.Whole(cmp.Or(d.Gate, "gate_proj"), d.Width)), own.of(weights.Whole(cmp.Or(d.Up, "up_proj"), d.Width))}
	if d.Activation == ops.SquaredReLU {
		gateUp = gateUp[1:]
	}
	b := &mlp{
		MLP: d, gateUp: inner.linear(hidden, d.Bias, gateUp...),
		down:  inner.output(cmp.Or(d.Down, "down_proj"), own, d.Bias),
		gated: s.buffer("gated", ops.BF16, own.count),
	}
	if d.Activation == ops.SquaredReLU || d.Limit != 0 && !d.ClampOnly {
		b.down.weight.deviation = faintDeviation // its inputs have a positive mean, so tokens have much of its output in common
	}
	if d.Activation != ops.SquaredReLU {
		fused := weights.Split(cmp.Or(d.GateUp, "gate_up_proj"), 1, d.Width, d.Width) // as transformers saves some families
		b.gateUp.weight.orParts = inner.named("", own.of(fused[0]), own.of(fused[1]))
	}
	if d.OutputGate != "" {
		b.outputGate, b.outputGates = s.unquantisedLinear(hidden, false, weights.Whole(d.OutputGate, 1)), s.buffer("output gate", ops.F32, 1)
	}
	return b
}

func (*mlp) attentionFLOPs(float64) float64 { return 0 }

func (b *mlp) record(p *pass) {
	p.allGather()
	var gate ops.Tensor
	if b.outputGate.weight != nil {
		gate = p.buffer(b.outputGates)
		p.project(b.outputGate, p.normed, ops.Store, gate)
	}
	gateUp := p.linear(p.Batch.Tokens, b.gateUp, p.normed, b.Activation.Mode(), p.buffer(b.gated))
	gateUp.Activation, gateUp.Limit, gateUp.ClampOnly = b.Activation, b.Limit, b.ClampOnly
	p.add(gateUp)
	p.addToResidual(b.down, p.buffer(b.gated), gate)
}
