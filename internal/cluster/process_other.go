//go:build !linux

package cluster

import "syscall"

// dieWithParent has nothing to ask of this system. A worker exits when its socket closes.
func dieWithParent() *syscall.SysProcAttr { return nil }
