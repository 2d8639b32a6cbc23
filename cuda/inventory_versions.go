package cuda

import (
	"cmp"
	"context"
	"fmt"
	"regexp"

	"github.com/shunt/shunt/cuda/internal/driver"
	"github.com/shunt/shunt/cuda/internal/nvcc"
	"github.com/shunt/shunt/cuda/internal/nvrtc"
	"github.com/shunt/shunt/internal/dl"
)

// Component is a part of CUDA as this process has loaded it.
type Component struct {
	Path         string
	Major, Minor int
}

// Driver returns the driver's library, with the newest CUDA that it supports.
func Driver() (Component, error) {
	d, err := driver.Load()
	if err != nil {
		return Component{}, fmt.Errorf("the CUDA driver does not start: %w", err)
	}
	return Component{Path: mappedDriver(), Major: d.Version / 1000, Minor: d.Version % 1000 / 10}, nil
}

func mappedDriver() string {
	return append(dl.Mapped(regexp.MustCompile(`^libcuda\.so`)), "libcuda.so.1")[0]
}

// Compiler returns the NVRTC that compiles the kernels: the newest that the driver supports, or the newest of all
// where no driver starts.
func Compiler() (Component, error) {
	c, err := nvrtc.Find(newestMajor())
	if err != nil {
		return Component{}, err
	}
	return Component{Path: c.Path, Major: c.Major, Minor: c.Minor}, nil
}

// ToolkitCompiler returns the path of the nvcc that compiles the kernels which include a library's headers.
func ToolkitCompiler(ctx context.Context) (string, error) {
	c, err := nvcc.Find(ctx, newestMajor())
	return c.Path, err
}

func newestMajor() int {
	const newestKnown = 13
	d, _ := Driver()
	return cmp.Or(d.Major, newestKnown)
}
