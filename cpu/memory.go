package cpu

import (
	"slices"
	"unsafe"

	"github.com/shunt/shunt/ops"
)

// largeWrite is the size from which a write is taken to be of weights.
const largeWrite = 256 << 10

// mapping is an allocation that has not been given huge pages.
type mapping []byte

func (m mapping) holds(part []byte) bool {
	return uintptr(unsafe.Pointer(&part[0]))-uintptr(unsafe.Pointer(&m[0])) < uintptr(len(m))
}

// Alloc implements ops.Backend.
func (b *Backend) Alloc(dtype ops.DType, shape ...int) (ops.Tensor, error) {
	t, err := b.Device.Alloc(dtype, shape...)
	if err == nil && dtype.Size() <= ops.BF16.Size() && t.Size() >= largeWrite {
		b.mappings = append(b.mappings, t.Host)
	}
	return t, err
}

// Write implements ops.Backend. All threads share a large copy, most of whose time goes on page faults.
func (b *Backend) Write(dst ops.Tensor, src []byte) error {
	if len(src) < largeWrite {
		return b.Device.Write(dst, src)
	}
	const piece = 2 << 20
	to := dst.Host[:len(src)]
	b.willFill(to)
	b.pool.share(jobFunc(func(_ *worker, lo, hi int) {
		copy(to[lo*piece:], src[lo*piece:min(hi*piece, len(src))])
	}), ceilDiv(len(src), piece))
	return nil
}

// willFill asks for huge pages for the allocation around part, if part is large. Weights are filled in bulk
// and stream faster from huge pages; the cache is not, and goes on being committed a small page at a time.
func (b *Backend) willFill(part []byte) {
	if len(part) < largeWrite {
		return
	}
	if i := slices.IndexFunc(b.mappings, func(m mapping) bool { return m.holds(part) }); i >= 0 {
		adviseHugePages(b.mappings[i])
		b.mappings = slices.Delete(b.mappings, i, i+1)
	}
}
