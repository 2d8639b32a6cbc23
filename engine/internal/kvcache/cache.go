// Package kvcache decides which pages of an attention group's KV cache, and which recurrent states, belong to which
// sequence. It holds only their numbers: the tensors are the ranks'. It does no I/O and reads no clock.
//
// Each layer of a model declares what it keeps, as a models.CacheSpec. A Cache has one manager for each kind that occurs,
// and presents them as one, so its caller need not know which kinds there are. A sequence's life is:
//
//	Match, CanAdmit, Admit        find its cached prefix, and take the pages of all its known tokens
//	for each step:
//	    CanAllocate, Allocate     make room for new tokens
//	    Publish, Advance          give up what the next token no longer sees, and take a snapshot if one is due
//	    ChunkEnd, Prepare         get the block tables for the tokens that the step computes
//	    Publish                   offer its full pages to other sequences
//	Free                          when it ends or is preempted
//
// Each step also carries the copies that EndStep returns, and is followed by the Swaps with host memory: see Tiers.
//
// A new kind of cache is a models.CacheKind, a file here that implements manager, a case in New, in Spec.Entries and in
// Layout.Sized, and its part of Tables, which package protocol carries and package runner gives to the model.
package kvcache

import (
	"slices"

	"github.com/shunt/shunt/models"
	"github.com/shunt/shunt/ops"
)

// manager keeps one kind of cache for all sequences of an attention group.
type manager interface {
	// match finds the longest prefix of some pages after which a sequence could go on.
	match(keys []Key, d Depth) hit
	// canAdmit reports whether there is room for a sequence of so many tokens that begins with a hit, and for spare pages besides.
	canAdmit(h hit, tokens, spare int) bool
	// admit gives a hit's pages to a sequence that holds nothing.
	admit(s *Seq, h hit)

	// canAllocate and allocate secure the memory for a sequence's first tokens, so that prepare cannot fail for them.
	canAllocate(s *Seq, tokens int) bool
	allocate(s *Seq, tokens int)
	// chunkEnd returns where a chunk that could reach from start to end should stop.
	chunkEnd(s *Seq, start, end int) int
	// prepare fills in this kind's part of the tables, for a step that computes the positions before end.
	prepare(s *Seq, end int, t *Tables)
	// publish makes a sequence's pages findable, from first up to those that it counts as published.
	publish(s *Seq, first int)
	// advance releases what no token from the given position on reads.
	advance(s *Seq, position int)
	free(s *Seq, computed int)
}

// hit is a cached prefix of first+len(pages) pages. The first ones are no longer needed.
type hit struct {
	first int
	pages []int32 // some may be absent
	early bool    // it exists only after the step that is being planned
}

func (h hit) end() int { return h.first + len(h.pages) }

// Tables tells a rank where one sequence's cache lies, in one step.
type Tables struct {
	// The rank remembers the block table of the Paged layers. It cuts that to KeepPages, and adds NewPages.
	NewPages  []int32
	KeepPages int32
	// StateSlot is the sequence's entry in the State layers.
	StateSlot int32
	Snapshot  Snapshot
	// WindowPages is the block table of the Window layers, from the first page that the step's first token sees.
	WindowPages []int32
}

// Cache is all kinds of cache of one attention group.
type Cache struct {
	managers []manager
	kinds    []*kind       // theirs
	paged    *pagedManager // the first of them. It measures how full the cache is
	state    *stateManager // nil without State layers

	sequences, mostSequences int   // that hold anything
	used                     []Run // since a Catalog last looked
	swapping
}

// New returns an empty cache, given what Specs returned. The tiers may be nil.
func New(specs []Spec, room Capacity, tiers *Tiers) *Cache {
	c := &Cache{mostSequences: room.Sequences, swapping: swapping{tiers: tiers}}
	for region, spec := range specs {
		k := &kind{pool: newPool(spec.Entries(room))}
		if tiers != nil {
			k.below = tiers.shelves[region]
		}
		var m manager
		switch spec.Kind {
		case models.Paged:
			c.paged = &pagedManager{k}
			m = c.paged
		case models.Window:
			m = &windowManager{spec, k}
		case models.State:
			c.state = &stateManager{kind: k, spacing: room.SnapshotSpacing, coming: map[Key]bool{}}
			m = c.state
		}
		c.managers, c.kinds = append(c.managers, m), append(c.kinds, k)
	}
	return c
}

// HasState reports whether some layers are recurrent, so that a token which has been computed cannot be taken back.
func (c *Cache) HasState() bool { return c.state != nil }

// DraftRoom returns how many drafted tokens may follow a sequence's first so many, so that it does not leap past a snapshot.
func (c *Cache) DraftRoom(s *Seq, tokens int) int {
	if c.state == nil {
		return ops.MaxDraft
	}
	return c.state.draftRoom(s, tokens)
}

// Usage returns how many pages sequences hold, and how many there are.
func (c *Cache) Usage() (held, all int) {
	all = c.paged.pool.size
	return all - c.paged.pool.available(), all
}

// Prefix is the start of a sequence that every kind of cache has. It is valid until the cache next changes.
type Prefix struct {
	pages  int
	shared int // the pages that the sequence has in common with a cached text, which may be more
	hits   [maxKinds]hit
}

// Tokens returns the prefix's length.
func (p *Prefix) Tokens() int { return p.pages * ops.PageSize }

