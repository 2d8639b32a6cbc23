package generate

import (
	"context"
	"sync/atomic"

	"github.com/shunt/shunt/engine"
)

// transferrer is an Engine whose Limits may say KVTransfer, as [engine.Engine] is.
type transferrer interface {
	HandOver(r engine.Request) (ticket string)
	TakeOver(ctx context.Context, r engine.Request, ticket string) error
}

func (g *Generator) addTransfer(t *task, r *Request) error {
	if !r.HandOver && len(r.Tickets) == 0 {
		return nil
	}
	e, ok := g.engine.(transferrer)
	if !ok || !g.limits.KVTransfer {
		return t.refuse(CodeUnsupported, "kv_transfer_params", "needs an engine that transfers caches")
	}
	t.transfers, t.handOver, t.tickets = e, r.HandOver, r.Tickets
	return nil
}

// takeOver fetches the prompts' caches, once for all their choices. They come from one server, so it stops at a failure. The
// engine has logged that, and computes what it lacks. It holds what has come until all choices have begun.
func (t *task) takeOver(ctx context.Context) {
	if len(t.tickets) == 0 {
		return
	}
	if t.parsed != nil {
		t.parsed()
	}
	ctx, release := context.WithCancel(ctx)
	queued := new(atomic.Int64)
	queued.Store(int64(len(t.prompts) * t.n))
	t.choiceBegun = func() {
		if queued.Add(-1) == 0 {
			release()
		}
	}
	for i, ticket := range t.tickets[:min(len(t.tickets), len(t.prompts))] {
		if t.transfers.TakeOver(ctx, t.reading(t.prompts[i]), ticket) != nil {
			return
		}
	}
}

// tendTransfer sees each delta. It gives a ticket to the first of a prompt's first choice, if the request asks for that.
func (t *task) tendTransfer(d *Delta) {
	if d.First && t.choiceBegun != nil {
		t.choiceBegun()
	}
	if t.handOver && d.First && d.Index%t.n == 0 {
		d.Ticket = new(t.transfers.HandOver(t.reading(t.prompts[d.Index/t.n])))
	}
}
