package kvcache

import (
	"maps"
	"slices"

	"github.com/shunt/shunt/ops"
)

// Catalog follows which full pages a server holds, in any attention group and any tier. Like Tiers, it may not be used while
// groups plan. A Cache that no Catalog watches notes nothing.
type Catalog struct {
	caches []*Cache
	pools  [Nowhere][]*pool // of their Paged layers, by Depth
	lost   []Key            // with earlier caches
}

// Changes says what has become of a server's pages. The runs come first.
type Changes struct {
	// Used are the pages that sequences have filled, or have found in the cache. So a page may be named many times.
	Used []Run
	// Evicted are pages that have lost a copy, and that no device has now.
	Evicted []Eviction
}

// Eviction says which tier is the fastest that still has a page.
type Eviction struct {
	Key   Key
	Depth Depth
}

// Run is consecutive full pages of one sequence.
type Run struct {
	Parent *Key // nil at the sequence's start
	Keys   []Key
	Tokens []int32
	Salt   string
}

// Watch follows some caches and their tiers, in place of the earlier ones.
func (c *Catalog) Watch(caches []*Cache) {
	for _, p := range slices.Concat(c.pools[:]...) {
		c.lost = slices.AppendSeq(append(c.lost, p.dropped...), maps.Keys(p.byKey))
		p.watched, p.dropped = false, nil
	}
	c.caches, c.pools = caches, [Nowhere][]*pool{}
	for _, cache := range caches {
		pools := []*pool{cache.paged.pool}
		if below := cache.paged.below; below != nil {
			pools = append(pools, below.host.pool, below.disk.pool)
		}
		for depth, p := range pools {
			if !p.watched {
				p.watched, c.pools[depth] = true, append(c.pools[depth], p)
			}
		}
	}
}

// Changes returns those since the last call.
func (c *Catalog) Changes() (changes Changes) {
	for _, cache := range c.caches {
		for _, run := range cache.used {
			if n := slices.IndexFunc(run.Keys, func(key Key) bool { return c.depth(key) == Nowhere }); n >= 0 {
				run.Keys, run.Tokens = run.Keys[:n], run.Tokens[:n*ops.PageSize]
			}
			changes.Used = append(changes.Used, run)
		}
		cache.used = nil
	}
	note := func(dropped *[]Key) {
		for _, key := range *dropped {
			if depth := c.depth(key); depth > OnDevice {
				changes.Evicted = append(changes.Evicted, Eviction{key, depth})
			}
		}
		*dropped = nil
	}
	note(&c.lost)
	for _, pools := range c.pools {
		for _, p := range pools {
			note(&p.dropped)
		}
	}
	return changes
}

func (c *Catalog) depth(key Key) Depth {
	for depth, pools := range c.pools {
		if slices.ContainsFunc(pools, func(p *pool) bool { return p.has(key) }) {
			return Depth(depth)
		}
	}
	return Nowhere
}

// noteUse tells the Catalog of the full pages among a sequence's first tokens, once for each admission. It leaves out
// those of an output that no next turn can reuse.
func (c *Cache) noteUse(s *Seq, tokens []int32) {
	if s.PromptTile > 0 {
		tokens = tokens[:min(len(tokens), s.PromptTokens)]
	}
	keys := s.Keys(tokens)
	if len(keys) <= s.noted {
		return
	}
	run := Run{Keys: slices.Clone(keys[s.noted:]), Tokens: slices.Clone(tokens[s.noted*ops.PageSize : len(keys)*ops.PageSize]), Salt: s.Salt}
	if s.noted > 0 {
		run.Parent = new(keys[s.noted-1])
	}
	c.used, s.noted = append(c.used, run), len(keys)
}
