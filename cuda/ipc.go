package cuda

import (
	"errors"
	"fmt"

	"github.com/shunt/shunt/cuda/internal/driver"
	"github.com/shunt/shunt/ops"
)

// Export allocates zeroed bytes that other processes can Import by the handle. Close does not free them: call free once
// all have unmapped them, or never.
func (b *Backend) Export(size int) (t ops.Tensor, handle []byte, free func() error, err error) {
	// The driver exports whole blocks, so nothing else may lie in them.
	const block = 2 << 20
	addr, err := b.card.Alloc(ceilDiv(size, block) * block)
	if err != nil {
		return t, nil, nil, b.explain(fmt.Errorf("allocating %d bytes: %w", size, err))
	}
	t, free = ops.Tensor{DType: ops.U8, Shape: []int{size}, Addr: addr}, func() error { return b.explain(b.card.Free(addr)) }
	name, err := b.card.Export(addr)
	if err = errors.Join(b.explain(err), b.Clear(t)); err != nil {
		return ops.Tensor{}, nil, nil, errors.Join(err, free())
	}
	return t, name[:], free, nil
}

// Import maps what another process has exported, on this card or on one to which it has peer access.
func (b *Backend) Import(handle []byte, size int) (t ops.Tensor, unmap func() error, err error) {
	if len(handle) != len(driver.MemHandle{}) {
		return t, nil, b.explain(errors.New("that memory is not a GPU's"))
	}
	addr, err := b.card.Import(driver.MemHandle(handle))
	if err != nil {
		return t, nil, b.explain(fmt.Errorf("%w; `nvidia-smi topo -p2p w` shows which cards have peer access", err))
	}
	return ops.Tensor{DType: ops.U8, Shape: []int{size}, Addr: addr}, func() error { return b.explain(b.card.Unmap(addr)) }, nil
}
