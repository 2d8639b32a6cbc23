package driver

import (
	"fmt"
	"runtime"
	"unsafe"

	"github.com/shunt/shunt/internal/dl"
)

// Kernel is a loaded function. It stays loaded as long as its context lives.
type Kernel struct{ handle uintptr }

// Load loads a kernel from a cubin, and allows it the given bytes of dynamic shared memory.
func (c *Context) Load(cubin []byte, name string, shared int) (*Kernel, error) {
	const maxDynamicShared = 8
	var module uintptr
	k := &Kernel{}
	if err := c.call(cu.ModuleLoadData, uintptr(unsafe.Pointer(&module)), uintptr(unsafe.Pointer(&cubin[0]))); err != nil {
		return nil, err
	}
	err := c.call(cu.ModuleGetFunction, uintptr(unsafe.Pointer(&k.handle)), module, uintptr(unsafe.Pointer(dl.CString(name))))
	if err != nil {
		return nil, err
	}
	return k, c.call(cu.FuncSetAttribute, k.handle, maxDynamicShared, uintptr(shared))
}

// PreferCarveout asks that a kernel run with some percentage of the most shared memory that a multiprocessor can have.
// The rest is its L1 cache.
func (c *Context) PreferCarveout(k *Kernel, percent int) error {
	const preferredSharedMemoryCarveout = 9
	return c.call(cu.FuncSetAttribute, k.handle, preferredSharedMemoryCarveout, uintptr(percent))
}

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

// Launch is one run of a kernel.
type Launch struct {
	Grid            [2]int
	ClusterRows     int // the blocks along the grid's second axis that form a cluster, if more than one
	Threads, Shared int
	Args            [][]byte
	// PDL asks for a programmatic dependent launch: the kernel starts once the kernel before it allows, and not only
	// when that has ended.
	PDL bool
}

// launchConfig is CUlaunchConfig.
type launchConfig struct {
	grid, block   [3]uint32
	shared        uint32
	stream        uintptr
	attributes    *launchAttribute
	numAttributes uint32
}

// launchAttribute is CUlaunchAttribute.
type launchAttribute struct {
	id    uint64
	value [16]uint32
}

func (l Launch) attributes() (list []launchAttribute) {
	const clusterDimension, programmaticStreamSerialization = 4, 6
	if l.ClusterRows > 1 {
		list = append(list, launchAttribute{clusterDimension, [16]uint32{1, uint32(l.ClusterRows), 1}})
	}
	if l.PDL {
		list = append(list, launchAttribute{programmaticStreamSerialization, [16]uint32{1}})
	}
	return list
}

// Launch queues a kernel.
func (s Stream) Launch(k *Kernel, l Launch) error {
	var pinner runtime.Pinner
	defer pinner.Unpin()
	args := make([]*byte, len(l.Args))
	for i, arg := range l.Args {
		if err := s.c.checkArg(k, i, arg); err != nil {
			return err
		}
		args[i] = &arg[0]
		pinner.Pin(args[i])
	}
	config := launchConfig{
		grid: [3]uint32{uint32(l.Grid[0]), uint32(l.Grid[1]), 1}, block: [3]uint32{uint32(l.Threads), 1, 1},
		shared: uint32(l.Shared), stream: s.handle,
	}
	if attributes := l.attributes(); len(attributes) > 0 {
		config.attributes, config.numAttributes = &attributes[0], uint32(len(attributes))
		pinner.Pin(config.attributes)
	}
	return s.c.call(cu.LaunchKernelEx, uintptr(unsafe.Pointer(&config)), k.handle, uintptr(unsafe.Pointer(&args[0])), 0)
}

// checkArg holds an argument's size to its parameter's, where the driver tells that.
func (c *Context) checkArg(k *Kernel, i int, arg []byte) error {
	if !cu.FuncGetParamInfo.Found() {
		return nil
	}
	var offset, size int
	err := c.call(cu.FuncGetParamInfo, k.handle, uintptr(i), uintptr(unsafe.Pointer(&offset)), uintptr(unsafe.Pointer(&size)))
	if err == nil && size != len(arg) {
		return fmt.Errorf("argument %d has %d bytes, and its parameter %d", i, len(arg), size)
	}
	return err
}
