package ops

// Pinner is a Backend that reaches host memory only where that is pinned.
type Pinner interface {
	// AllocShared returns zeroed host memory, with both Host and Addr, that lives until Close.
	AllocShared(size int) (Tensor, error)
	// Pin returns a tensor in host memory with an Addr too. The memory must outlive the back end.
	Pin(t Tensor) (Tensor, error)
}

// AllocShared returns zeroed bytes that both a back end and the host can compute on.
func AllocShared(b Backend, size int) (Tensor, error) {
	if pinner, ok := b.(Pinner); ok {
		return pinner.AllocShared(size)
	}
	return b.Alloc(U8, size)
}

// Pin returns a tensor in host memory as a back end addresses it.
func Pin(b Backend, t Tensor) (Tensor, error) {
	if pinner, ok := b.(Pinner); ok {
		return pinner.Pin(t)
	}
	return t, nil
}
