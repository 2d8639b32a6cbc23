package kvevents

import (
	"github.com/shunt/shunt/engine/internal/kvcache"
	"github.com/shunt/shunt/ops"
)

// event is a tag, and then the fields of vLLM's struct of that name, in order.
type event []any

// mediums has the names to which llm-d gives a weight by default.
var mediums = [kvcache.Nowhere]string{kvcache.OnDevice: "GPU", kvcache.InHostMemory: "CPU", kvcache.OnDisk: "STORAGE"}

// blockStored needs no tokens and no parent for blocks that are stored in another medium already. A salt is the first block's
// extra key.
func blockStored(hashes []uint64, parent *uint64, tokens []int32, at kvcache.Depth, salt string) event {
	e := event{"BlockStored", hashes, parent, tokens, ops.PageSize, nil, mediums[at], nil} // the nils are a LoRA's id and name
	if salt != "" && parent == nil {
		extraKeys := make([][]string, len(hashes))
		extraKeys[0] = []string{salt}
		e = append(e, extraKeys)
	}
	return e
}

func blockRemoved(hashes []uint64, from kvcache.Depth) event {
	return event{"BlockRemoved", hashes, mediums[from]}
}

func allBlocksCleared() event { return event{"AllBlocksCleared"} }
