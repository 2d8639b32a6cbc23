package models

import (
	"errors"
	"fmt"
	"slices"

	"github.com/shunt/shunt/models/internal/arch"
	"github.com/shunt/shunt/models/internal/family"
	"github.com/shunt/shunt/ops"
)

// DraftShape describes a model's drafter. It is zero for a model that has none.
type DraftShape struct {
	// Tokens is the most that are worth drafting for a sequence in one step.
	Tokens int
	// Block, unless 0, says that one Extend drafts all of them, from so many tokens: the last one sampled, and then Mask.
	Block int
	Mask  int32
	// SparseLayers is how many of the model's are the drafter's. They are the last.
	SparseLayers int
}

// ErrNoDraftLayers is in the error of a checkpoint that has no layers for multi-token prediction (MTP) that shunt can run.
var ErrNoDraftLayers = errors.New("the checkpoint has no draft layers")

// WithDrafter returns the model with the draft model in a folder or, for "", with its checkpoint's own draft layer. The
// drafter's weights, caches and experts count as the model's, whose logits stay as they were.
//
// A config may count a draft layer that its files lack. OpenCheckpoint then gives ErrNoDraftLayers.
func (m *Model) WithDrafter(dir string) (*Model, error) {
	a := *m.arch
	switch {
	case dir != "":
		var err error
		if a.Drafter, err = family.DescribeDrafter(dir, m.arch); err != nil {
			return nil, err
		}
	case a.MTP == nil:
		return nil, fmt.Errorf("%w that shunt can run in this %s model; draft with a draft model or with n-grams", ErrNoDraftLayers, m.Family)
	default:
		mtp := *a.MTP
		mtp.RoundsHead = m.headIsDear()
		a.Drafter = mtp
	}
	return build(&a, m.formats, m.place), nil
}

// drafter guesses the tokens that follow, from a model's hidden states.
type drafter struct {
	// Model is what its blocks take for their model: it has the drafter's own layers, final norm and dimensions.
	*Model
	draftInput
	target *Model

	// A further pass starts from the hidden states that the head has read or, with a state, from that: the residual or the streams.
	state func(*pass) ops.Tensor
	width int // of the state

	columns *weight // as in ops.SpreadLogits, if its head has only some tokens
}

// draftInput is how a kind of drafter starts its residual stream.
type draftInput interface {
	// follow starts from the hidden states that the target's forward pass has left.
	follow(p *pass)
	// extend starts from the drafter's own, which are BF16 and have a row for each of the batch's tokens.
	extend(p *pass, kept ops.Tensor)
}

// addDrafter declares the drafter's needs after the model's own, whose random weights therefore stay the same.
func (m *Model) addDrafter() {
	own := *m
	d := &drafter{Model: &own, target: m}
	switch description := m.arch.Drafter.(type) {
	case arch.MTP:
		d.addMTP(description)
	case arch.EAGLE3:
		d.addEAGLE3(description)
	case arch.DFlash:
		d.addDFlash(description)
	}
	own.layers, own.Draft.SparseLayers = own.layers[m.Layers:], own.SparseLayers-m.SparseLayers
	for _, b := range own.moes[m.SparseLayers:] {
		m.addMoE(b)
	}
	m.needs, m.limit, m.Window, m.Draft, m.drafter = own.needs, own.limit, own.Window, own.Draft, d
}

func (d *drafter) keepResidual() {
	d.state, d.width = func(p *pass) ops.Tensor { return p.residual }, d.Hidden
}

// allocateForDrafter adds what DraftLogits fills.
func (s *Shard) allocateForDrafter(a *ops.Arena, rows int) {
	d := s.model.drafter
	s.kept, s.draftLogits = s.picked, s.logits
	if d != nil && d.state != nil {
		s.kept = a.New(ops.BF16, rows, d.width)
	}
	if d != nil && d.columns != nil {
		s.draftLogits = a.New(ops.F32, rows, d.Vocab)
	}
}

// drafting returns the shard as the drafter's blocks see it.
func (s *Shard) drafting() *Shard {
	view := *s
	view.model, view.logits = s.model.drafter.Model, s.draftLogits
	return &view
}

