//go:build unix

package batch

import (
	"errors"
	"os"
	"syscall"
)

// tryLock claims f until it is closed, and reports false if another has. A file system without locks grants all claims.
func tryLock(f *os.File) bool {
	return !errors.Is(syscall.Flock(int(f.Fd()), syscall.LOCK_EX|syscall.LOCK_NB), syscall.EWOULDBLOCK)
}
