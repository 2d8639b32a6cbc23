package cuda

import (
	"crypto/sha256"
	"embed"
	"fmt"
	"io/fs"
	"path/filepath"

	"github.com/shunt/shunt/cuda/internal/nvrtc"
)

//go:embed kernels
var kernelFiles embed.FS

// compiler turns kernels into cubins, through a cache in memory and one on disk.
type compiler struct {
	library *nvrtc.Compiler
	disk    diskCache
	sources map[string]string
	version [sha256.Size]byte // of the library and the sources
	cubins  memo[[sha256.Size]byte, []byte]
}

func newCompiler(library *nvrtc.Compiler, folder string) *compiler {
	c := &compiler{library: library, disk: diskCache{folder: folder}, sources: map[string]string{}}
	paths, _ := fs.Glob(kernelFiles, "kernels/*") // embedded files cannot fail to be read
	for _, path := range paths {
		text, _ := kernelFiles.ReadFile(path)
		c.sources[filepath.Base(path)] = string(text)
	}
	c.version = sha256.Sum256(fmt.Appendf(nil, "%d.%d %q", library.Major, library.Minor, c.sources))
	return c
}

func (c *compiler) options(sm string) []string {
	const unusedVariable = "177" // which constants an instance uses depends on the others
	return []string{"--gpu-architecture=" + sm, "--std=c++17", "--fmad=false", "--device-as-default-execution-space", "--diag-suppress=" + unusedVariable}
}

// compile returns a kernel's cubin and the compiler's warnings.
func (c *compiler) compile(k kernel, options []string) ([]byte, string, error) {
	cubin, log, err := c.library.Compile(k.source(), c.sources, options)
	if err != nil {
		return nil, "", fmt.Errorf("compiling %v with %s: %w", k, c.library.Path, err)
	}
	return cubin, log, nil
}

func (c *compiler) cubin(k kernel, sm string) ([]byte, error) {
	options := c.options(sm)
	key := sha256.Sum256(fmt.Appendf(nil, "%x %v %q", c.version, k, options))
	return c.cubins.get(key, func() ([]byte, error) {
		name := cachedName(k.name, key)
		if cubin, ok := c.disk.read(name); ok {
			return cubin, nil
		}
		cubin, _, err := c.compile(k, options)
		if err == nil {
			c.disk.write(name, cubin)
		}
		return cubin, err
	})
}
