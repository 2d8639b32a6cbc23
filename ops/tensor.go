package ops

import (
	"fmt"
	"slices"
	"unsafe"
)

// DType is the type of a tensor's elements.
type DType uint8

// The element types.
const (
	U8 DType = iota + 1
	BF16
	F32
	I32
	U64
	F16 // only for scales
)

// Size returns the bytes of one element.
func (d DType) Size() int {
	return [...]int{U8: 1, BF16: 2, F32: 4, I32: 4, U64: 8, F16: 2}[d]
}

// String returns a short name, such as "bf16".
func (d DType) String() string {
	return [...]string{"none", U8: "u8", BF16: "bf16", F32: "f32", I32: "i32", U64: "u64", F16: "f16"}[d]
}

// Tensor is a view of a dense, row-major array in a back end's memory.
// The zero Tensor stands for an optional operand that is absent.
type Tensor struct {
	DType DType
	Shape []int
	Host  []byte // the elements, on a back end that computes in host memory
	Addr  uint64 // their address, on one that does not
}

// Present reports whether t is more than the zero Tensor.
func (t Tensor) Present() bool { return t.DType != 0 }

// Len returns the number of elements.
func (t Tensor) Len() int {
	n := 1
	for _, d := range t.Shape {
		n *= d
	}
	return n
}

// Size returns the number of bytes.
func (t Tensor) Size() int { return t.Len() * t.DType.Size() }

// Dim returns the length of an axis; -1 is the last.
func (t Tensor) Dim(axis int) int {
	if axis < 0 {
		axis += len(t.Shape)
	}
	return t.Shape[axis]
}

// View reads t's memory, from a byte offset on, as another type and shape. It panics if they do not fit.
func (t Tensor) View(offset int, dtype DType, shape ...int) Tensor {
	v := Tensor{DType: dtype, Shape: shape}
	end := offset + v.Size()
	if offset < 0 || end > t.Size() {
		panic(fmt.Sprintf("ops: view %v at byte %d leaves %v", v, offset, t))
	}
	if t.Host != nil {
		v.Host = t.Host[offset:end:end]
	}
	if t.Addr != 0 {
		v.Addr = t.Addr + uint64(offset)
	}
	return v
}

// Slice returns entries lo to hi-1 of the first axis.
func (t Tensor) Slice(lo, hi int) Tensor {
	shape := slices.Clone(t.Shape)
	shape[0] = hi - lo
	return t.View(lo*t.stride(), t.DType, shape...)
}

// At returns entry i of the first axis, without that axis.
func (t Tensor) At(i int) Tensor { return t.View(i*t.stride(), t.DType, t.Shape[1:]...) }

func (t Tensor) stride() int { return Tensor{DType: t.DType, Shape: t.Shape[1:]}.Size() }

// String gives the type and the shape, as in "bf16[4 128]".
func (t Tensor) String() string { return fmt.Sprintf("%v%v", t.DType, t.Shape) }

// Elems returns bytes, such as a host tensor's, as elements of a type that holds no pointer.
func Elems[T any](b []byte) []T {
	var elem T
	if len(b) < int(unsafe.Sizeof(elem)) {
		return nil
	}
	return unsafe.Slice((*T)(unsafe.Pointer(unsafe.SliceData(b))), len(b)/int(unsafe.Sizeof(elem)))
}

// Bytes is the inverse of Elems.
func Bytes[T any](s []T) []byte {
	var elem T
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(s))), len(s)*int(unsafe.Sizeof(elem)))
}
