package nccl

import (
	"strings"
	"testing"
	"unsafe"

	"github.com/shunt/shunt/ep/internal/headertest"
)

func TestHeadersFitKernelsAndStructs(t *testing.T) {
	library := headertest.Library(t, libraryVariable, bind)
	var c config
	var p properties
	headertest.Compile(t, ginSource(library), map[string]uintptr{
		"ncclInProgress": statusInProgress, "ncclUint8": typeUint8, "NCCL_WIN_STRICT_ORDERING": strictOrdering, "NCCL_API_MAGIC": apiMagic,
		"NCCL_GIN_TYPE_NONE": 0, "kOpaqueSize": opaqueSize, "sizeof(ncclUniqueId)": unsafe.Sizeof(uniqueID{}),
		"sizeof(ncclTeam_t) <= 16": 1, "offsetof(ncclTeam_t, nRanks)": 0,

		"offsetof(ncclConfig_t, magic)":          unsafe.Offsetof(c.magic),
		"offsetof(ncclConfig_t, version)":        unsafe.Offsetof(c.version),
		"offsetof(ncclConfig_t, blocking)":       unsafe.Offsetof(c.blocking),
		"offsetof(ncclConfig_t, cgaClusterSize)": unsafe.Offsetof(c.cgaClusterSize),
		"offsetof(ncclConfig_t, minCTAs)":        unsafe.Sizeof(c),

		"offsetof(ncclCommProperties_t, magic)":            unsafe.Offsetof(p.magic),
		"offsetof(ncclCommProperties_t, version)":          unsafe.Offsetof(p.version),
		"offsetof(ncclCommProperties_t, deviceApiSupport)": unsafe.Offsetof(p.deviceAPISupport),
		"offsetof(ncclCommProperties_t, ginType)":          unsafe.Offsetof(p.ginType),
		"sizeof(ncclGinType_t)":                            unsafe.Sizeof(p.ginType),
		"sizeof(ncclCommProperties_t) <= 512":              1,
	})
}

func TestHeadersOfAnotherVersionAreRefused(t *testing.T) {
	s := ginSource(headertest.Library(t, libraryVariable, bind))
	s.Version++
	t.Setenv("SHUNT_CACHE", t.TempDir())
	if _, err := s.Compile(t.Context(), 90, 13); err == nil || !strings.Contains(err.Error(), "those of the NCCL that is loaded") {
		t.Errorf("got %v", err)
	}
}

func TestErrorsCarryTheLibrarysWords(t *testing.T) {
	headertest.Library(t, libraryVariable, bind)
	if err := call(api.CommGetAsyncError, 0, 0); err == nil || !strings.Contains(err.Error(), "invalid argument") || !strings.Contains(err.Error(), "NULL") {
		t.Errorf("polling no communicator gave %v", err)
	}
}
