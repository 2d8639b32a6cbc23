package models

import (
	"cmp"
	"errors"
	"slices"

	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/ops"
)

// Two-batch overlap takes a step through the layers in two halves, which are its micro-batches. They take turns, and a turn ends
// where a half's tokens begin to travel:
//
//	first    attention | dispatch  | experts  | combine | attention
//	second             | attention | dispatch | experts | combine
//
// The first half is ahead in every layer, so the second finds in the caches all that it would find in a step of its own. The cut
// may therefore fall within a prompt.

// HalfTokens returns the most tokens in each half of a step that has up to so many, in an attention group of some ranks.
func HalfTokens(tokens, ranks int) int { return min(tokens, roundUp((tokens+1)/2, ranks)) }

// RoomForHalves returns the rows that the activations of such a step have, and an attention group's window needs. Each half
// begins at a multiple of 256 bytes.
func RoomForHalves(tokens, ranks int) int { return roundUp(tokens, 2*64*ranks) }

func roundUp(n, unit int) int { return (n + unit - 1) / unit * unit }

// The entries of a half's description.
const (
	halfTokens = iota
	halfDecodes
	halfChunks
	halfPrompts
	halfSequences
	halfOwned         // the tokens that this rank owns
	halfFirstSequence // its number in the whole step
	halfStarts        // and all entries after it, as in ops.Batch
)

// halves is the memory that overlap adds to a shard. The first half works in the lower rows of the step's tensors. The second
// has the upper rows of the activations, and its own inputs, residual stream and choices.
type halves struct {
	described ops.Tensor // I32 [2, halfStarts + sequences + 1]
	host      []int32    // the same

	// spare has the residual stream. When that has gone back, the other results pass through it, since their two runs of rows may overlap.
	spare, choices ops.Tensor
	// perToken and perSequence have a row for each tensor that the functions of those names list.
	perToken, perSequence ops.Tensor
}

func (s *Shard) newHalves(a *ops.Arena, c ShardConfig) *halves {
	m, rows, rowBytes := s.model, c.Tokens/2, s.batch.residual.At(0).Size()
	for _, t := range s.batch.otherResults(m) {
		rowBytes = max(rowBytes, t.At(0).Size())
	}
	h := &halves{
		described: a.New(ops.I32, 2, halfStarts+c.Sequences+1),
		spare:     a.New(ops.U8, rows/m.place.ranks, rowBytes), choices: a.New(ops.I32, m.SparseLayers, rows/m.place.ranks, m.TopK),
		perToken: a.New(ops.I32, len(new(Step).perToken()), rows), perSequence: a.New(ops.I32, len(new(Step).perSequence()), c.Sequences),
	}
	h.host = make([]int32, h.described.Len())
	return h
}

// perToken lists the inputs that have an entry for each token, and perSequence those that have one for each sequence.
func (s *Step) perToken() []*ops.Tensor {
	b, w := &s.Batch, &s.WindowBatch
	return []*ops.Tensor{&s.Tokens, &b.Positions, &b.SlotMapping, &b.TokenTableStarts, &w.SlotMapping, &w.TokenTableStarts}
}

func (s *Step) perSequence() []*ops.Tensor {
	b := &s.Batch
	return []*ops.Tensor{&b.BlockTableStarts, &b.SequenceSlots, &b.Drafts, &b.SnapshotPositions, &b.SnapshotSlots, &s.WindowBatch.BlockTableStarts}
}

