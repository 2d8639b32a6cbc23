package peer

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/shunt/shunt/ops"
)

// hostMemory shares a file's pages. A handle is its path.
type hostMemory struct{}

func (h hostMemory) Export(size int) (t ops.Tensor, handle []byte, free func() error, err error) {
	file, path, remove, err := createShared()
	if err != nil {
		return t, nil, nil, fmt.Errorf("creating shared memory: %w", err)
	}
	var unmap func() error
	if err = file.Truncate(int64(size)); err == nil {
		t, unmap, err = h.Import([]byte(path), size)
	}
	if err != nil {
		return t, nil, nil, errors.Join(err, remove())
	}
	return t, []byte(path), func() error { return errors.Join(unmap(), remove()) }, nil
}

func (hostMemory) Import(handle []byte, size int) (t ops.Tensor, unmap func() error, err error) {
	file, err := os.OpenFile(string(handle), os.O_RDWR, 0)
	if err != nil {
		return t, nil, err
	}
	defer file.Close()
	mapping, err := unix.Mmap(int(file.Fd()), 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return t, nil, fmt.Errorf("mapping %d bytes of shared memory: %w", size, err)
	}
	return ops.Tensor{DType: ops.U8, Shape: []int{size}, Host: mapping}, func() error { return unix.Munmap(mapping) }, nil
}
