package cuda

import "github.com/shunt/shunt/ops"

// OnOneMultiprocessor has a back end choose its tiles for one multiprocessor of some capability, which any operation fills.
func OnOneMultiprocessor(b ops.Backend, capability int) ops.Backend {
	t := &b.(*Backend).target
	t.multiprocessors, t.pairedShared = 1, pairedSharedMemory(capability)
	return b
}
