package transfer

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/shunt/shunt/engine/internal/kvcache"
)

// TakeOver brings into host memory what a ticket's server has of a prompt, given the keys of its pages, of which there must be
// some. It calls nobody unless the ticket was signed for those keys. The entries are held until the context ends, or for the Deadline.
// After an error, those that came whole are findable, and are not held.
//
// Where host memory is full it waits for room, lower priorities first, unless entries are held for the same context.
func (p *Peer) TakeOver(ctx context.Context, signed string, keys []kvcache.Key, priority int) error {
	moving, cancel := context.WithTimeout(ctx, p.Deadline)
	defer cancel()
	defer context.AfterFunc(p.life, cancel)()
	t, err := p.Mover.secret.verify(signed, keys[len(keys)-1], time.Now())
	if err == nil {
		var lease *kvcache.Lease
		if lease, err = p.fetch(moving, t, &arrival{keys: keys, priority: priority, keeper: ctx.Done()}); lease != nil {
			p.keep(ctx, lease, keys)
		}
		// Even a part should be findable before its request is queued. So should what another transfer is bringing.
		if err = errors.Join(err, p.await(moving, keys, func() {})); err != nil {
			err = fmt.Errorf("from %s: %w", t.Address, err)
		}
	}
	if err != nil {
		p.count(func(s *Stats) { s.Failed++ })
		return err
	}
	p.count(func(s *Stats) { s.Taken++ })
	return nil
}

func (p *Peer) keep(ctx context.Context, lease *kvcache.Lease, keys []kvcache.Key) {
	p.later(func() {
		lease.Keep(keys)
		p.keepers[ctx.Done()]++
	})
	queued, cancel := context.WithTimeout(ctx, p.Deadline)
	context.AfterFunc(queued, func() {
		cancel()
		p.later(func() {
			lease.Release()
			if p.keepers[ctx.Done()]--; p.keepers[ctx.Done()] == 0 {
				delete(p.keepers, ctx.Done())
			}
		})
	})
}

// shortPrompt is the most pages of a prompt in which recurrent layers may rightly have taken no snapshot: those of one tile.
const shortPrompt = 2

// fetch returns a lease whose entries are all filled, unless there was nothing to fetch.
func (p *Peer) fetch(ctx context.Context, t ticket, a *arrival) (*kvcache.Lease, error) {
	ctx, hangUp := context.WithCancel(ctx)
	defer hangUp()
	var o offer
	r := &request{Identity: p.Identity, Hold: t.Hold, Keys: a.keys}
	switch _, err := p.Mover.secret.call(ctx, t.Address, p.Patience, greeting{Request: r}, &o); {
	case err != nil:
		return nil, err
	case o.Refusal != "":
		return nil, errors.New(o.Refusal)
	case o.Pages < 0 || o.Pages > len(a.keys):
		return nil, fmt.Errorf("it offers %d pages of %d", o.Pages, len(a.keys))
	case o.Pages == 0 && len(a.keys) > shortPrompt:
		return nil, errors.New("its host memory has none of the prompt")
	case o.Pages == 0:
		return nil, nil
	}
	a.keys = a.keys[:o.Pages]
	if err := p.awaitRoom(ctx, a); err != nil {
		return nil, err
	} else if err := p.fill(ctx, a.store, a.lease, o); err != nil {
		p.later(a.lease.Release)
		return nil, err
	}
	return a.lease, nil
}

// fill has a store's nodes fetch a lease's empty entries. One is filled if every node has its part.
func (p *Peer) fill(ctx context.Context, store *Store, lease *kvcache.Lease, o offer) (err error) {
	order := Fetch{Loan: o.Loan, Sources: o.Sources}
	for i, e := range lease.Entries {
		if e.Empty {
			order.Entries = append(order.Entries, Entry{i, e.Region, e.Host})
		}
	}
	reports := make([]Report, len(store.Nodes))
	var nodes sync.WaitGroup
	for i, node := range store.Nodes {
		nodes.Go(func() { reports[i] = node.Fetch(ctx, order) })
	}
	nodes.Wait()
	for i, e := range order.Entries {
		lease.Entries[e.Index].Filled = !slices.ContainsFunc(reports, func(r Report) bool { return r.Filled == nil || !r.Filled[i] })
	}
	for _, r := range reports {
		p.count(func(s *Stats) { s.ReceivedBytes, s.RDMABytes = s.ReceivedBytes+r.Bytes, s.RDMABytes+r.RDMABytes })
		if r.Failure != "" {
			err = errors.Join(err, errors.New(r.Failure))
		}
	}
	return err
}
