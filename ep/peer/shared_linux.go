package peer

import (
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// createShared returns a file with no name. It leaves nothing behind, and a container's small /dev/shm does not bound it.
func createShared() (file *os.File, path string, remove func() error, err error) {
	fd, err := unix.MemfdCreate("shunt-window", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, "", nil, err
	}
	file = os.NewFile(uintptr(fd), "window")
	return file, fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), fd), file.Close, nil
}
