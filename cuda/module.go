package cuda

import (
	"context"
	"crypto/sha256"
	"fmt"
	"io/fs"
	"maps"
	"path"

	"github.com/shunt/shunt/cuda/internal/driver"
	"github.com/shunt/shunt/cuda/internal/nvcc"
)

// Source is a transport's own kernels.
type Source struct {
	// Name is that of the file kernels/NAME.cu in one of Files. It may include the others in those folders, and health.cuh.
	Name    string
	Files   []fs.FS
	Kernels []string

	// Headers, unless empty, is the folder of a library's headers. The source is then compiled by nvcc, and linked with
	// the device code in Archive, if that names a static library. Version is the library's: the source finds it in
	// kLibraryVersion, and a cached module serves no other.
	Headers, Archive string
	Version          int
}

// Compile returns the cubin for cards of a capability, such as 90, under a driver of a CUDA major. It needs no GPU.
func (s Source) Compile(ctx context.Context, capability, driverMajor int) ([]byte, error) {
	c, err := findCompiler(driverMajor, capability)
	if err != nil {
		return nil, err
	}
	return s.compile(ctx, c, capability, driverMajor)
}

func (s Source) compile(ctx context.Context, c *compiler, capability, driverMajor int) ([]byte, error) {
	files := maps.Clone(c.sources)
	for _, folder := range s.Files {
		paths, _ := fs.Glob(folder, "kernels/*") // only a bad pattern fails
		for _, p := range paths {
			text, err := fs.ReadFile(folder, p)
			if err != nil {
				return nil, err
			}
			files[path.Base(p)] = string(text)
		}
	}
	source := fmt.Sprintf("constexpr int kLibraryVersion = %d;\n#include %q\n", s.Version, s.Name+".cu")
	sm := fmt.Sprintf("sm_%d", capability)
	var toolkit nvcc.Compiler
	var err error
	if s.Headers != "" {
		if toolkit, err = nvcc.Find(ctx, driverMajor, capability); err != nil {
			return nil, err
		}
	}
	key := sha256.Sum256(fmt.Appendf(nil, "%x %q %q", c.version, files, []string{source, sm, toolkit.Version, s.Headers, s.Archive}))
	name := cachedName(fmt.Sprintf("%s-%d", s.Name, s.Version), key)
	cubin, ok := c.disk.read(name)
	switch {
	case ok:
		return mendStalls(cubin)
	case s.Headers == "":
		cubin, _, err = c.library.Compile(source, files, c.options(sm))
	default:
		cubin, err = toolkit.Compile(ctx, source, files, s.Headers, s.Archive, sm)
	}
	if err != nil {
		return nil, fmt.Errorf("compiling %s.cu: %w", s.Name, err)
	}
	c.disk.write(name, cubin)
	return mendStalls(cubin)
}

// Module is a Source on a card. It stays loaded until the process ends.
type Module struct {
	Handle  uintptr // its CUmodule
	kernels map[string]*driver.Kernel
}

// Load compiles a source, or finds it in the cache, and loads it. Like Record, it can stall every rank on the device.
func (b *Backend) Load(ctx context.Context, s Source) (*Module, error) {
	cubin, err := s.compile(ctx, b.card.compiler, b.card.Capability, b.card.driverVersion/1000)
	if err != nil {
		return nil, err
	}
	m := &Module{}
	if m.Handle, m.kernels, err = b.card.LoadModule(cubin, s.Kernels); err != nil {
		return nil, b.explain(fmt.Errorf("loading %s.cu: %w", s.Name, err))
	}
	return m, nil
}
