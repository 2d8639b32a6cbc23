package driver

import (
	"runtime"
	"sync"
	"unsafe"

	"github.com/shunt/shunt/internal/dl"
)

var ipc struct {
	GetMemHandle   dl.Func `c:"cuIpcGetMemHandle"`
	OpenMemHandle  dl.Func `c:"cuIpcOpenMemHandle_v2"`
	CloseMemHandle dl.Func `c:"cuIpcCloseMemHandle"`
}

var loadIPC = sync.OnceValue(func() error {
	library, err := dl.Open("libcuda.so.1")
	if err != nil {
		return err
	}
	return library.Bind(&ipc)
})

// MemHandle is a CUipcMemHandle: the name of an allocation, for other processes.
type MemHandle [64]byte

// Export returns the handle of memory from Alloc.
func (c *Context) Export(addr uint64) (handle MemHandle, err error) {
	if err = loadIPC(); err == nil {
		err = c.call(ipc.GetMemHandle, uintptr(unsafe.Pointer(&handle)), uintptr(addr))
	}
	return handle, err
}

// Import maps another process's memory, with peer access if that is on another device.
func (c *Context) Import(handle MemHandle) (uint64, error) {
	const lazyEnablePeerAccess, handlePosition = 1, 1
	if err := loadIPC(); err != nil {
		return 0, err
	}
	var pinner runtime.Pinner
	defer pinner.Unpin()
	addr := new(uint64)
	pinner.Pin(addr)
	args := []uintptr{uintptr(unsafe.Pointer(addr)), lazyEnablePeerAccess}
	if code := ipc.OpenMemHandle.CallByValue(cu.CtxSetCurrent, c.handle, args, handlePosition, handle[:]); code != 0 {
		return 0, &Error{Call: ipc.OpenMemHandle.Name, Code: code}
	}
	return *addr, nil
}

// Unmap undoes Import.
func (c *Context) Unmap(addr uint64) error { return c.call(ipc.CloseMemHandle, uintptr(addr)) }
