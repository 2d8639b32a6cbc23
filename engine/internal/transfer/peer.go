// Package transfer moves the cache of a prompt from one server's host memory to another's. Ranks take no part in it.
//
// The server that has computed a prompt holds its entries, and gives out a ticket. The two leaders then agree on what travels, each
// through its Peer, and the nodes that have and that want the entries move them, each with its Mover:
//
//	taking leader  request  ->  its Identity, and the keys of the prompt's pages
//	               <-  offer    how long a prefix of them there is, and which nodes lend its entries
//	taking node    pull     ->  on each of some lanes: which entries of that Loan it lacks, and which spans of them
//	               <-  consent, and then the bytes, over TLS or RDMA
//
// Every connection is TLS, in which both sides prove their Secret.
package transfer

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/shunt/shunt/engine/internal/kvcache"
	"github.com/shunt/shunt/engine/internal/tier"
)

// Config is what a Peer needs.
type Config struct {
	Mover    *Mover        // that of the leader's node, which listens. Tickets name its address
	Identity tier.Identity // equal for servers that can use each other's entries

	// Deadline is how long entries are held for a caller or for their request, and the longest that a transfer takes.
	Deadline time.Duration
	// Patience is the longest that one side waits for the other's next message.
	Patience time.Duration

	Wake func() // asks for a call of Tend
}

// Store is some host memory, and the nodes that have it: one, unless an attention group spans several.
type Store struct {
	*kvcache.Tiers
	Nodes []Node
}

// Node gives orders to one node's Mover. If that is out of reach they fail, and the Store's entries are not used again.
type Node interface {
	Source() Source
	// Lend returns when the entries can be pulled. The function ends the loan, and waits until nothing reads them.
	Lend(l Loan) (end func() Report, err error)
	Fetch(ctx context.Context, f Fetch) Report
}

// Stats has the fields of engine.TransferStatus, where they are described.
type Stats struct {
	Held                           int
	Handed, Expired, Taken, Failed int64
	SentBytes, ReceivedBytes       int64
	RDMABytes                      int64
}

// Peer is a leader's side of all its server's transfers. Any goroutine may use it, but only the owner of the Tiers calls Use, Tend
// and Close.
type Peer struct {
	Config
	life context.Context //nolint:containedctx // it ends with Close
	end  context.CancelFunc

	mu     sync.Mutex
	posted []chore
	stats  Stats

	// These belong to Tend.
	stores      []*Store
	caches      []*kvcache.Cache
	waiting     []chore
	arrivals    []*arrival              // that wait for room, in the order in which they get it
	keepers     map[<-chan struct{}]int // how many leases last until each context's end
	holds       map[string]hold
	heldEntries int // in the leases of all holds
}

// chore is work on the Tiers. It is tried again until it reports that it is done.
type chore func() (done bool)

// Start begins to answer other servers.
func Start(c Config) *Peer {
	p := &Peer{Config: c, holds: map[string]hold{}, keepers: map[<-chan struct{}]int{}}
	p.life, p.end = context.WithCancel(context.Background())
	c.Mover.peer.Store(p)
	return p
}

// Use names the server's host memory and its attention groups' caches, at the start and after each recovery.
func (p *Peer) Use(stores []*Store, caches []*kvcache.Cache) { p.stores, p.caches = stores, caches }

// Close ends all transfers.
func (p *Peer) Close() {
	p.end()
	for _, h := range p.holds {
		h.timer.Stop()
	}
}

// Stats returns the totals so far.
func (p *Peer) Stats() Stats {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.stats
}

func (p *Peer) count(change func(*Stats)) {
	p.mu.Lock()
	defer p.mu.Unlock()
	change(&p.stats)
}

// Tend does what transfers want of the Tiers. It must also follow the end of any copy into host memory.
func (p *Peer) Tend() {
	p.mu.Lock()
	posted := p.posted
	p.posted = nil
	p.mu.Unlock()
	done := func(c chore) bool { return c() }
	p.waiting = append(p.waiting, slices.DeleteFunc(posted, done)...)
	p.waiting = slices.DeleteFunc(p.waiting, done)
	p.reserveForArrivals()
}

func (p *Peer) post(c chore) {
	p.mu.Lock()
	p.posted = append(p.posted, c)
	p.mu.Unlock()
	p.Wake()
}

// later has Tend call a function, after all that were given before.
func (p *Peer) later(work func()) {
	p.post(func() bool {
		work()
		return true
	})
}

// await has Tend call a function once none of some keys' entries is on its way into host memory. If the context ends first, the
// function is not called after any that is then given to later.
func (p *Peer) await(ctx context.Context, keys []kvcache.Key, work func()) error {
	done := make(chan struct{})
	p.post(func() bool {
		if ctx.Err() != nil {
			return true
		} else if slices.ContainsFunc(p.stores, func(s *Store) bool { return s.Arriving(keys) }) {
			return false
		}
		work()
		close(done)
		return true
	})
	select {
	case <-done:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