// Cut queues the description of the halves, for the next run of ForwardInHalves. Starts, decodes and prompts are those of the
// step's ops.Batch. The second half begins with token at, which is a multiple of the attention group's size, so that tokens keep
// their owners. Where the model has recurrent layers, it must not lie within a sequence whose draft is verified, nor within a
// PromptTile of one of the prompts.
func (s *Shard) Cut(b ops.Backend, starts []int32, decodes, prompts, at int) error {
	h, place, cut, sequences := s.halves, s.model.place, int32(at), len(starts)-1
	next, between := slices.BinarySearch(starts, cut)
	shared := next // the second half's first sequence
	if !between {
		shared--
	}
	describe := func(d []int32, first, end int, from, to int32) {
		d[halfTokens], d[halfOwned] = to-from, int32(ops.Share(int(to-from), place.rank, place.ranks))
		d[halfFirstSequence], d[halfSequences], d[halfDecodes] = int32(first), int32(end-first), int32(max(min(decodes, end)-first, 0))
		d[halfChunks], d[halfPrompts] = d[halfSequences]-d[halfDecodes], int32(max(end-max(first, sequences-prompts), 0))
		for i, start := range starts[first : end+1] {
			d[halfStarts+i] = min(max(start, from), to) - from
		}
	}
	describe(h.host, 0, next, 0, cut)
	describe(h.host[len(h.host)/2:], shared, sequences, cut, starts[sequences])
	return b.Write(h.described, ops.Bytes(h.host))
}

// ForwardInHalves is Forward with two-batch overlap, for a shard that has Halves. It leaves its results where Forward does.
func (s *Shard) ForwardInHalves(step Step) ([]ops.Op, error) {
	if s.halves == nil || step.Borrowed != nil {
		return nil, errors.New("two-batch overlap needs a shard with room for halves, and borrows no experts")
	}
	whole := s.newPass(step, s.batch)
	whole.embed()
	first, second := s.newHalf(step, 0), s.newHalf(step, 1)
	whole.add(second.takeInputs(first)...)
	first.layers()
	second.layers()
	if err := cmp.Or(first.err, second.err); err != nil {
		return nil, err
	}
	first.endTurn()
	second.endTurn()
	for i := range first.half.turns {
		whole.add(first.half.turns[i]...)
		whole.add(second.half.turns[i]...)
	}
	whole.add(second.returnResults(first)...)
	whole.add(s.countSaturated(step)...)
	return whole.list, nil
}

// Recut returns the operation that tells the second half of a step's last ForwardInHalves what its batch's Drafts now hold.
func (s *Shard) Recut(step Step) ops.Op { return s.newHalf(step, 1).takeSequences() }

// half is what a pass has that is one of two.
type half struct {
	index     int
	described ops.Tensor
	turns     [][]ops.Op // those that have ended
}

func (h *half) entry(i int) ops.Tensor { return h.described.Slice(i, i+1) }

// newHalf returns a pass that still has the whole step's inputs, which suit the first half.
func (s *Shard) newHalf(step Step, index int) *pass {
	h, ranks := &half{index: index, described: s.halves.described.At(index)}, s.model.place.ranks
	most := HalfTokens(step.Batch.Tokens.Max, ranks)
	for _, b := range []*ops.Batch{&step.Batch, &step.WindowBatch} {
		b.Tokens = ops.Count{Live: h.entry(halfTokens), Max: most}
		b.Decodes = ops.Count{Live: h.entry(halfDecodes), Max: min(b.Decodes.Max, most)}
		b.Chunks = ops.Count{Live: h.entry(halfChunks), Max: min(b.Chunks.Max, most)}
		b.Prompts = ops.Count{Live: h.entry(halfPrompts), Max: min(b.Prompts.Max, most)}
		b.Starts = h.described.Slice(halfStarts, halfStarts+min(b.Starts.Len(), most+1))
	}
	shard, batch := *s, s.batch.half(index)
	if index == 1 {
		batch.residual = s.halves.spare.View(0, ops.F32, batch.residual.Shape...)
	}
	if s.team != nil {
		shard.team = s.team.Half(index)
	}
	p := shard.newPass(step, batch)
	p.half, p.own = h, ops.Count{Live: h.entry(halfOwned), Max: ops.Share(most, 0, ranks)}
	return p
}

// half returns the lower or the upper rows.
func (a activations) half(index int) activations {
	rows := func(t ops.Tensor) ops.Tensor { return t.Slice(index*t.Dim(0)/2, (index+1)*t.Dim(0)/2) }
	h := activations{
		residual: rows(a.residual), owned: rows(a.owned), normed: rows(a.normed),
		scores: rows(a.scores), chosen: rows(a.chosen), chosenWeights: rows(a.chosenWeights), buffers: map[string]ops.Tensor{},
	}
	for name, t := range a.buffers {
		h.buffers[name] = rows(t)
	}
	return h
}

