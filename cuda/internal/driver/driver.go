// Package driver is the part of CUDA's driver API that shunt uses. Every call's status becomes an error.
package driver

import (
	"cmp"
	"fmt"
	"os"
	"sync"
	"unsafe"

	"github.com/shunt/shunt/internal/dl"
)

var cu struct {
	Init             dl.Func `c:"cuInit"`
	DriverGetVersion dl.Func `c:"cuDriverGetVersion"`
	GetErrorName     dl.Func `c:"cuGetErrorName"`
	GetErrorString   dl.Func `c:"cuGetErrorString"`

	DeviceGetCount         dl.Func `c:"cuDeviceGetCount"`
	DeviceGet              dl.Func `c:"cuDeviceGet"`
	DeviceGetName          dl.Func `c:"cuDeviceGetName"`
	DeviceGetAttribute     dl.Func `c:"cuDeviceGetAttribute"`
	DevicePrimaryCtxRetain dl.Func `c:"cuDevicePrimaryCtxRetain"`
	CtxSetCurrent          dl.Func `c:"cuCtxSetCurrent"`
	CtxEnablePeerAccess    dl.Func `c:"cuCtxEnablePeerAccess"`

	MemGetInfo              dl.Func `c:"cuMemGetInfo_v2"`
	MemAlloc                dl.Func `c:"cuMemAlloc_v2"`
	MemFree                 dl.Func `c:"cuMemFree_v2"`
	MemHostAlloc            dl.Func `c:"cuMemHostAlloc"`
	MemFreeHost             dl.Func `c:"cuMemFreeHost"`
	MemHostRegister         dl.Func `c:"cuMemHostRegister_v2"`
	MemHostGetDevicePointer dl.Func `c:"cuMemHostGetDevicePointer_v2"`
	MemHostUnregister       dl.Func `c:"cuMemHostUnregister"`
	MemsetD8Async           dl.Func `c:"cuMemsetD8Async"`
	MemcpyHtoDAsync         dl.Func `c:"cuMemcpyHtoDAsync_v2"`
	MemcpyDtoHAsync         dl.Func `c:"cuMemcpyDtoHAsync_v2"`
	MemcpyDtoDAsync         dl.Func `c:"cuMemcpyDtoDAsync_v2"`
	TensorMapEncodeTiled    dl.Func `c:"cuTensorMapEncodeTiled"`

	StreamCreate       dl.Func `c:"cuStreamCreateWithPriority"`
	StreamDestroy      dl.Func `c:"cuStreamDestroy_v2"`
	StreamSynchronize  dl.Func `c:"cuStreamSynchronize"`
	StreamBeginCapture dl.Func `c:"cuStreamBeginCapture_v2"`
	StreamEndCapture   dl.Func `c:"cuStreamEndCapture"`
	EventCreate        dl.Func `c:"cuEventCreate"`
	EventDestroy       dl.Func `c:"cuEventDestroy_v2"`
	EventElapsedTime   dl.Func `c:"cuEventElapsedTime"`
	EventRecord        dl.Func `c:"cuEventRecord"`
	EventSynchronize   dl.Func `c:"cuEventSynchronize"`

	ModuleLoadData    dl.Func `c:"cuModuleLoadData"`
	ModuleGetFunction dl.Func `c:"cuModuleGetFunction"`
	FuncSetAttribute  dl.Func `c:"cuFuncSetAttribute"`
	FuncGetParamInfo  dl.Func `c:"cuFuncGetParamInfo" optional:""`
	LaunchKernelEx    dl.Func `c:"cuLaunchKernelEx"`

	GraphInstantiate dl.Func `c:"cuGraphInstantiateWithFlags"`
	GraphUpload      dl.Func `c:"cuGraphUpload"`
	GraphLaunch      dl.Func `c:"cuGraphLaunch"`
	GraphDestroy     dl.Func `c:"cuGraphDestroy"`
	GraphExecDestroy dl.Func `c:"cuGraphExecDestroy"`
}

// Driver is the loaded driver.
type Driver struct {
	Version int // the newest CUDA that it supports, as 1000 * major + 10 * minor
	Devices int // those visible to this process
}

// Load opens and starts the driver, once.
var Load = sync.OnceValues(func() (Driver, error) {
	library, err := dl.Open("libcuda.so.1")
	if err != nil {
		return Driver{}, err
	}
	if err := library.Bind(&cu); err != nil {
		return Driver{}, err
	}
	// With fewer hardware queues than ranks on a card, a rank's signal can queue behind the kernel that waits for it.
	const connections = "CUDA_DEVICE_MAX_CONNECTIONS"
	if os.Getenv(connections) == "" {
		if err := os.Setenv(connections, "32"); err != nil {
			return Driver{}, err
		}
	}
	var none *Context
	var version, devices int32
	if err := none.call(cu.Init, 0); err != nil {
		return Driver{}, err
	}
	err = cmp.Or(
		none.call(cu.DriverGetVersion, uintptr(unsafe.Pointer(&version))),
		none.call(cu.DeviceGetCount, uintptr(unsafe.Pointer(&devices))))
	return Driver{Version: int(version), Devices: int(devices)}, err
})

// Error is a call's status other than success.
type Error struct {
	Call string
	Code int
}

func (e *Error) Error() string {
	return fmt.Sprintf("%s: %s (%s, %d)", e.Call, describe(cu.GetErrorString, e.Code), describe(cu.GetErrorName, e.Code), e.Code)
}

func describe(f dl.Func, code int) string {
	var none *Context
	var text *byte
	if none.call(f, uintptr(code), uintptr(unsafe.Pointer(&text))) != nil {
		return "unknown"
	}
	return dl.GoString(text)
}

// call makes the context current, unless it is nil, and calls f. A context belongs to a thread, and a goroutine
// does not, so both happen in one crossing into C.
//
//go:uintptrescapes
//go:noinline
func (c *Context) call(f dl.Func, args ...uintptr) error {
	var first dl.Func
	var handle uintptr
	if c != nil {
		first, handle = cu.CtxSetCurrent, c.handle
	}
	if code := f.CallAfter(first, handle, args); code != 0 {
		return &Error{Call: f.Name, Code: code}
	}
	return nil
}
