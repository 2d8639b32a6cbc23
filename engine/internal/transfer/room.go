package transfer

import (
	"context"
	"errors"
	"slices"

	"github.com/shunt/shunt/engine/internal/kvcache"
)

// Host memory is full when the server has a queue, whose prompts it holds. Computing one more would then hold up every rank, and
// would have to wait its turn too. So a transfer waits for room.

var errNoRoom = errors.New("this server's host memory has no room for the prompt")

// arrival is a prefix that wants room in host memory.
type arrival struct {
	keys     []kvcache.Key
	priority int
	keeper   <-chan struct{} // closed when its request lets go of all that was fetched for it

	settled chan struct{} // closed when it has these, or is not to wait for them
	store   *Store
	lease   *kvcache.Lease
}

// passes reports whether an arrival goes before an earlier one. As in the queue, a priority below 0 counts only within a tenant.
func (a *arrival) passes(earlier *arrival) bool {
	return a.priority < earlier.priority && (earlier.priority > 0 || a.keys[0].Owner == earlier.keys[0].Owner)
}

// awaitRoom gives an arrival its store and its lease.
func (p *Peer) awaitRoom(ctx context.Context, a *arrival) error {
	a.settled = make(chan struct{})
	p.later(func() {
		// A request that has room for one of its prompts would wait for itself.
		if p.keepers[a.keeper] > 0 || !p.fits(a) {
			p.reserve(a)
			close(a.settled)
			return
		}
		at := len(p.arrivals)
		for at > 0 && a.passes(p.arrivals[at-1]) {
			at--
		}
		p.arrivals = slices.Insert(p.arrivals, at, a)
	})
	select {
	case <-a.settled:
		if a.lease != nil {
			return nil
		}
	case <-ctx.Done():
		p.later(func() {
			p.arrivals = slices.DeleteFunc(p.arrivals, func(other *arrival) bool { return other == a })
			a.lease.Release()
		})
	}
	return errNoRoom
}

// reserveForArrivals is for Tend.
func (p *Peer) reserveForArrivals() {
	for len(p.arrivals) > 0 && (p.reserve(p.arrivals[0]) || !p.fits(p.arrivals[0])) {
		close(p.arrivals[0].settled)
		p.arrivals = slices.Delete(p.arrivals, 0, 1)
	}
}

func (p *Peer) fits(a *arrival) bool {
	return slices.ContainsFunc(p.stores, func(s *Store) bool { return s.Fits(a.keys) })
}

// reserve picks the store before any byte moves, so that each goes straight to the node whose ranks will read it. It reports whether
// any has room.
func (p *Peer) reserve(a *arrival) bool {
	tiers := kvcache.Destination(p.caches, a.keys)
	if i := slices.IndexFunc(p.stores, func(s *Store) bool { return s.Tiers == tiers }); i >= 0 {
		a.store, a.lease = p.stores[i], tiers.LeaseToReceive(a.keys)
	}
	return a.lease != nil
}