// Follow returns the operations that run the drafter over the batch of the last Forward, in which step.Tokens has each token's
// successor. Logits must have run by then. With cacheOnly they only write the drafter's caches, and exchange no tokens with experts.
// A drafter of blocks never does more than that, and reads no tokens.
func (s *Shard) Follow(step Step, cacheOnly bool) ([]ops.Op, error) {
	d, p := s.model.drafter, s.drafting().newPass(step, s.batch)
	p.own = step.Batch.Tokens
	if s.team != nil {
		p.own = s.team.Owned(p.own.Max)
	}
	d.follow(p)
	stages := slices.Concat(d.layers...)
	if d.Draft.Block > 0 {
		stages = nil
	} else if cacheOnly {
		stages = stages[:lastCaching(stages)+1]
	}
	for i, stage := range stages {
		p.cacheOnly = cacheOnly && i == len(stages)-1
		stage.record(p)
	}
	return p.list, p.err
}

// lastCaching returns the index of the last stage that attends.
func lastCaching(stages []stage) (last int) {
	for i, s := range stages {
		if s.attentionFLOPs(1) > 0 {
			last = i
		}
	}
	return last
}

// Extend returns the operations of one more pass of the drafter. Its token r was drafted from row r of the last DraftLogits, and
// no Logits may have run since. A drafter of blocks needs no such row: it takes each block as a chunk, at the positions that follow the
// context, and each mask's logits score the token at its own position.
func (s *Shard) Extend(step Step) ([]ops.Op, error) {
	d, p := s.model.drafter, s.drafting().newPass(step, s.batch)
	d.extend(p, s.kept)
	for _, stage := range slices.Concat(d.layers...) {
		stage.record(p)
	}
	return p.list, p.err
}

// DraftLogits is Logits after a Follow or an Extend. It also keeps the hidden states of the picked tokens, for the next Extend.
func (s *Shard) DraftLogits(rows ops.Count, pick ops.Tensor) ([]ops.Op, ops.Tensor) {
	d, p := s.model.drafter, s.drafting().newPass(Step{}, s.batch)
	p.list, _ = p.Logits(rows, pick)
	if d.columns != nil {
		p.add(ops.SpreadLogits{Rows: rows, In: p.logits, Columns: p.tensor(d.columns), Out: s.logits})
	}
	if d.state != nil {
		p.keep(rows, pick, d.state(p))
	}
	return p.list, s.logits
}

// keep copies some tokens' states from their owners to every rank of the attention group.
func (p *pass) keep(rows ops.Count, pick, state ops.Tensor) {
	if p.team == nil {
		p.add(ops.CopyRows{Rows: rows, In: state, Pick: pick, Width: state.Dim(1), Out: p.kept})
		return
	}
	p.own = p.team.Owned(p.normed.Dim(0))
	p.allGatherColumns(rows, pick, state, p.kept)
	p.add(p.team.Release(rows)...)
}

// copyHidden copies as many columns as a hidden state has, for the tokens that this rank owns.
func (p *pass) copyHidden(out ops.Tensor, to int, in ops.Tensor, from int) {
	p.add(ops.CopyRows{Rows: p.own, In: in, From: from, To: to, Width: p.model.Hidden, Out: out})
}

// allGatherColumns is an all-gather of rows that may be several hidden states wide. It overwrites normed.
func (p *pass) allGatherColumns(rows ops.Count, pick, own, out ops.Tensor) {
	for column := 0; column < own.Dim(1); column += p.model.Hidden {
		if column > 0 {
			p.add(p.team.Release(rows)...)
		}
		p.copyHidden(p.owned, 0, own, column)
		p.add(p.team.Gather(rows, pick, p.normed)...)
		p.add(ops.CopyRows{Rows: rows, In: p.normed, To: column, Width: p.model.Hidden, Out: out})
	}
}

// ServeDraft is Serve for a pass of the drafter that is not cacheOnly.
func (s *Shard) ServeDraft(rows ops.Count, touched ops.Tensor) ([]ops.Op, error) {
	m := s.model
	return s.serve(m.moes[m.SparseLayers-m.Draft.SparseLayers:], rows, touched)
}
