package nccl

import (
	"errors"
	"fmt"
	"sync"
	"unsafe"

	"github.com/shunt/shunt/cuda"
	"github.com/shunt/shunt/internal/dl"
)

const (
	libraryName     = "libnccl.so.2"
	libraryVariable = "SHUNT_NCCL_LIBRARY"
)

// Find loads NCCL, once, and puts it through the guard. It resolves no symbol but ncclGetVersion, and needs no GPU.
// A library that is refused is described too.
func Find() dl.Installation { return dl.Describe(load()) }

// load's library must not be bound if it comes with an error.
var load = sync.OnceValues(func() (dl.Copy, error) { return loadLibrary(cuda.NewestMajor(), hostGuard()) })

func loadLibrary(newestCUDA int, g guard) (dl.Copy, error) {
	library, err := dl.Search{Variable: libraryVariable, Name: libraryName, NewestCUDA: newestCUDA}.Open()
	if err != nil {
		if errors.Is(err, dl.ErrAbsent) {
			err = fmt.Errorf("%w.\nInstall it with `pip install --target ~/.local/lib/python3/nccl-packages nvidia-nccl-cu%d` "+
				"or `conda install -c conda-forge nccl`, or point %s at one",
				err, newestCUDA, libraryVariable)
		}
		return dl.Copy{}, err
	}
	var api struct {
		GetVersion dl.Func `c:"ncclGetVersion" optional:""`
	}
	if err := library.Bind(&api); err != nil {
		return dl.Copy{}, err
	}
	c := dl.Copy{Library: library, Path: library.PathOf(api.GetVersion)}
	c.CUDA = dl.CUDAMajor(c.Path)
	if c.Version, err = askVersion(api.GetVersion); err != nil {
		return c, g.unlessSuppressed(fmt.Errorf("%s does not tell its version: %w.\nPoint %s at a working NCCL", c.Path, err, libraryVariable))
	}
	c.Headers = dl.FindHeaders(c.Path, c.Version, "nccl.h", [3]string{"NCCL_MAJOR", "NCCL_MINOR", "NCCL_PATCH"})
	if newestCUDA != 0 && c.CUDA > newestCUDA {
		return c, fmt.Errorf("NCCL %v (%s) was built for CUDA %d, and the driver supports CUDA %d at most.\nUpdate the driver, or point %s at a build for CUDA %[4]d",
			c.Version, c.Path, c.CUDA, newestCUDA, libraryVariable)
	}
	return c, g.check(c)
}

func askVersion(getVersion dl.Func) (dl.Version, error) {
	if !getVersion.Found() {
		return dl.Version{}, errors.New("it has no ncclGetVersion, so it is not NCCL, or older than 2.3")
	}
	var code int32
	if status := int32(getVersion.Call(uintptr(unsafe.Pointer(&code)))); status != 0 {
		return dl.Version{}, fmt.Errorf("ncclGetVersion failed with status %d", status)
	}
	if code < 1000 {
		return dl.Version{}, fmt.Errorf("ncclGetVersion gave %d", code)
	}
	return decodeVersion(int(code)), nil
}

// decodeVersion reads NCCL_VERSION_CODE, which gave the minor one digit until 2.8 and gives it two since.
func decodeVersion(code int) dl.Version {
	if code < 10000 {
		return dl.Version{code / 1000, code % 1000 / 100, code % 100}
	}
	return dl.Version{code / 10000, code % 10000 / 100, code % 100}
}
