package models

import (
	"slices"

	"github.com/shunt/shunt/ops"
)

// CacheKind says how what a layer keeps grows with a sequence.
type CacheKind int

// The kinds of cache.
const (
	// Paged is a KV cache that keeps every token, in pages of ops.PageSize that a block table lists.
	Paged CacheKind = iota
	// Window is a KV cache in pages too, but only the last CacheSpec.Window tokens are read, so older pages may be freed.
	Window
	// State has a fixed size for each sequence slot. It can be copied, but not shared or cut back to an earlier token.
	State
)

// CacheSpec declares what one layer keeps between steps.
type CacheSpec struct {
	Kind    CacheKind
	Window  int // in tokens; 0 unless Kind is Window
	Tensors []TensorSpec
	// MostRead, unless 0, is the most tokens whose part of the cache one token reads, as with sparse attention.
	MostRead int

	ratio  int          // as in ops.EntryCache, or 0 for 1
	splits []cacheSplit // for each tensor, or nil
}

// TensorSpec describes one entry of a cache's tensor: a page or, for a State, a sequence slot. The tensor has a first
// axis for its entries.
type TensorSpec struct {
	DType ops.DType
	Shape []int
}

// EntryBytes returns the size of one page or, for a State, of one sequence slot.
func (c CacheSpec) EntryBytes() (bytes int64) {
	for _, t := range c.Tensors {
		bytes += int64(ops.Tensor{DType: t.DType, Shape: t.Shape}.Size())
	}
	return bytes
}

func (c CacheSpec) allocate(a *ops.Arena, room ShardConfig) (tensors []ops.Tensor) {
	entries := [...]int{Paged: room.Pages, Window: room.WindowPages, State: room.SequenceSlots}[c.Kind]
	for _, t := range c.Tensors {
		tensors = append(tensors, a.New(t.DType, slices.Concat([]int{entries}, t.Shape)...))
	}
	return tensors
}

// CacheSpecs returns the spec of each layer that keeps something, in the layers' order. Layers of one kind and window
// share a block table. The caller must not change the result.
func (m *Model) CacheSpecs() []CacheSpec { return m.needs.caches }

// CacheTensors returns the tensors of all layers of one kind, in the layers' order. The first axis of each is its entries.
func (s *Shard) CacheTensors(kind CacheKind) (tensors []ops.Tensor) {
	for layer, own := range s.caches {
		if s.model.needs.caches[layer].Kind == kind {
			tensors = append(tensors, own...)
		}
	}
	return tensors
}

// CacheBytes returns the size of one token in all Paged layers. There may be none.
func (m *Model) CacheBytes() int64 { return m.EntryBytes(Paged) / ops.PageSize }

// StateBytes returns the size of one sequence slot in all State layers.
func (m *Model) StateBytes() int64 { return m.EntryBytes(State) }

// CacheTraffic returns the bytes of all caches that a step moves for one sequence, whose context ends with the step's tokens.
func (m *Model) CacheTraffic(context, tokens int) (bytes int64) {
	for _, c := range m.needs.caches {
		read := context
		if c.Kind == Window {
			read = min(read, c.Window-1+tokens)
		}
		if c.MostRead > 0 {
			read = min(read, c.MostRead*tokens)
		}
		if c.Kind == State { // it is read and written
			read = 2 * ops.PageSize
		}
		bytes += int64(read) * c.EntryBytes() / int64(max(ops.PageSize, c.ratio)) // few pages hold an entry of a higher ratio
	}
	return bytes
}

// EntryBytes returns the size of one page, or of one sequence slot, in all layers of a kind.
func (m *Model) EntryBytes(kind CacheKind) (bytes int64) {
	for _, c := range m.needs.caches {
		if c.Kind == kind {
			bytes += c.EntryBytes()
		}
	}
	return bytes
}
