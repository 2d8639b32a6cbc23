package kvcache

import (
	"math"
	"slices"

	"github.com/shunt/shunt/models"
	"github.com/shunt/shunt/ops"
)

// Lease keeps in host memory all the entries that a sequence needs to go on after a prefix, while they pass between two servers.
// Leases of the same prefix list their entries in the same order.
type Lease struct {
	Pages   int
	Entries []LeasedEntry

	tiers    *Tiers
	receives bool
	prompt   *Key // set by Keep
}

// LeasedEntry is one entry of a Lease.
type LeasedEntry struct {
	Region int
	Host   int32
	// Empty entries are for the receiver to fill. It sets Filled for each that it has.
	Empty, Filled bool

	key Key
}

// needed returns those of a prefix's keys whose entries a sequence needs of this kind, to go on after it.
func (s Spec) needed(keys []Key) []Key {
	switch s.Kind {
	case models.Window:
		return keys[s.FirstPage(len(keys)*ops.PageSize):]
	case models.State:
		return keys[max(0, len(keys)-1):]
	default:
		return keys
	}
}

// entry returns the one that a key has, or that is being filled for it.
func (t tier) entry(key Key) (id int32, ok bool) {
	if id, ok = t.byKey[key]; !ok {
		id, ok = t.incoming[key]
	}
	return id, ok
}

func (t tier) lacks(key Key) bool {
	_, ok := t.entry(key)
	return !ok
}

// Arriving reports whether an entry of any of some keys is on its way into host memory.
func (t *Tiers) Arriving(keys []Key) bool {
	return slices.ContainsFunc(t.shelves, func(s *shelf) bool {
		return len(s.host.incoming) > 0 && slices.ContainsFunc(keys, func(key Key) bool {
			_, coming := s.host.incoming[key]
			return coming
		})
	})
}

// Crowded reports whether less than a quarter of some kind's entries in host memory could be evicted.
func (t *Tiers) Crowded() bool {
	return slices.ContainsFunc(t.shelves, func(s *shelf) bool { return 4*s.host.available() < s.host.size })
}

// Reach returns the pages of the longest prefix of some keys that host memory has or is getting.
func (t *Tiers) Reach(keys []Key) int {
	if gap := slices.IndexFunc(keys, t.shelves[0].host.lacks); gap >= 0 {
		keys = keys[:gap]
	}
	for region := 1; region < len(t.shelves); region++ {
		if slices.ContainsFunc(t.Host[region].needed(keys), t.shelves[region].host.lacks) {
			keys, region = keys[:len(keys)-1], 0 // all are asked again
		}
	}
	return len(keys)
}

// LeaseToSend holds that prefix. Its entries may be read if none was Arriving.
func (t *Tiers) LeaseToSend(keys []Key) *Lease { return t.holdPresent(keys[:t.Reach(keys)]) }

// Destination returns the tiers into which a prompt should be fetched, or nil if none have room for it. They are those whose groups
// hold and expect the fewest pages, less what they have of the prompt. Those with no slot for another sequence come last.
func Destination(caches []*Cache, keys []Key) (best *Tiers) {
	type load struct{ groups, pages, freeSlots int }
	loads := map[*Tiers]load{}
	for _, c := range caches {
		held, _ := c.Usage()
		l := loads[c.tiers]
		loads[c.tiers] = load{l.groups + 1, l.pages + held, l.freeSlots + c.mostSequences - c.sequences}
	}
	least := 0
	for _, c := range caches { // in their order, which a map lacks
		t := c.tiers
		l, unseen := loads[t]
		if delete(loads, t); t == nil || !unseen || !t.hasRoom(keys) {
			continue
		}
		cost := (l.pages+t.expectedPages)/l.groups - t.Reach(keys)
		if l.freeSlots <= t.expected {
			cost += math.MaxInt32
		}
		if best == nil || cost < least {
			best, least = t, cost
		}
	}
	return best
}

// Fits reports whether host memory would have room for a prefix if nothing else were held.
func (t *Tiers) Fits(keys []Key) bool {
	for region, s := range t.shelves {
		if len(t.Host[region].needed(keys)) > s.host.size {
			return false
		}
	}
	return true
}

// hasRoom reports whether all of a prefix's entries could be held now.
func (t *Tiers) hasRoom(keys []Key) bool {
	for region, s := range t.shelves {
		room := s.host.available()
		for _, key := range t.Host[region].needed(keys) {
			if id, ok := s.host.entry(key); ok && s.host.pages[id].users > 0 {
				continue
			} else if room--; room < 0 {
				return false
			}
		}
	}
	return true
}

// Fetched reports whether a lease keeps a prompt for this cache and those that share its tiers.
func (c *Cache) Fetched(keys []Key) bool {
	return c.tiers != nil && len(keys) > 0 && c.tiers.fetched[keys[len(keys)-1]] > 0
}

// LeaseToReceive holds what host memory has of a prefix, and Empty entries for the rest. It is for the prefix's Destination.
func (t *Tiers) LeaseToReceive(keys []Key) *Lease {
	l := t.holdPresent(keys)
	for i := range l.Entries {
		if e := &l.Entries[i]; e.Host == absent {
			e.Host, e.Empty = t.shelves[e.Region].host.reserve(e.key)
		}
	}
	l.receives, t.expected, t.expectedPages = true, t.expected+1, t.expectedPages+l.Pages
	return l
}

// Keep makes the Filled entries of a lease that receives findable, and goes on holding them all for the prompt with the given keys.
func (l *Lease) Keep(keys []Key) {
	for i := range l.Entries {
		if e := &l.Entries[i]; e.Empty {
			host := l.tiers.shelves[e.Region].host
			host.share([]int32{e.Host})
			host.settle(e.key, e.Host, e.Filled)
			e.Empty = false
		}
	}
	l.prompt = new(keys[len(keys)-1])
	l.tiers.fetched[*l.prompt]++
}

// holdPresent leaves absent the entries that host memory lacks.
func (t *Tiers) holdPresent(keys []Key) *Lease {
	l := &Lease{Pages: len(keys), tiers: t}
	for region, s := range t.shelves {
		for _, key := range t.Host[region].needed(keys) {
			e := LeasedEntry{Region: region, Host: absent, key: key}
			if id, ok := s.host.entry(key); ok {
				e.Host = id
				s.host.share([]int32{id})
			}
			l.Entries = append(l.Entries, e)
		}
	}
	return l
}

// Release ends a lease, and makes its Filled entries findable. It does nothing for a nil Lease.
func (l *Lease) Release() {
	if l == nil {
		return
	}
	t := l.tiers
	if l.receives {
		t.expected, t.expectedPages = t.expected-1, t.expectedPages-l.Pages
	}
	if l.prompt != nil {
		if t.fetched[*l.prompt]--; t.fetched[*l.prompt] == 0 {
			delete(t.fetched, *l.prompt)
		}
	}
	for _, e := range slices.Backward(l.Entries) { // so that a prefix's end is evicted before its start
		if host := t.shelves[e.Region].host; e.Empty {
			host.settle(e.key, e.Host, e.Filled)
		} else if e.Host != absent {
			host.release([]int32{e.Host})
		}
	}
}
