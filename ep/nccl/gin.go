package nccl

import (
	"cmp"
	"context"
	"embed"
	"fmt"
	"io/fs"
	"unsafe"

	"github.com/shunt/shunt/cuda"
	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/ep/internal/wire"
	"github.com/shunt/shunt/internal/dl"
	"github.com/shunt/shunt/ops"
)

//go:embed kernels
var kernels embed.FS

// firstWithGIN is the oldest release whose GIN the kernels are known to compile against.
var firstWithGIN = dl.Version{2, 30, 7}

// opaqueSize holds a struct whose layout only kernels/gin.cu knows.
const opaqueSize = 4096

// The kernels assert that their headers are of the library's version, and the cache keeps them under it.
func ginSource(library dl.Copy) cuda.Source {
	return cuda.Source{
		Name: "gin", Files: []fs.FS{wire.Kernels, kernels}, Kernels: append([]string{"require"}, wire.PutKernels...),
		Headers: library.Headers, Version: library.Version.Code(),
	}
}

// gin is a rank's kernels, and the device's copy of the communicator that they take. All links of a transport share them.
type gin struct {
	module    *cuda.Module
	devComm   ops.Tensor
	connected bool
}

func (g *gin) load(ctx context.Context, b *cuda.Backend, library dl.Copy) (err error) {
	if g.connected {
		return nil
	}
	if library.Headers == "" {
		return fmt.Errorf("no headers of NCCL %v lie beside %s; install its development package", library.Version, library.Path)
	}
	if err := hostGuard().checkAlone(library); err != nil {
		return err
	}
	if g.module, err = b.Load(ctx, ginSource(library)); err != nil {
		return err
	}
	g.devComm, err = b.Alloc(ops.U8, opaqueSize)
	return err
}

func (g *gin) connect(ctx context.Context, b *cuda.Backend, c *comm, ranks int) error {
	if g.connected {
		return nil
	}
	if err := ops.Run(b, g.module.Launch("require", [2]int{1, 1}, 1, g.devComm, int32(ep.QueuesPerPeer(ranks)))); err != nil {
		return err
	}
	requirements, err := ops.Download[uint64](b, g.devComm)
	if err != nil {
		return err
	}
	err = c.complete(ctx, func() error {
		return call(api.DevCommCreate, c.handle, uintptr(unsafe.Pointer(&requirements[0])), uintptr(unsafe.Pointer(&c.devComm)))
	})
	err = cmp.Or(err, b.Write(g.devComm, ops.Bytes(c.devComm[:])))
	g.connected = err == nil
	return err
}
