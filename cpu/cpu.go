// Package cpu is the back end that computes on the host's cores, with the widest vector kernels that the
// processor runs: AMX, AVX-512, AVX2, NEON or portable Go.
//
// On one kind of processor an output has the same bits whatever the threads, the other rows of the batch, the chunks
// that a prompt came in, and the slot or source of an expert's token. Only with AMX does that take Options.Deterministic.
package cpu

import (
	"fmt"
	"runtime"

	"github.com/shunt/shunt/cpu/internal/kernel"
	"github.com/shunt/shunt/internal/host"
	"github.com/shunt/shunt/internal/hostmemory"
	"github.com/shunt/shunt/ops"
)

// Options configures a Backend.
type Options struct {
	// Threads is the number of goroutines that compute, the caller of Program.Run included.
	// Zero means GOMAXPROCS: all the cores that the process may use, within a container's quota.
	Threads int
	// Deterministic has AMX take BF16 GEMMs of few rows too, which the vector kernels do faster but round differently.
	Deterministic bool
	// Dedicated says that the process has a core besides these threads, so they need not offer theirs while they poll. One that
	// does may go on elsewhere, even on a core that is taken, and an operation ends with its slowest thread.
	Dedicated bool
}

// Backend is an ops.Backend. Its programs have finished when Run returns.
type Backend struct {
	host.Device
	kernels    *kernel.Set
	pool       *pool
	smallPaged smallPaged

	// One operation runs at a time, so all programs share these lists, which grow to what runs have needed.
	gemm    gemm
	groups  []int
	choices []int
	scanLists
}

var _ interface {
	ops.Backend
	ops.Filler
} = (*Backend)(nil)

// New starts a back end's workers. Close ends them.
func New(o Options) *Backend { return newBackend(o, kernel.Supported()[0]) }

func newBackend(o Options, kernels *kernel.Set) *Backend {
	if o.Threads <= 0 {
		o.Threads = runtime.GOMAXPROCS(0)
	}
	return &Backend{
		Device:  host.Device{Dedicated: o.Dedicated},
		kernels: kernels, pool: newPool(o.Threads, kernels, o.Dedicated), gemm: gemm{kernels: kernels, deterministic: o.Deterministic},
	}
}

// Info implements ops.Backend.
func (b *Backend) Info() ops.Info {
	total, free := hostmemory.Measure()
	name := fmt.Sprintf("%s (%s)", processorName(), b.kernels.Name)
	return ops.Info{Device: "cpu", Name: name, Kernels: fmt.Sprint("deterministic=", b.gemm.deterministic), Host: true, TotalMemory: total, FreeMemory: free}
}

// Record implements ops.Backend.
func (b *Backend) Record(list ...ops.Op) (ops.Program, error) {
	inner, err := b.Program(list, b.bind)
	if err != nil {
		return nil, err
	}
	return step{inner, b.pool}, nil
}

// step is a program that keeps the workers awake while it runs.
type step struct {
	ops.Program
	pool *pool
}

func (s step) Run() error {
	s.pool.inStep.Store(true)
	defer s.pool.inStep.Store(false)
	return s.Program.Run()
}

func (b *Backend) bind(op ops.Op) (func(), error) {
	switch op := op.(type) {
	case ops.Embed:
		return b.embed(op), nil
	case ops.Norm:
		return b.norm(op), nil
	case ops.Linear:
		return b.linear(op)
	case ops.Repack:
		return b.repack(op)
	case ops.TransferPanels:
		return func() { host.TransferPanels(op) }, nil
	case ops.Random:
		return b.random(op), nil
	case ops.Attention:
		return b.attention(op)
	case ops.NormRoPE:
		return b.normRoPE(op), nil
	case ops.Indexer:
		return b.indexer(op), nil
	case ops.SparseAttention:
		return b.sparseAttention(op), nil
	case ops.Compress:
		return b.compress(op), nil
	case ops.HyperConnection:
		return b.hyperConnection(op)
	case ops.MLA:
		return b.mla(op)
	case ops.GatedDeltaRule:
		return b.gatedDelta(op)
	case ops.Convolution:
		return b.convolution(op), nil
	case ops.StateSpaceScan:
		return b.stateSpaceScan(op)
	case ops.DeltaScan:
		return b.deltaScan(op)
	case ops.GatedNorm:
		return b.gatedNorm(op), nil
	case ops.SoftplusGate:
		return b.softplusGate(op), nil
	case ops.Blend:
		return b.blend(op), nil
	case ops.Inject:
		return b.inject(op), nil
	case ops.NGramEmbed:
		return b.nGramEmbed(op), nil
	case ops.NGramMatch:
		return b.nGramMatch(op), nil
	case ops.NGramAdd:
		return b.nGramAdd(op), nil
	case ops.CopyRows:
		return b.copyRows(op), nil
	case ops.SpreadLogits:
		return b.spreadLogits(op), nil
	case ops.AddNorm:
		return b.addNorm(op), nil
	case ops.Route:
		return b.route(op)
	case ops.Experts:
		return b.experts(op)
	case ops.Combine:
		return b.combine(op), nil
	case ops.Sample:
		return b.sample(op), nil
	default:
		return nil, fmt.Errorf("the CPU back end has no operation %T", op)
	}
}

// Close implements ops.Backend.
func (b *Backend) Close() error {
	b.pool.close()
	b.smallPaged.allocations = nil
	return b.Device.Close()
}

func f32s(t ops.Tensor) []float32 { return ops.Elems[float32](t.Host) }
func bf16s(t ops.Tensor) []uint16 { return ops.Elems[uint16](t.Host) }
func i32s(t ops.Tensor) []int32   { return ops.Elems[int32](t.Host) }

// rowOf returns row i of a dense matrix.
func rowOf[T any](matrix []T, i, width int) []T { return matrix[i*width : (i+1)*width] }

// resize gives a buffer n elements, whose values are left over from its last use.
func resize[T any](buffer *[]T, n int) []T {
	if cap(*buffer) < n {
		*buffer = make([]T, n, n+n/4)
	}
	*buffer = (*buffer)[:n]
	return *buffer
}

func ceilDiv(a, b int) int { return (a + b - 1) / b }
func roundUp(a, b int) int { return ceilDiv(a, b) * b }
