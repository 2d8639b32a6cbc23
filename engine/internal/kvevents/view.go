package kvevents

import (
	"encoding/binary"
	"hash/maphash"

	"github.com/shunt/shunt/engine/internal/kvcache"
	"github.com/shunt/shunt/ops"
)

// view is what one subscriber has been told.
//
// A router knows a text by its salt and its tokens alone, and calls a page's worth of it a block. The cache may have that block in
// several pages, as it has one for each tenant. Removing any of them would hide the others, and all that follows them. So a block
// is stored in a medium with its first page there, and removed with its last.
type view struct {
	pages  map[pageID]location
	counts map[location]int32 // of pages

	// These belong to an update.
	events []event
	left   []location // by pages that still count there
}

// pageID is the start of a key's hash.
type pageID uint64

func idOf(key kvcache.Key) pageID { return pageID(binary.BigEndian.Uint64(key.Hash[:])) }

// location is a page's block, and the fastest tier that has the page.
type location struct {
	block uint64
	depth kvcache.Depth
}

func newView() *view { return &view{pages: map[pageID]location{}, counts: map[location]int32{}} }

var seed = maphash.MakeSeed()

// blockHash has its top bit set, since llm-d takes 0 for no parent, and older versions refuse a hash of fewer than eight bytes.
func blockHash(parent uint64, tokens []int32) uint64 {
	return maphash.Comparable(seed, [2]uint64{parent, maphash.Bytes(seed, ops.Bytes(tokens))}) | 1<<63
}

// update returns the events for what is news to the subscriber. A block that moves is stored before it is removed, since a router
// forgets the tokens of one that is in no medium.
func (v *view) update(all []kvcache.Changes) (events []event) {
	for _, changes := range all {
		for _, run := range changes.Used {
			v.store(run)
		}
		v.lower(changes.Evicted)
		v.remove()
	}
	events, v.events = v.events, nil
	return events
}

// store adds an event for each stretch of a run's blocks that is new on the device. A run whose parent is unknown waits for its
// next use.
func (v *view) store(run kvcache.Run) {
	var parent *uint64
	hash := maphash.String(seed, run.Salt)
	if run.Parent != nil {
		at, known := v.pages[idOf(*run.Parent)]
		if !known {
			return
		}
		parent, hash = &at.block, at.block
	}
	hashes := make([]uint64, len(run.Keys))
	for i := range hashes {
		hash = blockHash(hash, run.Tokens[i*ops.PageSize:][:ops.PageSize])
		hashes[i] = hash
	}
	for first := 0; first < len(hashes); {
		end := first
		for end < len(hashes) && v.place(idOf(run.Keys[end]), location{hashes[end], kvcache.OnDevice}) {
			end++
		}
		if end > first {
			tokens := run.Tokens[first*ops.PageSize : end*ops.PageSize]
			v.events = append(v.events, blockStored(hashes[first:end], parent, tokens, kvcache.OnDevice, run.Salt))
		}
		if first = end + 1; first < len(hashes) {
			parent = &hashes[end]
		}
	}
}

// lower adds events for the blocks that evictions bring to a slower medium.
func (v *view) lower(evictions []kvcache.Eviction) {
	var stored [len(mediums)][]uint64
	for _, e := range evictions {
		id := idOf(e.Key)
		if at, known := v.pages[id]; known && v.place(id, location{at.block, e.Depth}) {
			stored[e.Depth] = append(stored[e.Depth], at.block)
		}
	}
	for depth, hashes := range stored {
		if hashes != nil {
			v.events = append(v.events, blockStored(hashes, nil, []int32{}, kvcache.Depth(depth), ""))
		}
	}
}

// place notes where a page is now, and reports whether it is the first there.
func (v *view) place(id pageID, now location) (first bool) {
	if was, known := v.pages[id]; known {
		v.left = append(v.left, was)
	}
	if now.depth == kvcache.Nowhere {
		delete(v.pages, id)
		return false
	}
	v.pages[id] = now
	v.counts[now]++
	return v.counts[now] == 1
}

// remove adds events for the locations that their last page has left.
func (v *view) remove() {
	var removed [len(mediums)][]uint64
	for _, at := range v.left {
		if v.counts[at]--; v.counts[at] == 0 {
			delete(v.counts, at)
			removed[at.depth] = append(removed[at.depth], at.block)
		}
	}
	v.left = nil
	for depth, hashes := range removed {
		if hashes != nil {
			v.events = append(v.events, blockRemoved(hashes, kvcache.Depth(depth)))
		}
	}
}
