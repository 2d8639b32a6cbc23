package tier

import (
	"crypto/rand"
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// newSharedFile returns a file in memory that has no name in any folder, and so ends with the last process that has it.
func newSharedFile(size int64) (*os.File, Handle, error) {
	fd, err := unix.MemfdCreate("shunt-cache-"+rand.Text(), unix.MFD_CLOEXEC)
	if err != nil {
		return nil, Handle{}, os.NewSyscallError("memfd_create", err)
	}
	h := Handle{Path: fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), fd), Size: size}
	file := os.NewFile(uintptr(fd), h.Path)
	h.Name, err = os.Readlink(h.Path)
	return file, h, errors.Join(err, file.Chmod(0o600), file.Truncate(size))
}

// advise asks for huge pages, which fill faster, and keeps the memory out of core dumps. A kernel may refuse both.
func advise(memory []byte) {
	_ = unix.Madvise(memory, unix.MADV_HUGEPAGE)
	_ = unix.Madvise(memory, unix.MADV_DONTDUMP)
}

// punchHole frees a part of a file. Some file systems cannot, such as NFS before version 4.2.
func punchHole(file *os.File, offset, size int64) error {
	return unix.Fallocate(int(file.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, offset, size)
}