// takeInputs gives the second half tensors of its own, and returns the operations that fill them.
func (p *pass) takeInputs(first *pass) []ops.Op {
	list := []ops.Op{
		takeRun(p.Batch.Tokens, first.Batch.Tokens.Live, p.perToken(), p.halves.perToken),
		p.takeSequences(),
		ops.CopyRun{Rows: p.own, From: first.own.Live, In: []ops.Tensor{p.batch.residual}, Out: []ops.Tensor{p.residual}},
	}
	p.WindowBatch.Positions, p.WindowBatch.SequenceSlots, p.WindowBatch.Drafts = p.Batch.Positions, p.Batch.SequenceSlots, p.Batch.Drafts
	if p.Choices.Present() {
		p.Choices = p.halves.choices
	}
	return list
}

func (p *pass) takeSequences() ops.Op {
	sequences := ops.Count{Live: p.half.entry(halfSequences), Max: p.Batch.Starts.Len() - 1}
	return takeRun(sequences, p.half.entry(halfFirstSequence), p.perSequence(), p.halves.perSequence)
}

// takeRun replaces each input that is present by its row of room, and returns the operation that fills those.
func takeRun(rows ops.Count, from ops.Tensor, inputs []*ops.Tensor, room ops.Tensor) ops.Op {
	op := ops.CopyRun{Rows: rows, From: from}
	for i, t := range inputs {
		if t.Present() {
			own := room.At(i).Slice(0, rows.Max)
			op.In, op.Out, *t = append(op.In, *t), append(op.Out, own), own
		}
	}
	return op
}

// otherResults lists what is read after the layers besides the residual stream. Each has a row for a token that this rank owns.
func (a activations) otherResults(m *Model) (results []ops.Tensor) {
	if m.norm == nil { // the last stage has made the head's input
		results = append(results, a.owned)
	}
	for _, name := range []string{"streams", "taps"} {
		if t, ok := a.buffers[name]; ok && m.drafter != nil {
			results = append(results, t)
		}
	}
	return results
}

// returnResults returns the operations that put the second half's rows behind those of the first.
func (p *pass) returnResults(first *pass) []ops.Op {
	behind := func(in, out []ops.Tensor) ops.Op {
		return ops.CopyRun{Rows: p.own, To: first.own.Live, In: in, Out: out}
	}
	list := []ops.Op{behind([]ops.Tensor{p.residual}, []ops.Tensor{p.batch.residual})}
	wholes := p.batch.otherResults(p.model)
	for i, t := range p.otherResults(p.model) {
		spare := []ops.Tensor{p.halves.spare.View(0, t.DType, p.own.Max, t.Dim(1))}
		list = append(list, ops.CopyRun{Rows: p.own, In: []ops.Tensor{t}, Out: spare}, behind(spare, wholes[i:i+1]))
	}
	if p.Choices.Present() {
		var in, out []ops.Tensor
		for layer := range p.model.SparseLayers - p.model.Draft.SparseLayers {
			in, out = append(in, p.Choices.At(layer)), append(out, first.Choices.At(layer))
		}
		list = append(list, behind(in, out))
	}
	return list
}

// exchange takes tokens through a sparse layer's experts, as ep.Layer describes. A half yields to the other while they travel.
func (p *pass) exchange(x ep.Layer, t ep.Tokens, experts func(ep.Received) []ops.Op, sum ep.Sum, meanwhile []ops.Op) error {
	if p.half == nil {
		list, err := x.Apply(t, experts, sum, meanwhile...)
		p.add(list...)
		return err
	}
	stages, err := x.Stages(p.half.index, t, experts, sum, meanwhile...)
	for i, stage := range stages {
		if i > 0 {
			p.endTurn()
		}
		p.add(stage...)
	}
	return err
}

func (p *pass) endTurn() { p.half.turns, p.list = append(p.half.turns, p.list), nil }
