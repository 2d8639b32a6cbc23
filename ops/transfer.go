package ops

import (
	"cmp"
	"io"
)

// Upload allocates a tensor and fills it.
func Upload[T any](b Backend, dtype DType, data []T, shape ...int) (Tensor, error) {
	t, err := b.Alloc(dtype, shape...)
	if err != nil {
		return Tensor{}, err
	}
	return t, b.Write(t, Bytes(data))
}

// Wait returns when a back end's queued work has ended, with its error.
func Wait(b Backend) error { return b.Read(nil, Tensor{})() }

// Download waits for queued work, and only then copies a tensor. A GPU's streams may share a queue for copies, in which one
// that waited behind an exchange could hold up the copies that bring that exchange's rows.
func Download[T any](b Backend, t Tensor) ([]T, error) {
	data := make([]byte, t.Size())
	return Elems[T](data), cmp.Or(Wait(b), b.Read(data, t)())
}

// Filler is a Backend with its own way to load weights. Fill queues the filling of a tensor from a reader, as Write would.
// Many goroutines may call it at once.
type Filler interface {
	Fill(dst Tensor, src io.ReaderAt) error
}

// Fill fills a tensor from a reader. Many goroutines may call it at once. A tensor in host memory needs no back end.
func Fill(b Backend, dst Tensor, src io.ReaderAt) error {
	if filler, ok := b.(Filler); ok {
		return filler.Fill(dst, src)
	}
	_, err := io.ReadFull(io.NewSectionReader(src, 0, int64(dst.Size())), dst.Host[:dst.Size()])
	return err
}

// Copier is a Backend whose tensors are not in host memory. Copy queues a copy, in order with its other work.
type Copier interface {
	Copy(dst, src Tensor) error
}

// Copy copies one of a back end's tensors to the start of another.
func Copy(b Backend, dst, src Tensor) error {
	if copier, ok := b.(Copier); ok {
		return copier.Copy(dst, src)
	}
	return b.Write(dst, src.Host[:src.Size()])
}
