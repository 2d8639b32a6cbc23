package kvcache

import (
	"slices"

	"github.com/shunt/shunt/ops"
)

// Swap copies entries between an attention group's devices and host memory, while steps run. The swaps of each direction must
// end in order.
//
// A swap out holds no entry of the device, and so delays nothing: if the entry is taken for something else meanwhile, its copy
// is dropped. A swap in fills entries of a sequence that has been admitted, and is Loading until then.
type Swap struct {
	Out   bool // to host memory
	Moves []Move
}

// Move is one entry of a Swap.
type Move struct{ Region, Device, Host int32 }

// swapping is a Cache's traffic with host memory.
type swapping struct {
	tiers     *Tiers // nil for none
	decided   []Swap // not yet handed out
	outs, ins [][]transit
	insDone   int
	// abandoned are sequences that were freed while they were loading. They keep what they hold until that has ended.
	abandoned []abandoned
}

// transit is a Move that has not ended.
type transit struct {
	Move
	key        Key
	generation uint32 // of the device's entry
}

type abandoned struct {
	Seq
	computed int
}

// Loading reports whether some of a sequence's prefix is still on its way to the device. It can take no step until then.
func (c *Cache) Loading(s *Seq) bool { return s.awaits > c.insDone }

// AwaitsSwap reports whether the end of a swap will let a sequence go on, or free some memory.
func (c *Cache) AwaitsSwap() bool { return len(c.ins) > 0 }

// HasSwaps reports whether Swaps has anything to do.
func (c *Cache) HasSwaps() bool {
	return len(c.decided) > 0 || slices.ContainsFunc(c.kinds, func(k *kind) bool { return len(k.offered) > 0 })
}

// Swaps returns those that have been decided since the last call. They may begin once all steps that are planned have ended.
func (c *Cache) Swaps() (swaps []Swap) {
	var out []transit
	for region, k := range c.kinds {
		for _, keys := range k.offered {
			out = c.keep(out, region, keys)
		}
		k.offered = nil
	}
	if out != nil {
		c.outs, c.decided = append(c.outs, out), append(c.decided, swapOf(out, true))
	}
	swaps, c.decided = c.decided, nil
	return swaps
}

// keep counts some keys as used in the lower tiers, and adds to a swap those that host memory lacks.
func (c *Cache) keep(out []transit, region int, keys []Key) []transit {
	k := c.kinds[region]
	for _, key := range slices.Backward(keys) {
		k.below.host.touch(key)
		k.below.disk.touch(key)
	}
	for _, key := range keys {
		if k.below.host.has(key) {
			c.tiers.write(region, key)
		} else if id, ok := k.pool.byKey[key]; ok {
			if host, ok := k.below.host.reserve(key); ok {
				out = append(out, transit{Move{int32(region), id, host}, key, k.pool.pages[id].generation})
			}
		}
	}
	return out
}

// swapIn follows an admission, and brings what the managers want.
func (c *Cache) swapIn(s *Seq) {
	var in []transit
	serial := c.insDone + len(c.ins) + 1
	for region, k := range c.kinds {
		for _, w := range k.wanted {
			in = append(in, transit{Move: Move{int32(region), w.entry, k.below.host.hold(w.key)}})
			k.pool.pages[w.entry].filledBy = serial
		}
		k.wanted = nil
	}
	if in != nil {
		s.awaits, c.ins, c.decided = serial, append(c.ins, in), append(c.decided, swapOf(in, false))
	}
}

func swapOf(all []transit, out bool) Swap {
	s := Swap{Out: out, Moves: make([]Move, len(all))}
	for i, t := range all {
		s.Moves[i] = t.Move
	}
	return s
}

// Swapped says that the oldest swap of a direction has ended on all ranks of the group. It reports false if none was under way.
func (c *Cache) Swapped(out bool) bool {
	switch {
	case out && len(c.outs) > 0:
		c.endSwapOut(true)
	case !out && len(c.ins) > 0:
		c.endSwapIn()
		c.abandoned = slices.DeleteFunc(c.abandoned, func(a abandoned) bool {
			if c.Loading(&a.Seq) {
				return false
			}
			c.Free(&a.Seq, a.computed)
			return true
		})
	default:
		return false
	}
	return true
}

func (c *Cache) endSwapOut(copied bool) {
	out := c.outs[0]
	c.outs = c.outs[1:]
	for _, t := range slices.Backward(out) { // so that a prefix's end is evicted before its start
		k := c.kinds[t.Region]
		k.below.host.settle(t.key, t.Host, copied && k.pool.pages[t.Device].generation == t.generation)
	}
	for _, t := range out {
		if c.kinds[t.Region].below.host.has(t.key) {
			c.tiers.write(int(t.Region), t.key)
		}
	}
}

func (c *Cache) endSwapIn() {
	for _, t := range slices.Backward(c.ins[0]) {
		c.kinds[t.Region].below.host.release([]int32{t.Host})
	}
	c.ins, c.insDone = c.ins[1:], c.insDone+1
}

// Close gives back to the tiers what the swaps of a Cache hold, once its ranks are lost and copy no more.
func (c *Cache) Close() {
	for len(c.outs) > 0 {
		c.endSwapOut(false)
	}
	for len(c.ins) > 0 {
		c.endSwapIn()
	}
}

// matchOnDisk returns the prefix that a sequence would have after a Recall, or an empty one if it cannot have that now.
func (c *Cache) matchOnDisk(s *Seq, keys []Key) Prefix {
	if c.tiers == nil || c.paged.below.disk.size == 0 || c.tiers.late > 0 || s.recall != nil {
		return Prefix{}
	}
	return c.match(keys[:min(len(keys), c.paged.below.host.size)], OnDisk)
}

// DiskWorth returns what a Recall would add to the Worth of the prefix that Match has found.
func (c *Cache) DiskWorth(s *Seq, keys []Key, found *Prefix) int {
	return max(0, c.matchOnDisk(s, keys).pages-found.pages) / 2
}

// Recall begins to bring a longer prefix than Match has found from the disk to host memory, and reports whether it did. The
// sequence should then wait while it is Recalling. Between two admissions it gets one such chance.
func (c *Cache) Recall(s *Seq, keys []Key, found *Prefix) bool {
	stored := c.matchOnDisk(s, keys)
	if stored.pages <= found.pages {
		return false
	}
	s.recall, s.beforeRecall = &DiskJob{Read: true}, found.pages
	for region, h := range stored.hits[:len(c.kinds)] {
		var missing []Key
		for i, id := range h.pages {
			if id == absent {
				missing = append(missing, keys[h.first+i])
			}
		}
		c.tiers.read(s.recall, region, missing)
	}
	c.tiers.jobs = append(c.tiers.jobs, s.recall)
	return true
}

// Recalling reports whether a sequence waits for the disk.
func (s *Seq) Recalling() bool { return s.recall != nil && !s.recall.over }

// Gains returns the tokens of a sequence's prefix that it would have had to compute but for each lower tier.
func (c *Cache) Gains(s *Seq, p *Prefix) (host, disk int) {
	if c.tiers == nil {
		return 0, 0
	}
	device := c.match(s.keys[:p.pages], OnDevice).pages
	withHost := p.pages
	if s.recall != nil {
		withHost = min(max(device, s.beforeRecall), p.pages)
	}
	return (withHost - device) * ops.PageSize, (p.pages - withHost) * ops.PageSize
}
