package ops

import (
	"slices"
	"testing"
)

// addresses is a back end that only hands out addresses, a MiB apart.
type addresses struct {
	Backend
	sizes []int
}

func (b *addresses) Alloc(dtype DType, shape ...int) (Tensor, error) {
	t := Tensor{DType: dtype, Shape: shape, Addr: uint64(1+len(b.sizes)) << 20}
	b.sizes = append(b.sizes, t.Size())
	return t, nil
}

func TestPackedTensorsShareOneAllocation(t *testing.T) {
	allocate := func(a *Arena) []uint64 {
		return []uint64{a.New(F32, 3, 43).Addr, a.New(U8, 0).Addr, a.New(BF16, 256).Addr}
	}
	backend := &addresses{}
	a := &Arena{Backend: backend}
	a.Pack(func(dry *Arena) { allocate(dry) })
	got := append(allocate(a), a.New(U8, 7).Addr) // the last was not planned
	if want := []uint64{1 << 20, 1<<20 + 1024, 1<<20 + 1536, 2 << 20}; !slices.Equal(got, want) || !slices.Equal(backend.sizes, []int{2048, 7}) {
		t.Errorf("the tensors lie at %v in allocations of %v bytes, want %v", got, backend.sizes, want)
	}
}

func TestRoundingCountsOnlyLargeTensors(t *testing.T) {
	var a Arena
	for _, size := range []int{0, 7, 1 << 20, 4 << 20, 1<<20 + 1, 5 << 20} {
		a.New(U8, size)
	}
	if a.Rounding != 2<<20-1 {
		t.Errorf("the rounding is %d bytes", a.Rounding)
	}
}
