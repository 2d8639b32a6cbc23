package kvcache

import (
	"testing"

	"github.com/shunt/shunt/models"
	"github.com/shunt/shunt/ops"
)

func TestLeases(t *testing.T) {
	tiers := NewTiers(Layout{
		{Spec: Spec{Kind: models.Paged}, Entries: 8}, {Spec: Spec{models.Window, 2 * ops.PageSize}, Entries: 8}, {Spec: Spec{Kind: models.State}, Entries: 2},
	})
	keys := new(Seq).Keys(make([]int32, 9*ops.PageSize))
	// fill borrows a prefix, fills the first of its empty entries, and returns how many there were.
	fill := func(pages, filled int) (empty int) {
		lease := tiers.LeaseToReceive(keys[:pages])
		defer lease.Release()
		for i := range lease.Entries {
			if e := &lease.Entries[i]; e.Empty {
				e.Filled, empty = empty < filled, empty+1
			}
		}
		if tiers.Arriving(keys) != (empty > 0) {
			t.Errorf("%d entries are empty, and Arriving says otherwise", empty)
		}
		return empty
	}
	for _, c := range []struct{ pages, filled, empty, leased int }{
		{3, 6, 3 + 2 + 1, 3},
		{6, 5, 3 + 2 + 1, 3}, // the snapshot does not come
		{6, 1, 1, 6},
		{6, 0, 0, 6},
	} {
		empty, lease := fill(c.pages, c.filled), tiers.LeaseToSend(keys)
		if lease.Release(); empty != c.empty || lease.Pages != c.leased {
			t.Errorf("%+v: %d entries were empty, and then %d pages leased", c, empty, lease.Pages)
		}
	}
	other := (&Seq{Salt: "other"}).Keys(make([]int32, 3*ops.PageSize))
	held := tiers.LeaseToSend(keys)
	if tiers.Fits(keys) || !tiers.Fits(other) || tiers.hasRoom(other) || !tiers.hasRoom(other[:2]) || !tiers.hasRoom(keys[:8]) {
		t.Error("with six pages of eight held, there is not room for just two more")
	}
	held.Release()
	for region, s := range tiers.shelves {
		if s.host.available() != s.host.size || len(s.host.incoming) > 0 {
			t.Errorf("region %d has %d entries available of %d", region, s.host.available(), s.host.size)
		}
	}
}