// Worth returns the prefix's pages, of which those that must be brought from host memory count for less.
func (p *Prefix) Worth() int { return p.pages - (p.pages-len(p.hits[0].resident()))/4 }

// Early reports whether the prefix exists only after the step that is being planned. A sequence cannot be admitted with it.
func (p *Prefix) Early() bool {
	return slices.ContainsFunc(p.hits[:], func(h hit) bool { return h.early })
}

// Match finds the longest cached prefix of the pages with the given keys, on the device and in host memory together.
func (c *Cache) Match(keys []Key) Prefix { return c.match(keys, InHostMemory) }

func (c *Cache) match(keys []Key, d Depth) Prefix {
	var p Prefix
	p.hits[0] = c.paged.match(keys, d)
	p.pages, p.shared = p.hits[0].end(), p.hits[0].end()
	// A kind that has a prefix need not have a shorter one, so all are asked again whenever one shortens it.
	for agreed := false; !agreed; {
		agreed = true
		for i, m := range c.managers {
			if p.hits[i].end() != p.pages {
				p.hits[i] = m.match(keys[:p.pages], d)
				p.pages, agreed = p.hits[i].end(), false
			}
		}
	}
	return p
}

// CanAdmit reports whether there is room for a sequence of so many tokens, and for spare pages besides.
func (c *Cache) CanAdmit(p *Prefix, tokens, spare int) bool {
	for i, m := range c.managers {
		if !m.canAdmit(p.hits[i], tokens, spare) {
			return false
		}
	}
	return c.sequences < c.mostSequences
}

// Admit gives a sequence its cached prefix, and the memory for so many tokens in all.
func (c *Cache) Admit(s *Seq, p *Prefix, tokens int) {
	c.sequences++
	s.recall, s.holding = nil, holding{prepared: p.Tokens(), published: p.pages, fork: p.shared * ops.PageSize}
	for i, m := range c.managers {
		m.admit(s, p.hits[i])
	}
	c.swapIn(s)
	c.Allocate(s, tokens)
}

// CanAllocate reports whether a sequence could grow to so many tokens.
func (c *Cache) CanAllocate(s *Seq, tokens int) bool {
	if tokens <= s.allocated {
		return true
	}
	for _, m := range c.managers {
		if !m.canAllocate(s, tokens) {
			return false
		}
	}
	return true
}

// Allocate makes room for a sequence to grow to so many tokens. CanAllocate must have allowed it.
func (c *Cache) Allocate(s *Seq, tokens int) {
	if tokens <= s.allocated {
		return
	}
	for _, m := range c.managers {
		m.allocate(s, tokens)
	}
	s.allocated = PagesFor(tokens) * ops.PageSize
}

// Advance comes before each step, with the number of tokens that are computed once all earlier steps have run. It releases
// what the next token does not see. The pages of a wrong draft stay, since the sequence's next tokens overwrite them.
func (c *Cache) Advance(s *Seq, computed int) {
	if c.Loading(s) {
		return
	}
	for _, m := range c.managers {
		m.advance(s, computed)
	}
	s.prepared = computed
}

// ChunkEnd returns where a chunk that could reach from start to end should stop, so that a snapshot can be taken there.
func (c *Cache) ChunkEnd(s *Seq, start, end int) int {
	for _, m := range c.managers {
		end = m.chunkEnd(s, start, end)
	}
	return end
}

// EndStep follows the planning of each step. It returns the copies that the ranks must make, in order, before its forward pass.
func (c *Cache) EndStep() []Copy {
	if c.state == nil {
		return nil
	}
	return c.state.endStep()
}

// Prepare fills in the tables for a step that computes a sequence's positions before end. They must reach the rank.
func (c *Cache) Prepare(s *Seq, end int, t *Tables) {
	for _, m := range c.managers {
		m.prepare(s, end, t)
	}
	s.prepared = end
}

// Publish offers for reuse the full pages among a sequence's first tokens. A page counts once a step that fills it is
// planned, since steps run in order, and attention writes a chunk's keys before it reads any.
func (c *Cache) Publish(s *Seq, tokens []int32) {
	if c.paged.pool.watched {
		c.noteUse(s, tokens)
	}
	first := s.published
	if len(tokens)/ops.PageSize <= first {
		return
	}
	s.published = len(s.Keys(tokens))
	for _, m := range c.managers {
		m.publish(s, first)
	}
}

// Free takes back all that a sequence holds, given its tokens that are computed once all planned steps have run. Its
// published pages stay findable until their space is needed.
func (c *Cache) Free(s *Seq, computed int) {
	defer s.Forget()
	if c.Loading(s) {
		c.abandoned = append(c.abandoned, abandoned{*s, computed})
		return
	}
	c.sequences--
	for _, m := range c.managers {
		m.free(s, computed)
	}
}

// Forget makes all of some tenants' entries on the device unfindable.
func (c *Cache) Forget(owners Owners) {
	for _, k := range c.kinds {
		k.pool.forgetOwners(owners)
	}
}

// Revoke makes the device's entries of some keys unfindable, and drops their copies that are on the way to host memory.
func (c *Cache) Revoke(keys []Key) {
	for _, k := range c.kinds {
		for _, key := range keys {
			if k.pool.forget(key); k.below != nil {
				delete(k.below.host.incoming, key)
			}
		}
	}
}
