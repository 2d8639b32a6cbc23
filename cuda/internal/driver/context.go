package driver

import (
	"errors"
	"unsafe"
)

// Context is a device's primary context. It lives until the process ends, and is safe for concurrent use.
type Context struct {
	handle uintptr

	Name            string
	Capability      int // 10 * major + minor
	Multiprocessors int
	PCIAddress      string // as sysfs writes it
}

// MakeCurrent gives the context to the calling thread, where other libraries look for it.
func (c *Context) MakeCurrent() error { return c.call(cu.CtxSetCurrent, c.handle) }

// EnablePeerAccess lets this context's kernels address another's memory.
func (c *Context) EnablePeerAccess(peer *Context) error {
	const alreadyEnabled = 704
	err := c.call(cu.CtxEnablePeerAccess, peer.handle, 0)
	if e, ok := errors.AsType[*Error](err); ok && e.Code == alreadyEnabled {
		return nil
	}
	return err
}

// Memory returns the device's free and total bytes.
func (c *Context) Memory() (free, total int64, err error) {
	err = c.call(cu.MemGetInfo, uintptr(unsafe.Pointer(&free)), uintptr(unsafe.Pointer(&total)))
	return free, total, err
}

// Alloc returns the address of device memory.
func (c *Context) Alloc(size int) (addr uint64, err error) {
	err = c.call(cu.MemAlloc, uintptr(unsafe.Pointer(&addr)), uintptr(size))
	return addr, err
}

// Free undoes Alloc.
func (c *Context) Free(addr uint64) error { return c.call(cu.MemFree, uintptr(addr)) }

// Pinned is page-locked host memory. Kernels reach it at the address that the host does.
type Pinned []byte

// Addr returns the address of the first byte.
func (p Pinned) Addr() uint64 { return uint64(uintptr(unsafe.Pointer(unsafe.SliceData(p)))) }

// deviceMap is the flag, of both ways to pin, that lets kernels reach the memory.
const deviceMap = 2

// AllocPinned returns pinned memory, not cleared.
func (c *Context) AllocPinned(size int) (Pinned, error) { return c.allocPinned(size, deviceMap) }

// AllocWriteCombined returns pinned memory that the host's caches do not hold. A device reads what the host has just written there
// faster, but the host itself reads it very slowly.
func (c *Context) AllocWriteCombined(size int) (Pinned, error) {
	const writeCombined = 4
	return c.allocPinned(size, deviceMap|writeCombined)
}

func (c *Context) allocPinned(size int, flags uintptr) (Pinned, error) {
	var p *byte
	if err := c.call(cu.MemHostAlloc, uintptr(unsafe.Pointer(&p)), uintptr(size), flags); err != nil {
		return nil, err
	}
	return unsafe.Slice(p, size), nil
}

// FreePinned undoes AllocPinned or AllocWriteCombined.
func (c *Context) FreePinned(p Pinned) error { return c.call(cu.MemFreeHost, uintptr(p.Addr())) }

// Pin locks memory from outside Go's heap, and returns the address at which kernels reach it. That need not be the host's.
func (c *Context) Pin(p Pinned) (addr uint64, err error) {
	if err = c.call(cu.MemHostRegister, uintptr(p.Addr()), uintptr(len(p)), deviceMap); err != nil {
		return 0, err
	} else if err = c.call(cu.MemHostGetDevicePointer, uintptr(unsafe.Pointer(&addr)), uintptr(p.Addr()), 0); err != nil {
		return 0, errors.Join(err, c.Unpin(p))
	}
	return addr, nil
}

// Unpin undoes Pin.
func (c *Context) Unpin(p Pinned) error { return c.call(cu.MemHostUnregister, uintptr(p.Addr())) }

// Element is what TMA counts a matrix's columns in, and what it adds.
type Element struct {
	dataType uintptr // a CUtensorMapDataType
	size     int
}

// The elements of a tensor map.
var (
	HalfWords = Element{1, 2}
	Floats    = Element{7, 4}
)

// MapMatrix returns the tensor map with which TMA moves boxes of a matrix to and from shared memory.
// Its rows are pitch bytes apart. A box is 128 bytes wide, and is swizzled by as many.
func (c *Context) MapMatrix(addr uint64, e Element, rows, rowBytes, pitch, boxRows int) ([]byte, error) {
	const size, alignment, boxBytes = 128, 128, 128
	const swizzle128, promote256 = 3, 3
	room := new([size + alignment]byte)
	dims, stride := [2]uint64{uint64(rowBytes / e.size), uint64(rows)}, uint64(pitch)
	box, steps := [2]uint32{uint32(boxBytes / e.size), uint32(boxRows)}, [2]uint32{1, 1}
	m := room[-uintptr(unsafe.Pointer(room))%alignment:][:size]
	return m, c.call(cu.TensorMapEncodeTiled, uintptr(unsafe.Pointer(&m[0])), e.dataType, 2, uintptr(addr),
		uintptr(unsafe.Pointer(&dims)), uintptr(unsafe.Pointer(&stride)), uintptr(unsafe.Pointer(&box)), uintptr(unsafe.Pointer(&steps)),
		0, swizzle128, promote256, 0)
}
