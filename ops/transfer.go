package ops

import "io"

// Upload allocates a tensor and fills it.
func Upload[T any](b Backend, dtype DType, data []T, shape ...int) (Tensor, error) {
	t, err := b.Alloc(dtype, shape...)
	if err != nil {
		return Tensor{}, err
	}
	return t, b.Write(t, Bytes(data))
}

// Download waits for queued work and returns a copy of a tensor.
func Download[T any](b Backend, t Tensor) ([]T, error) {
	data := make([]byte, t.Size())
	return Elems[T](data), b.Read(data, t)()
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
