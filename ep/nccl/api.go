package nccl

import (
	"fmt"
	"math"
	"sync"
	"unsafe"

	"github.com/shunt/shunt/internal/dl"
)

var api struct {
	GetErrorString     dl.Func `c:"ncclGetErrorString"`
	GetLastError       dl.Func `c:"ncclGetLastError"`
	GetUniqueID        dl.Func `c:"ncclGetUniqueId"`
	CommInitRankConfig dl.Func `c:"ncclCommInitRankConfig"`
	CommGetAsyncError  dl.Func `c:"ncclCommGetAsyncError"`
	CommAbort          dl.Func `c:"ncclCommAbort"`
	GroupStart         dl.Func `c:"ncclGroupStart"`
	GroupEnd           dl.Func `c:"ncclGroupEnd"`
	Send               dl.Func `c:"ncclSend"`
	Recv               dl.Func `c:"ncclRecv"`

	// A library that has the last of these has them all.
	MemAlloc            dl.Func `c:"ncclMemAlloc" optional:""`
	MemFree             dl.Func `c:"ncclMemFree" optional:""`
	CommWindowRegister  dl.Func `c:"ncclCommWindowRegister" optional:""`
	TeamLsa             dl.Func `c:"ncclTeamLsa" optional:""`
	DevCommCreate       dl.Func `c:"ncclDevCommCreate" optional:""`
	CommQueryProperties dl.Func `c:"ncclCommQueryProperties" optional:""`
	GetLsaDevicePointer dl.Func `c:"ncclGetLsaDevicePointer" optional:""`
}

var bind = sync.OnceValues(func() (dl.Copy, error) {
	library, err := load()
	if err != nil {
		return dl.Copy{}, err
	}
	return library, library.Bind(&api)
})

// Values of nccl.h.
const (
	statusInProgress = 7
	typeUint8        = 1
	strictOrdering   = 2
	apiMagic         = 0xcafebeef
)

type uniqueID [128]byte

// config is ncclConfig_t as it first was. The library gives later fields their defaults.
type config struct {
	size                     uintptr
	magic, version           uint32
	blocking, cgaClusterSize int32
}

func nonBlocking() *config {
	const firstWithConfig, undefined = 21400, math.MinInt32
	return &config{size: unsafe.Sizeof(config{}), magic: apiMagic, version: firstWithConfig, cgaClusterSize: undefined}
}

// properties is ncclCommProperties_t.
type properties struct {
	size             uintptr
	magic, version   uint32
	_                [4]int32
	deviceAPISupport bool
	ginType          int32
	_                [512]byte // for the fields that follow, in this release and later ones
}

// call is for a function that returns ncclResult_t. Work in progress is no error.
//
//go:uintptrescapes
//go:noinline
func call(f dl.Func, args ...uintptr) error { return explain(f.Name, f.CallAfter(dl.Func{}, 0, args)) }

func explain(what string, status int) error {
	if status == 0 || status == statusInProgress {
		return nil
	}
	err := fmt.Errorf("%s: %s", what, text(api.GetErrorString.Call(uintptr(status))))
	if last := text(api.GetLastError.Call(0)); last != "" {
		return fmt.Errorf("%w; NCCL's last warning: %s", err, last)
	}
	return err
}

// text copies a string of the library's.
func text(addr uintptr) string { return dl.GoString(*(**byte)(unsafe.Pointer(&addr))) }
