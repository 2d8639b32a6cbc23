package ops

// Arena allocates many tensors and keeps the first error. Without a Backend it only adds up their sizes,
// so that the code that allocates memory is also the code that plans it.
type Arena struct {
	Backend Backend
	Size    int64 // the bytes asked for so far
	Shared  int64 // and those of NewShared, which are the host's
	// Rounding is what a GPU's driver adds to Size, unless the tensors are packed.
	Rounding int64
	Err      error

	padded int    // Size, with each tensor rounded up to packedAlignment
	block  Tensor // what is left of Pack's
}

const (
	// DevicePage is the unit of a GPU's memory. Its driver gives whole ones to an allocation of more than half, and lets smaller ones share.
	DevicePage = 2 << 20
	// packedAlignment is that of those small allocations.
	packedAlignment = 512
)

// Pack has New cut tensors from one allocation, which has room for those that allocate asks a dry Arena for. That saves the
// Rounding, but such tensors cannot be shared with another process, and a sanitizer cannot tell one from the next.
func (a *Arena) Pack(allocate func(dry *Arena)) {
	var dry Arena
	if allocate(&dry); a.Backend != nil && a.Err == nil {
		a.block, a.Err = a.Backend.Alloc(U8, dry.padded)
	}
}

// New returns a zeroed tensor. Without a back end, or after an error, it has a shape but no memory.
func (a *Arena) New(dtype DType, shape ...int) Tensor {
	planned := Tensor{DType: dtype, Shape: shape}
	padded := (max(planned.Size(), 1) + packedAlignment - 1) &^ (packedAlignment - 1)
	a.Size, a.padded = a.Size+int64(planned.Size()), a.padded+padded
	if planned.Size() > DevicePage/2 {
		a.Rounding += int64(-planned.Size() & (DevicePage - 1))
	}
	if a.Backend == nil || a.Err != nil {
		return planned
	}
	if block := a.block; block.Present() && padded <= block.Len() {
		a.block = block.Slice(padded, block.Len())
		return block.View(0, dtype, shape...)
	}
	t, err := a.Backend.Alloc(dtype, shape...)
	if err != nil {
		a.Err = err
		return planned
	}
	return t
}

// NewShared is New in the memory that AllocShared gives.
func (a *Arena) NewShared(dtype DType, shape ...int) Tensor {
	planned := Tensor{DType: dtype, Shape: shape}
	a.Shared += int64(planned.Size())
	if a.Backend == nil || a.Err != nil {
		return planned
	}
	t, err := AllocShared(a.Backend, planned.Size())
	if err != nil {
		a.Err = err
		return planned
	}
	return t.View(0, dtype, shape...)
}

// Fill writes data to a tensor that New returned.
func (a *Arena) Fill(t Tensor, data []byte) {
	if a.Backend != nil && a.Err == nil {
		a.Err = a.Backend.Write(t, data)
	}
}
