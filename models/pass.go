package models

import (
	"cmp"

	"github.com/shunt/shunt/ops"
)

// pass is one batch's forward pass, while the stages record it. Back ends fuse operations that are adjacent, so their
// order decides the speed.
type pass struct {
	*Shard
	Step
	activations
	own ops.Count // the tokens that this rank owns
	// output is what blocks add to: the residual, unless their stage has more to do with it.
	output ops.Tensor
	// cacheOnly says that nothing reads the output of the stage, which therefore need only write its caches.
	cacheOnly bool
	// unmixed says that the residual holds a block's output, which the next hyper-connection must take into the streams.
	unmixed bool
	half    *half // nil if the batch is the whole step

	list []ops.Op
	err  error
}

func (s *Shard) newPass(step Step, batch activations) *pass {
	return &pass{Shard: s, Step: step, activations: batch, output: batch.residual}
}

// aside returns the same pass with an empty list, for operations that are to be placed later.
func (p *pass) aside() *pass {
	other := *p
	other.list = nil
	return &other
}

func (p *pass) add(list ...ops.Op) { p.list = append(p.list, list...) }

// embed starts the residual stream.
func (p *pass) embed() {
	m := p.model
	op := ops.Embed{
		Rows: p.Batch.Tokens, Tokens: p.Tokens, Last: p.Last,
		Table: p.tensor(m.embedding), First: m.embedding.parts[0].Skipped, Scale: m.arch.EmbeddingScale, Out: p.residual,
	}
	if p.team == nil {
		p.own = op.Rows
		p.add(op)
		return
	}
	op.Out, p.own = p.team.Partial, p.team.Owned(op.Rows.Max)
	p.add(p.team.Begin(op.Rows, op, p.residual)...)
}

// layers takes the residual stream through every layer.
func (p *pass) layers() {
	for _, l := range p.model.layers {
		for _, stage := range l {
			stage.record(p)
		}
	}
}

// normalize fills owned from a residual stream.
func (p *pass) normalize(in ops.Tensor, w *weight) {
	p.add(ops.Norm{Rows: p.own, In: in, Weight: p.tensor(w), Eps: p.model.arch.NormEps, Out: p.owned})
}

// allGather fills normed with the tokens that each rank of the attention group owns. A lone rank has them there already.
func (p *pass) allGather() {
	if p.team != nil {
		p.add(p.team.Gather(p.Batch.Tokens, ops.Tensor{}, p.normed)...)
	}
}

func (p *pass) linear(rows ops.Count, l linear, in ops.Tensor, mode ops.LinearMode, out ops.Tensor) ops.Linear {
	op := ops.Linear{Rows: rows, In: in, Weight: p.matrices[l.weight], Bias: p.tensor(l.bias), Scale: 1, Mode: mode, Out: out}
	if op.Weight.CastsRows() || op.Weight.Order.Present() {
		op.Scratch = p.buffer(l.cast)
	}
	return op
}

// project runs a linear on all of the batch's tokens.
func (p *pass) project(l linear, in ops.Tensor, mode ops.LinearMode, out ops.Tensor) {
	p.add(p.linear(p.Batch.Tokens, l, in, mode, out))
}

// afterCache returns an output projection that undoes the scale of a cache's values.
func (p *pass) afterCache(out linear, cache int) linear {
	out.gain = p.model.formats.cacheScales[cache].values
	return out
}

// addToResidual ends a block with its output projection, whose gate is as in ops.Linear. In an attention group each rank
// computes a partial sum for all tokens, and a reduce-scatter takes the sums to the tokens' owners.
func (p *pass) addToResidual(l linear, in, gate ops.Tensor) {
	if p.cacheOnly {
		p.release()
		return
	}
	op := p.linear(p.Batch.Tokens, l, in, ops.Accumulate, p.output)
	op.Gate, op.Scale = gate, cmp.Or(l.gain, 1)*p.model.arch.ResidualScale/float32(max(l.copies, 1))
	if p.team != nil {
		op.Out, op.Mode = p.team.Partial, ops.Store
	}
	if p.model.place.rank > 0 {
		op.Bias = ops.Tensor{} // the sum needs it once
	}
	p.add(op)
	if p.team != nil {
		p.add(p.team.Reduce(p.Batch.Tokens, p.output)...)
	}
}

// release takes the place of a reduce-scatter, after an all-gather for a block that has no output.
func (p *pass) release() {
	if p.team != nil {
		p.add(p.team.Release(p.Batch.Tokens)...)
	}
}
