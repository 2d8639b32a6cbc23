package cluster

import "syscall"

// dieWithParent ends even a worker that is frozen, and so cannot see its socket close.
func dieWithParent() *syscall.SysProcAttr { return &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL} }
