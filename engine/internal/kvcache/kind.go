package kvcache

import "slices"

// Depth is a tier: the fastest that has an entry, or the slowest to which a search goes.
type Depth int

// The depths.
const (
	OnDevice Depth = iota
	InHostMemory
	OnDisk
	Nowhere
)

// absent stands for an entry that only a lower tier has.
const absent int32 = -1

// kind is what all managers have: the entries of one kind of cache on the device, and the way to those below it.
type kind struct {
	pool  *pool
	below *shelf // nil without tiers

	// Tiers are shared, and groups plan in parallel. So a manager only notes what it wants of them, and the Cache asks later.
	offered [][]Key
	wanted  []wanted
}

// wanted is an entry of the device that is to be filled from host memory.
type wanted struct {
	key   Key
	entry int32
}

// locate returns a key's entry on the device, or absent if a tier down to the given depth has it.
func (k *kind) locate(key Key, d Depth) (id int32, ok bool) {
	if id, ok := k.pool.byKey[key]; ok || k.below == nil {
		return id, ok
	}
	return absent, d >= InHostMemory && k.below.host.has(key) || d >= OnDisk && k.below.disk.has(key)
}

// find locates the first keys, up to one that is missing.
func (k *kind) find(keys []Key, d Depth) (found []int32) {
	for _, key := range keys {
		id, ok := k.locate(key, d)
		if !ok {
			break
		}
		found = append(found, id)
	}
	return found
}

// obtain gives a sequence a hit's pages. It puts new ones in place of those that are absent, which others may share at once.
func (k *kind) obtain(s *Seq, h hit) {
	k.pool.share(h.resident())
	for i, id := range h.pages {
		if id != absent {
			s.awaits = max(s.awaits, k.pool.pages[id].filledBy)
			continue
		}
		key := s.keys[h.first+i]
		h.pages[i] = k.pool.take()
		k.pool.publish(h.pages[i], key)
		k.wanted = append(k.wanted, wanted{key, h.pages[i]})
	}
}

// offer asks the lower tiers to keep the entries of some keys, or to count them as used if they have them.
func (k *kind) offer(keys []Key) {
	if k.below != nil && len(keys) > 0 {
		k.offered = append(k.offered, keys)
	}
}

// resident returns those of a hit's pages that the device has.
func (h hit) resident() []int32 {
	if !slices.Contains(h.pages, absent) {
		return h.pages
	}
	return slices.DeleteFunc(slices.Clone(h.pages), func(id int32) bool { return id == absent })
}
