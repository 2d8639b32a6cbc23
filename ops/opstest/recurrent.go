package opstest

import (
	"fmt"
	"slices"

	"github.com/shunt/shunt/ops"
)

// recurrent is a list of operations that keep a state for each sequence.
type recurrent struct {
	batch           ops.Batch
	states          []ops.Tensor // by sequence slot
	inputs, scratch []ops.Tensor // by token
	out             ops.Tensor
	stage           func() // optional: fills inputs that are no activations
	with            func(ops.Batch) []ops.Op
}

// spareSeqSlot is what blank entries of a batch name. No sequence has it.
const spareSeqSlot = 1

func (r *rig) stateBatch(most, rows int, decodeOnly, drafts bool) ops.Batch {
	b := r.batch(r.count(most), rows, decodeOnly)
	b.SequenceSlots = r.alloc("SequenceSlots", ops.I32, rows)
	if drafts {
		b.Drafts = r.alloc("Drafts", ops.I32, rows)
	} else if !decodeOnly {
		b.SnapshotPositions, b.SnapshotSlots = r.alloc("SnapshotPositions", ops.I32, rows), r.alloc("SnapshotSlots", ops.I32, rows)
	}
	return b
}

// decayLogs has heads forget at rates from very slow to fast.
func (r *rig) decayLogs(heads int) ops.Tensor {
	return fill(r.alloc("DecayLog", ops.F32, heads), func(h int) float64 { return 7*float64(h)/float64(heads) - 4 })
}

// seqSlots returns those that sequences may have, shuffled.
func (c recurrent) seqSlots(r *rig) []int {
	return slices.DeleteFunc(r.Perm(c.states[0].Dim(0)), func(seqSlot int) bool { return seqSlot == spareSeqSlot })
}

// test takes sequences through several steps. Now and then a new one gets a sequence slot, which then holds NaN.
func (c recurrent) test(r *rig) {
	poison(c.states...)
	most, room := c.batch.Tokens.Max, c.states[0].Dim(0)-1
	p, lengths := r.record(c.with(c.batch)...), make([]int, room+1)
	some := max(1, most*5/8-1)
	for i, run := range []replay{{live: most}, {}, {live: most}, {some, true}, {live: most}, {live: 1}} {
		decodes := run.live
		if c.batch.Chunks.Max > 0 {
			decodes = min(run.live, room) * (i % 4) / 4
		}
		now, seqSlots := step{decodes: decodes}, c.seqSlots(r)
		for left := run.live; left > 0; {
			n, seqSlot := len(now.sequences), seqSlots[len(now.sequences)]
			if i > 0 && n%4 == 2 || lengths[seqSlot] == 0 {
				lengths[seqSlot] = 0
				for _, state := range c.states {
					poison(state.At(seqSlot))
				}
			}
			q := sequence{cached: lengths[seqSlot], tokens: 1, seqSlot: seqSlot}
			switch chunk := n - decodes; {
			case chunk < 0:
			case n == room-1:
				q.tokens = left
			case chunk%2 == 1: // shorter than the convolution, mostly
				q.tokens = min(left, 1+r.IntN(3))
			default:
				q.tokens = left - r.IntN(left/2+1)
			}
			if c.batch.Drafts.Present() && (n+i)%3 != 0 {
				q.drafts = min(q.tokens-1, 1+r.IntN(5))
				if n >= decodes && q.cached > 0 && q.tokens <= ops.MaxDraft && r.IntN(2) == 0 {
					q.drafts = q.tokens
				}
			}
			now.sequences, left, lengths[seqSlot] = append(now.sequences, q), left-q.tokens, q.cached+q.tokens-q.drafts
		}
		if c.batch.SnapshotPositions.Present() {
			r.addSnapshots(now.sequences[decodes:], seqSlots[len(now.sequences):], lengths)
		}
		describe(c.batch, now, 0)
		for _, t := range c.inputs {
			r.activations(t, run)
		}
		if c.stage != nil {
			c.stage()
		}
		poison(c.scratch...)
		blank(c.out)
		r.check(fmt.Sprintf("step %d, %v%s", i, now, when(run.outliers, " with outliers")), p)
	}
}

// addSnapshots gives chunks the slots that a step leaves free, from which later steps may go on. Some positions lie at a chunk's
// edges or just outside them, as they do in a half of a step.
func (r *rig) addSnapshots(chunks []sequence, free, lengths []int) {
	for i, seqSlot := range free[:min(len(free), len(chunks))] {
		q := &chunks[i]
		tokens := 1 + r.IntN(q.tokens)
		if r.IntN(3) == 0 {
			tokens = []int{0, 1, q.tokens, q.tokens + 1}[r.IntN(4)]
		}
		q.snapshotPosition, q.snapshotSlot = q.cached+tokens, seqSlot
		if 0 < tokens && tokens <= q.tokens {
			lengths[seqSlot] = q.snapshotPosition
		}
	}
}

// chunkedSequences is how many sequences sameInChunks needs slots for.
const chunkedSequences = 4

func (c recurrent) sameInChunks(r *rig, maxima []int) {
	c.chunked(r, []sequence{{cached: 9, tokens: 11}, {tokens: 70}, {cached: 240, tokens: 37}, {tokens: 4}}).test(r, maxima)
}

func (c recurrent) chunked(r *rig, sequences []sequence) chunked {
	var before []ops.Tensor
	for _, state := range c.states {
		before = append(before, clone(r.normal(state, 1)))
	}
	return chunked{
		batch: c.batch, sequences: sequences, inputs: c.inputs, out: c.out, with: c.with,
		reset: func() {
			for i, seqSlot := range c.seqSlots(r) {
				sequences[i].seqSlot = seqSlot
				for j, state := range c.states {
					copy(state.At(seqSlot).Host, before[j].At(i).Host)
				}
			}
		},
	}
}
