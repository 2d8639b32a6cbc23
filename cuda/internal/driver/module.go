package driver

import (
	"unsafe"

	"github.com/shunt/shunt/internal/dl"
)

// LoadModule loads a cubin with several kernels, and returns its CUmodule and each kernel, ready to run.
func (c *Context) LoadModule(cubin []byte, names []string) (module uintptr, kernels map[string]*Kernel, err error) {
	if err := c.call(cu.ModuleLoadData, uintptr(unsafe.Pointer(&module)), uintptr(unsafe.Pointer(&cubin[0]))); err != nil {
		return 0, nil, err
	}
	kernels = map[string]*Kernel{}
	for _, name := range names {
		k := &Kernel{}
		if err := c.call(cu.ModuleGetFunction, uintptr(unsafe.Pointer(&k.handle)), module, uintptr(unsafe.Pointer(dl.CString(name)))); err != nil {
			return 0, nil, err
		}
		kernels[name] = k
	}
	return module, kernels, nil
}

// MakeCurrent gives the context to the calling thread, where other libraries look for it.
func (c *Context) MakeCurrent() error { return c.call(cu.CtxSetCurrent, c.handle) }

// Handle returns the CUstream.
func (s Stream) Handle() uintptr { return s.handle }
