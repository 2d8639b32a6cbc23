package transfer

import (
	"slices"
	"testing"
	"testing/synctest"

	"github.com/shunt/shunt/engine/internal/kvcache"
	"github.com/shunt/shunt/ops"
)

func TestRoomGoesByPriorityAndThenInOrder(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		tiers := kvcache.NewTiers(kvcache.Layout{{Entries: 1}})
		p := &Peer{Config: Config{Wake: func() {}}}
		p.Use([]*Store{{Tiers: tiers}}, []*kvcache.Cache{kvcache.New([]kvcache.Spec{{}}, kvcache.Capacity{Pages: 1, Sequences: 1}, tiers)})
		var order []int
		var last *kvcache.Lease
		for i, priority := range []int{0, 0, 1, -1, 0, -2} {
			seq := &kvcache.Seq{Tenant: "aaaaab"[i : i+1]}
			a := &arrival{keys: seq.Keys(slices.Repeat([]int32{int32(i)}, ops.PageSize)), priority: priority}
			go func() {
				if p.awaitRoom(t.Context(), a) == nil {
					order, last = append(order, i), a.lease
				}
			}()
			synctest.Wait()
			p.Tend()
		}
		for range 5 {
			synctest.Wait()
			last.Release()
			p.Tend()
		}
		if synctest.Wait(); !slices.Equal(order, []int{0, 3, 1, 4, 5, 2}) {
			t.Errorf("the order is %v", order)
		}
	})
}
