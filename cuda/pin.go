package cuda

import (
	"fmt"

	"github.com/shunt/shunt/ops"
)

// AllocShared implements ops.Pinner.
func (b *Backend) AllocShared(size int) (ops.Tensor, error) {
	pinned, err := b.allocPinned(size)
	if err != nil {
		return ops.Tensor{}, b.explain(fmt.Errorf("allocating %d bytes of pinned memory: %w", size, err))
	}
	clear(pinned)
	return ops.Tensor{DType: ops.U8, Shape: []int{size}, Host: pinned, Addr: pinned.Addr()}, nil
}

// Pin implements ops.Pinner.
func (b *Backend) Pin(t ops.Tensor) (_ ops.Tensor, err error) {
	if t.Addr, err = b.card.Pin(t.Host); err != nil {
		return ops.Tensor{}, b.explain(fmt.Errorf("pinning %v: %w", t, err))
	}
	b.cleanups = append(b.cleanups, func() error { return b.card.Unpin(t.Host) })
	return t, nil
}
