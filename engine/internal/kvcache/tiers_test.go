package kvcache

import (
	"slices"
	"testing"

	"github.com/shunt/shunt/ops"
)

// The traffic of package sched's tests shows that no wrong entry comes back from a tier. These show which ones do.

type stack struct {
	*Cache
	stuck bool // the disk ends no job
}

func newStack(device, host, disk int) *stack {
	tiers := NewTiers(Layout{{Entries: host}})
	tiers.AddDisk(Layout{{Entries: disk}}, [][]Stored{nil})
	return &stack{Cache: New([]Spec{{}}, Capacity{Pages: device, Sequences: 4}, tiers)}
}

func pagesOf(token int32, n int) []int32 { return slices.Repeat([]int32{token}, n*ops.PageSize) }

// run computes some pages of one token.
func (c *stack) run(token int32, pages int) {
	s, tokens := &Seq{}, pagesOf(token, pages)
	c.Admit(s, &Prefix{}, len(tokens))
	c.Publish(s, tokens)
	c.Free(s, len(tokens))
}

// settle ends all copies.
func (c *stack) settle() {
	for _, swap := range c.Swaps() {
		c.Swapped(swap.Out)
	}
	for _, job := range c.tiers.Jobs() {
		for i := range job.Moves {
			job.Moves[i].Outcome = Moved
		}
		if !c.stuck {
			c.tiers.Finish(job)
		}
	}
}

func (c *stack) pagesAt(d Depth, token int32) int {
	return c.match(new(Seq).Keys(pagesOf(token, 99)), d).pages
}

func TestEachTierEvictsTheEndOfTheOldestPrefix(t *testing.T) {
	c := newStack(4, 9, 14)
	for token := range int32(4) {
		c.run(token, 4)
		c.settle()
	}
	for d, want := range map[Depth][4]int{OnDevice: {0, 0, 0, 4}, InHostMemory: {0, 1, 4, 4}, OnDisk: {2, 4, 4, 4}} {
		if got := [4]int{c.pagesAt(d, 0), c.pagesAt(d, 1), c.pagesAt(d, 2), c.pagesAt(d, 3)}; got != want {
			t.Errorf("down to tier %d there are %v pages, want %v", d, got, want)
		}
	}
}

func TestASwapOutHoldsNoPage(t *testing.T) {
	c := newStack(4, 9, 0)
	c.run(0, 4)
	c.Swaps()
	c.run(1, 3) // it takes the last three pages while they are being copied
	c.Swapped(true)
	if host, _ := c.tiers.Usage(0); host != 1 {
		t.Errorf("host memory has kept %d pages, want 1", host)
	}
}

func TestAStuckDiskLeavesHalfOfHostMemory(t *testing.T) {
	c := newStack(4, 8, 99)
	c.stuck = true
	for token := range int32(9) {
		c.run(token, 4)
		c.settle()
	}
	if host, disk := c.tiers.Usage(0); host != 8 || disk != 0 || !c.paged.below.host.has(new(Seq).Keys(pagesOf(8, 4))[3]) {
		t.Errorf("host memory has %d pages, or not the newest, and the disk %d", host, disk)
	}
}

func TestCrowdedHostMemoryReusesItsEntriesAndGrowsLater(t *testing.T) {
	c := newStack(4, 99, 0)
	for token, step := range []struct {
		crowded bool
		want    int
	}{{false, 4}, {true, 4}, {true, 4}, {false, 8}} {
		c.tiers.LimitGrowth(step.crowded)
		c.run(int32(token), 4)
		c.settle()
		if host := c.paged.below.host; len(host.pages) != step.want || !host.has(new(Seq).Keys(pagesOf(int32(token), 4))[3]) {
			t.Errorf("after prompt %d host memory has used %d entries, want %d with the newest", token, len(host.pages), step.want)
		}
	}
}
