package models

import (
	"github.com/shunt/shunt/ops"
	"github.com/shunt/shunt/weights"
)

// join puts a token's embedding and the hidden state before it side by side, each normalised. A state may have several streams.
type join struct {
	norms       *weight
	raw, normed buffer
}

// join takes the norms' weights, with a part for the embedding and then those for the state.
func (s scope) join(norms ...weights.Part) join {
	w := s.vector(norms...)
	w.mean, w.offset = 1, s.model.arch.NormOffset
	return join{w, s.buffer("drafter's input", ops.F32, w.rows()), s.buffer("drafter's normed input", ops.BF16, w.rows())}
}

// fromOwn takes the states of the tokens that this rank owns, and fills normed.
func (j join) fromOwn(p *pass, states ops.Tensor) {
	p.add(j.copyStates(p, states))
	p.embed()
	j.normalize(p)
}

// fromAll takes the states of all tokens, and fills normed.
func (j join) fromAll(p *pass, states ops.Tensor) {
	p.embed()
	deal := j.copyStates(p, states)
	deal.Dealt = p.model.place.dealt()
	p.add(deal)
	j.normalize(p)
}

func (j join) copyStates(p *pass, states ops.Tensor) ops.CopyRows {
	return ops.CopyRows{Rows: p.own, In: states, To: p.model.Hidden, Width: states.Dim(1), Out: p.buffer(j.raw)}
}

func (j join) normalize(p *pass) {
	p.copyHidden(p.buffer(j.raw), 0, p.residual, 0)
	p.normalizeStreams(p.own, j.raw, j.norms, j.normed)
}
