package engine

import "slices"

// batch is a group's part of a step.
type batch struct {
	group *group

	// What is left while it is planned.
	budget, scoreRows int
	decoding          bool

	forward   forward
	tokens    int // in forward
	extra     int // the tokens of decodes with drafts, besides one each
	rows      []row
	traces    []trace
	info      StepInfo
	preempted []*sequence // in no batch of this step, so the step before it is the last that may have their rows

	sample sample

	outputs      []output
	endedWaiting []*sequence // preempted while their last token was being drawn
	totals       Stats       // the counters of output
}

// row is a token whose logits are needed.
type row struct {
	seq      *sequence
	index    int // in the forward pass
	position int
	scores   bool    // the prompt's next token, in place of a draw
	draft    []int32 // the guessed tokens up to this one, if it is one
}

// plan schedules the sequences that are running: plain decodes, then those with drafts of the given lengths, then the rest of prompts.
func (b *batch) plan(drafts map[*sequence]int) {
	g := b.group
	b.preempted = g.grow()
	b.forward.chunks, b.rows = make([]chunk, 0, len(g.running)), make([]row, 0, len(g.running))
	for _, seq := range g.running {
		g.slide(seq)
	}
	for _, seq := range g.running {
		if seq.backlog() == 1 && drafts[seq] == 0 {
			b.decode(seq, nil)
		}
	}
	for _, seq := range g.running {
		if n := drafts[seq]; n > 0 {
			b.decode(seq, g.draft(seq, n))
		}
	}
	for _, seq := range g.running {
		if seq.backlog() > 1 {
			b.prefill(seq)
		}
	}
}

// decode schedules a sequence's whole backlog, and a draft after it.
func (b *batch) decode(seq *sequence, draft []int32) {
	n := seq.backlog()
	b.schedule(seq, n, draft)
	b.budget, b.scoreRows, b.decoding = b.budget-n-len(draft), b.scoreRows-len(draft), true
}

// prefill schedules as much of a sequence's backlog as there is room for. While others decode, tokens deep
// in a context count for more, so that a long prompt does not stretch the time between their tokens.
func (b *batch) prefill(seq *sequence) {
	cost := 1
	if b.decoding {
		cost += seq.computed / b.group.span
	}
	n := min(seq.backlog(), (max(b.budget, 0)+cost-1)/cost)
	if seq.scoring() {
		n = min(n, seq.scored-seq.computed+b.scoreRows)
	}
	if n > 0 {
		b.schedule(seq, n, nil)
		b.budget -= n * cost
	}
}

// schedule adds a sequence's next n tokens, and a draft, which counts as computed only once it is accepted.
func (b *batch) schedule(seq *sequence, n int, draft []int32) {
	start, end := seq.computed, seq.computed+n
	c := chunk{
		seat: seq.seat, start: start, drafts: len(draft),
		keepPages: seq.sentPages, newPages: seq.pages[seq.sentPages:], windowPages: b.group.reach(seq, end+len(draft)),
	}
	switch {
	case seq.drawing > 0:
		c.tokens = b.group.lastDrawn[seq.seat:][:1]
	case len(draft) > 0:
		c.tokens = slices.Concat(seq.tokens[start:end], draft)
	default:
		c.tokens = seq.tokens[start:end]
	}
	b.forward.chunks = append(b.forward.chunks, c)
	first := b.tokens - start
	if seq.routing.width > 0 {
		b.traces = append(b.traces, trace{span{b.tokens, len(c.tokens)}, seq, start})
	}
	b.tokens += len(c.tokens)

	for ; seq.scoring() && seq.scored < end; seq.scored++ {
		b.rows = append(b.rows, row{seq: seq, index: first + seq.scored, position: seq.scored, scores: true})
		b.scoreRows--
	}
	if end == seq.length() {
		b.rows = append(b.rows, row{seq: seq, index: first + end - 1, position: end - 1})
		seq.drawing++
	}
	for i := range draft {
		b.rows = append(b.rows, row{seq: seq, index: first + end + i, position: end + i, draft: draft[:i+1]})
	}
	seq.computed, seq.sentPages = end, len(seq.pages)

	b.info.ContextTokens += end
	if n == 1 || len(draft) > 0 {
		seq.publish(start) // no other decode may read this token in this step
		b.info.Decodes++
		b.extra += len(c.tokens) - 1
	} else {
		seq.publish(end)
		b.info.PrefillTokens += n
	}
}
