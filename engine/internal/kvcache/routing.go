package kvcache

import "github.com/shunt/shunt/ops"

// A request may ask which experts its tokens chose. Cached tokens are not computed again, so a page keeps the choices of its
// tokens once such a request has used it.

// WithRouting cuts some keys at the first page, from the given one on, that has no routing. Only the device keeps that.
func (c *Cache) WithRouting(keys []Key, from int) []Key {
	found := c.paged.find(keys, OnDevice)
	for i, id := range found {
		if i >= from && c.paged.pool.pages[id].routing == nil {
			return keys[:i]
		}
	}
	return keys[:min(len(keys), max(len(found), from))]
}

// Routing returns that of a sequence's page with the given index.
func (c *Cache) Routing(s *Seq, page int) []int16 {
	return c.paged.pool.pages[s.paged.pages[page]].routing
}

// KeepRouting gives their routing to the full pages among a sequence's first tokens. It asks only for those that have none.
func (c *Cache) KeepRouting(s *Seq, tokens int, routing func(from, to int) []int16) {
	for ; s.routed < min(tokens/ops.PageSize, len(s.paged.pages)); s.routed++ {
		if page := &c.paged.pool.pages[s.paged.pages[s.routed]]; page.routing == nil {
			page.routing = routing(s.routed*ops.PageSize, (s.routed+1)*ops.PageSize)
		}
	}
}
