package engine

import (
	"errors"

	"github.com/shunt/shunt/ops"
)

// output is an event of a sequence, or its failure.
type output struct {
	seq   *sequence
	event Event
	err   error
}

func (o *output) last() bool { return o.err != nil || o.event.Finish != "" }

var errBroken = errors.New("no token can be drawn: the model's logits are not finite, or the constraint allows nothing")

// commit gives the sequences what was drawn for their rows.
func (b *batch) commit(res *result) {
	absorb(b.traces, res.routing)
	b.outputs = make([]output, 0, len(b.group.running))
	for i, r := range b.rows {
		seq, drawn := r.seq, res.drawn[i:i+1:i+1]
		broken := drawn[0].ID == ops.Broken
		if r.draft != nil {
			b.totals.DraftedTokens++
			// A draw that failed is made again in a step of its own, where the constraint keeps its reason.
			if seq.ended || broken || !seq.accept(r) {
				continue
			}
			b.totals.AcceptedTokens++
		}
		switch {
		case seq.ended:
		case broken:
			b.emit(seq, Event{}, errBroken)
		case r.scores:
			seq.scores = append(seq.scores, drawn...)
		default:
			e, err := seq.extend(drawn)
			b.emit(seq, e, err)
		}
	}
}

func (b *batch) emit(seq *sequence, e Event, err error) {
	b.outputs = append(b.outputs, output{seq, e, err})
	b.totals.OutputTokens += int64(len(e.Tokens))
	if b.outputs[len(b.outputs)-1].last() {
		if seq.group == nil {
			b.endedWaiting = append(b.endedWaiting, seq)
		}
		seq.end()
	}
}
