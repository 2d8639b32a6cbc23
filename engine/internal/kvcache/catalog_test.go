package kvcache

import (
	"maps"
	"math/rand/v2"
	"slices"
	"testing"
)

func TestCatalogFollowsGroupsAndTiers(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	tiers := newStack(4, 6, 9).tiers
	var catalog Catalog
	var groups [2]*stack
	told, evictions := map[Key]Depth{}, [Nowhere + 1]int{}
	for turn := range 2000 {
		if turn%100 == 0 { // a recovery
			for i := range groups {
				groups[i] = &stack{Cache: New([]Spec{{}}, Capacity{Pages: 4, Sequences: 4}, tiers)}
			}
			catalog.Watch([]*Cache{groups[0].Cache, groups[1].Cache})
		}
		group := groups[random.IntN(2)]
		group.run(random.Int32N(12), 1+random.IntN(4))
		switch random.IntN(20) {
		case 0:
			group.Forget(func(Owner) bool { return true })
		case 1:
			tiers.Forget(func(Owner) bool { return true })
		}
		changes := catalog.Changes()
		for _, run := range changes.Used {
			if !slices.Equal(new(Seq).Keys(run.Tokens), run.Keys) {
				t.Fatalf("turn %d: the tokens are not those of the keys", turn)
			}
			for _, key := range run.Keys {
				told[key] = OnDevice
			}
		}
		for _, e := range changes.Evicted {
			evictions[e.Depth]++
			if told[e.Key] = e.Depth; e.Depth == Nowhere {
				delete(told, e.Key)
			}
		}
		held := map[Key]Depth{}
		for i, p := range []*pool{tiers.shelves[0].disk.pool, tiers.shelves[0].host.pool, groups[0].paged.pool, groups[1].paged.pool} {
			for key := range p.byKey {
				held[key] = max(OnDisk-Depth(i), OnDevice)
			}
		}
		if !maps.Equal(told, held) {
			t.Fatalf("turn %d: told of %d pages, which are not the %d held", turn, len(told), len(held))
		}
		if random.IntN(2) == 0 {
			group.settle()
		}
	}
	if slices.Contains(evictions[InHostMemory:], 0) {
		t.Errorf("the evictions to each depth are %v", evictions)
	}
}

func TestCatalogLeavesOutOutputsThatRoundOtherwise(t *testing.T) {
	for tile, want := range map[int]int{0: 4, 32: 2} {
		c, tokens := newStack(4, 0, 0), pagesOf(1, 4)
		var catalog Catalog
		catalog.Watch([]*Cache{c.Cache})
		s := &Seq{PromptTokens: 40, PromptTile: tile}
		c.Admit(s, &Prefix{}, len(tokens))
		c.Publish(s, tokens)
		nextTurn := c.Match((&Seq{PromptTokens: 100, PromptTile: tile}).Keys(tokens))
		if told := len(catalog.Changes().Used[0].Keys); told != want || nextTurn.pages != want {
			t.Errorf("with tiles of %d, %d pages are announced and %d reused, want %d", tile, told, nextTurn.pages, want)
		}
	}
}

func TestUnwatchedCacheNotesNothing(t *testing.T) {
	c := newStack(2, 2, 2)
	for token := range int32(4) {
		c.run(token, 2)
		c.settle()
	}
	if c.used != nil || c.paged.pool.dropped != nil || c.paged.below.host.dropped != nil {
		t.Error("changes pile up")
	}
}
