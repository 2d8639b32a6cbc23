package models

import (
	"errors"
	"slices"

	"github.com/shunt/shunt/ops"
)

// Step names the tensors through which a forward pass meets its caller.
type Step struct {
	Batch        ops.Batch
	WindowBatch  ops.Batch  // the same, but with the pages of the layers that have a window
	Tokens, Last ops.Tensor // as in ops.Embed
	Touched      ops.Tensor // as in ops.Experts
	Choices      ops.Tensor // I32 [SparseLayers, tokens, TopK], optional: keeps the experts that each of this rank's own tokens chose
	Load         ops.Tensor // U64 [SparseLayers, Experts], optional: as in ops.Route
}

// Forward returns the operations that take a step's tokens through every layer.
func (s *Shard) Forward(step Step) ([]ops.Op, error) {
	m, p := s.model, &pass{Shard: s, Step: step}
	if m.ranks > 1 && s.team == nil {
		return nil, errors.New("the shard holds a part of the model, and has not joined a team")
	}
	p.embed()
	for i, l := range m.layers {
		p.cache = s.caches[i]
		p.normalize(l.mixerNorm)
		p.gather()
		l.mixer.record(p)
		p.normalize(l.mlpNorm)
		l.mlp.record(p)
	}
	return p.list, p.err
}

// Logits returns the operations that score the vocabulary after some tokens of the last forward pass, and
// the tensor that they fill: F32 [LogitRows, vocab]. Pick is I32 [rows], and holds those tokens' indices.
func (s *Shard) Logits(rows ops.Count, pick ops.Tensor) ([]ops.Op, ops.Tensor) {
	m := s.model
	norm := ops.Norm{Rows: rows, In: s.residual, Pick: pick, Weight: s.tensor(m.norm), Eps: m.eps, Out: s.picked}
	head := ops.Linear{Rows: rows, In: s.picked, Weight: s.tensors[m.head], Scale: m.logitScale, Out: s.logits}
	if s.team != nil {
		return s.teamLogits(norm, head), s.logits
	}
	return []ops.Op{norm, head}, s.logits
}

// teamLogits takes the two operations of a rank that is alone. Every rank of the team gets all logits, and so draws the same tokens.
func (s *Shard) teamLogits(norm ops.Norm, head ops.Linear) []ops.Op {
	m := s.model
	gather := s.team.Gather(norm.Rows, norm.Pick, norm.Out)
	norm.Rows, norm.Pick, norm.Out = s.team.Owned(s.normed.Dim(0)), ops.Tensor{}, s.owned
	widths := make([]int, m.ranks)
	for rank := range widths {
		widths[rank] = ops.Share(m.Vocab, rank, m.ranks)
	}
	return slices.Concat([]ops.Op{norm}, gather, s.team.Join(head, widths))
}

// pass is a forward pass while its blocks record it.
type pass struct {
	*Shard
	Step
	own   ops.Count // the tokens that this rank owns
	cache cache     // of the current layer
	list  []ops.Op
	err   error
}

func (p *pass) add(list ...ops.Op) { p.list = append(p.list, list...) }

// embed starts the residual stream.
func (p *pass) embed() {
	m := p.model
	op := ops.Embed{
		Rows: p.Batch.Tokens, Tokens: p.Tokens, Last: p.Last,
		Table: p.tensor(m.embedding), First: m.cut(m.Vocab).first, Scale: m.embeddingScale, Out: p.residual,
	}
	if p.team == nil {
		p.own = op.Rows
		p.add(op)
		return
	}
	op.Out, p.own = p.team.Partial, p.team.Owned(op.Rows.Max)
	p.add(p.team.Begin(op.Rows, op, p.residual)...)
}

func (p *pass) normalize(w *weight) {
	p.add(ops.Norm{Rows: p.own, In: p.residual, Weight: p.tensor(w), Eps: p.model.eps, Out: p.owned})
}

// gather makes normed hold all tokens. A rank that is alone has them there already.
func (p *pass) gather() {
	if p.team != nil {
		p.add(p.team.Gather(p.Batch.Tokens, ops.Tensor{}, p.normed)...)
	}
}

func (p *pass) linear(rows ops.Count, l linear, in ops.Tensor, mode ops.LinearMode, out ops.Tensor) ops.Linear {
	return ops.Linear{Rows: rows, In: in, Weight: p.tensors[l.weight], Bias: p.tensor(l.bias), Scale: 1, Mode: mode, Out: out}
}

func (p *pass) project(l linear, in ops.Tensor, mode ops.LinearMode, out ops.Tensor) {
	p.add(p.linear(p.Batch.Tokens, l, in, mode, out))
}

// emit adds an output projection to the residual stream. The gate is as in ops.Linear.
func (p *pass) emit(l linear, in, gate ops.Tensor) {
	op := p.linear(p.Batch.Tokens, l, in, ops.Accumulate, p.residual)
	if op.Gate, op.Scale = gate, p.model.residualScale; p.team == nil {
		p.add(op)
		return
	}
	if op.Mode, op.Out = ops.Store, p.team.Partial; p.model.rank > 0 {
		op.Bias = ops.Tensor{} // the sum needs it once
	}
	p.add(op)
	p.add(p.team.Reduce(op.Rows, p.residual)...)
}
