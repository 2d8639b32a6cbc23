package nvshmem

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"sync"
	"unsafe"

	"github.com/shunt/shunt/cuda"
	"github.com/shunt/shunt/internal/dl"
	"github.com/shunt/shunt/internal/rdma"
)

const (
	libraryName     = "libnvshmem_host.so.3"
	libraryVariable = "SHUNT_NVSHMEM_LIBRARY"
)

// Find loads NVSHMEM's host library, once, and opens it globally, as its plugins need. It starts nothing, and needs
// no GPU. libnvshmem_device.a, if installed, lies in the folder of Path. A library that is refused is described too.
func Find() dl.Installation { return dl.Describe(load()) }

var load = sync.OnceValues(func() (dl.Copy, error) { return loadLibrary(cuda.NewestMajor()) })

func loadLibrary(newestCUDA int) (dl.Copy, error) {
	library, err := dl.Search{Variable: libraryVariable, Name: libraryName, NewestCUDA: newestCUDA}.Open()
	if errors.Is(err, dl.ErrAbsent) {
		return dl.Copy{}, fmt.Errorf("%w.\nInstall it with `pip install --target ~/.local/lib/python3/nvshmem-packages nvidia-nvshmem-cu%d` "+
			"or `conda install -c conda-forge libnvshmem-dev`, or point %s at one",
			err, newestCUDA, libraryVariable)
	} else if err != nil {
		return dl.Copy{}, err
	}
	var api struct {
		GetVersion dl.Func `c:"nvshmemx_vendor_get_version_info"`
	}
	if err := library.Bind(&api); err != nil {
		return dl.Copy{}, err
	}
	var major, minor, patch int32
	api.GetVersion.Call(uintptr(unsafe.Pointer(&major)), uintptr(unsafe.Pointer(&minor)), uintptr(unsafe.Pointer(&patch)))

	c := dl.Copy{Library: library, Path: library.PathOf(api.GetVersion), Version: dl.Version{int(major), int(minor), int(patch)}}
	c.CUDA = dl.CUDAMajor(c.Path)
	c.Headers = dl.FindHeaders(c.Path, c.Version, "non_abi/nvshmem_version.h",
		[3]string{"NVSHMEM_VENDOR_MAJOR_VERSION", "NVSHMEM_VENDOR_MINOR_VERSION", "NVSHMEM_VENDOR_PATCH_VERSION"})
	switch {
	case major != 3:
		return c, fmt.Errorf("%s is NVSHMEM %v, and shunt needs NVSHMEM 3.\nPoint %s at a %s", c.Path, c.Version, libraryVariable, libraryName)
	case newestCUDA != 0 && c.CUDA > newestCUDA:
		return c, fmt.Errorf("NVSHMEM %v (%s) was built for CUDA %d, and the driver supports CUDA %d at most.\nUpdate the driver, or point %s at a build for CUDA %[4]d",
			c.Version, c.Path, c.CUDA, newestCUDA, libraryVariable)
	case !library.Share():
		return c, fmt.Errorf("the loader does not make the symbols of %s global", c.Path)
	}
	return c, nil
}

// ProbeIBGDA returns what this host has of the things that NVSHMEM needs between nodes. Its Check says what is missing.
func ProbeIBGDA() IBGDA {
	// NVSHMEM opens GDRCopy by this name, so a copy off the loader's path is no use.
	_, err := dl.Load("libgdrapi.so.2")
	found := probeIBGDA("/proc/driver/nvidia/params", "/dev/gdrdrv")
	found.GDRCopyLibrary = err == nil
	for _, port := range rdma.Ports(rdma.Sysfs) {
		found.NIC = found.NIC || port.Active() && strings.HasPrefix(port.Driver, "mlx5")
	}
	return found
}

func probeIBGDA(driverParams, gdrDevice string) (found IBGDA) {
	params, _ := os.ReadFile(driverParams) // no driver, no settings
	for line := range strings.Lines(string(params)) {
		switch name, value, _ := strings.Cut(strings.TrimSpace(line), ": "); name {
		case "EnableStreamMemOPs":
			found.StreamMemOps = value == "1"
		case "RegistryDwords":
			for setting := range strings.SplitSeq(strings.Trim(value, `"`), ";") {
				setting = strings.TrimSpace(setting)
				found.PeerMapping = found.PeerMapping || setting == "PeerMappingOverride=1" || setting == "PeerMappingOverride=0x1"
			}
		}
	}
	if device, err := os.OpenFile(gdrDevice, os.O_RDWR, 0); err == nil {
		found.GDRCopyDevice = device.Close() == nil
	}
	return found
}
