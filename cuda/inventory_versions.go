package cuda

import (
	"cmp"
	"context"
	"regexp"
	"slices"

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
	d, err := loadDriver()
	if err != nil {
		return Component{}, err
	}
	return Component{Path: mappedDriver(), Major: d.Version / 1000, Minor: d.Version % 1000 / 10}, nil
}

func mappedDriver() string {
	return append(dl.Mapped(regexp.MustCompile(`^libcuda\.so`)), "libcuda.so.1")[0]
}

// Compiler returns an NVRTC that compiles the kernels for some cards, or for all if none is named. Where no driver starts,
// it returns the newest.
func Compiler(cards ...int) (Component, error) {
	c, err := nvrtc.Find(NewestMajor(), capabilitiesOf(cards)...)
	if err != nil {
		return Component{}, err
	}
	return Component{Path: c.Path, Major: c.Major, Minor: c.Minor}, nil
}

// ToolkitCompiler is Compiler for the nvcc that compiles the kernels which include a library's headers.
func ToolkitCompiler(ctx context.Context, cards ...int) (Component, error) {
	c, err := nvcc.Find(ctx, NewestMajor(), capabilitiesOf(cards)...)
	return Component{Path: c.Path, Major: c.Major, Minor: c.Minor}, err
}

// capabilitiesOf leaves out the cards that no compiler would help: opening those says what is wrong.
func capabilitiesOf(cards []int) (capabilities []int) {
	d, err := loadDriver()
	if err != nil {
		return nil
	}
	for card := range d.Devices {
		if len(cards) > 0 && !slices.Contains(cards, card) {
			continue
		}
		if capability, err := d.Capability(card); err == nil && capability >= LeastCapability {
			capabilities = append(capabilities, capability)
		}
	}
	return capabilities
}

// NewestMajor returns the newest major version of CUDA that the driver supports or, without a driver, that shunt knows of.
func NewestMajor() int {
	const newestKnown = 13
	d, _ := Driver()
	return cmp.Or(d.Major, newestKnown)
}
