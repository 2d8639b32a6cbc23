// Package nvshmem is the transport on NVIDIA's NVSHMEM, for GPU ranks that are processes.
//
// Windows lie in the symmetric heap. Ranks of one domain write to each other's; rows for other domains go by puts and
// signals from inside a kernel, which needs nvcc and NVSHMEM's headers and device library. Config.Domains decides which
// is which, so the kernels can be tried on one host.
package nvshmem

import (
	"context"
	"embed"
	"errors"
	"fmt"
	"io/fs"
	"math/bits"
	"os"
	"path/filepath"
	"slices"
	"strconv"

	"github.com/shunt/shunt/cuda"
	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/ep/internal/wire"
	"github.com/shunt/shunt/internal/dl"
	"github.com/shunt/shunt/ops"
)

//go:embed kernels
var kernels embed.FS

type transport struct {
	wire.End
	library      dl.Copy
	hosts        []int
	module       *cuda.Module // nil unless there is a wire
	job          *job         // nil unless this transport holds it
	stopWatching func()
}

// Open checks that all ranks can use NVSHMEM. It starts in Connect, since its settings follow from the exchange's.
// See ep.Transport.
func Open(ctx context.Context, b ops.Backend, g ep.Group) (ep.Transport, error) {
	end, err := wire.NewEnd(ctx, b, g)
	if err != nil {
		return nil, err
	}
	t := &transport{End: end}
	if err := t.open(ctx); err != nil {
		return nil, errors.Join(err, t.Close())
	}
	return t, nil
}

func (t *transport) open(ctx context.Context) error {
	versions, err := wire.Share(ctx, t.End, "loading NVSHMEM", func(context.Context) (_ dl.Version, err error) {
		if !process.mu.TryLock() {
			return dl.Version{}, errors.New("NVSHMEM serves one rank in a process, and has one")
		}
		t.job = &process
		t.library, err = bind()
		return t.library.Version, err
	})
	if err != nil {
		return err
	}
	if err := wire.Same("NVSHMEM's version", versions); err != nil {
		return err
	}
	if t.hosts, err = t.Hosts(ctx, ""); err != nil || len(t.hosts) == 1 {
		return err
	}
	if slices.Min(t.hosts) != slices.Max(t.hosts) { // NVSHMEM would end the process
		return fmt.Errorf("NVSHMEM needs the same number of ranks on every node, and they have %v", t.hosts)
	}
	return t.Step(ctx, "checking IBGDA", func(context.Context) error { return errors.Join(ProbeIBGDA().Check(), t.choosePorts(ctx)) })
}

// firstFencingAllNICs is the oldest release whose fence is known to wait for the queue pairs of every NIC.
var firstFencingAllNICs = dl.Version{3, 5, 19}

// choosePorts has a GPU use all of its nearest NICs. An older release would then let a flag overtake its rows on a healthy
// network, so there it overrules that setting.
func (t *transport) choosePorts(ctx context.Context) error {
	const multiPort = "NVSHMEM_IBGDA_ENABLE_MULTI_PORT"
	if !t.library.Version.Before(firstFencingAllNICs) {
		return wire.Defaults(map[string]string{multiPort: "1"})
	}
	if value := os.Getenv(multiPort); value != "" && value != "0" {
		t.Log.WarnContext(ctx, "this NVSHMEM does not order writes across several NICs, so each GPU uses one",
			"overruled", multiPort, "version", t.library.Version.String(), "needed", firstFencingAllNICs.String())
	}
	return os.Setenv(multiPort, "0")
}

func (t *transport) Domains() []int { return slices.Clone(t.hosts) }

// settings returns what NVSHMEM is told through the environment, for symmetric memory of a size.
func settings(c ep.Config, size, hosts int) map[string]string {
	const spare = 64 << 20 // for alignment
	s := map[string]string{
		"NVSHMEM_SYMMETRIC_SIZE": strconv.Itoa(size + spare),
		// Both serve only collectives. The first would open a second NCCL.
		"NVSHMEM_DISABLE_NCCL": "1", "NVSHMEM_DISABLE_NVLS": "1",
	}
	if hosts == 1 {
		s["NVSHMEM_REMOTE_TRANSPORT"], s["NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME"] = "none", "lo"
		return s
	}
	// A queue holds a low-latency combine, or the rounds in flight, so that no put waits for room. Its depth is a power of two.
	const least, most = 1024, 32768
	s["NVSHMEM_IB_ENABLE_IBGDA"] = "1"
	s["NVSHMEM_QP_DEPTH"] = strconv.Itoa(min(max(1<<bits.Len(uint(max(c.LowLatencyRows*c.TopK, c.RoundRows*c.RoundBuffers))), least), most))
	return s
}

func source(library dl.Copy) (cuda.Source, error) {
	v, archive := library.Version, filepath.Join(filepath.Dir(library.Path), "libnvshmem_device.a")
	if _, err := os.Stat(archive); err != nil || library.Headers == "" {
		return cuda.Source{}, fmt.Errorf("sending between domains needs the headers of NVSHMEM %v and %s.\n"+
			"pip's package has both; conda has them in libnvshmem-dev and libnvshmem-static", v, archive)
	}
	return cuda.Source{
		Name: "signals", Files: []fs.FS{wire.Kernels, kernels}, Kernels: wire.PutKernels,
		Headers: library.Headers, Archive: archive, Version: v.Code(),
	}, nil
}

func (t *transport) Connect(ctx context.Context, c ep.Config) (ep.Link, error) {
	if err := t.Agree(ctx, c, t.hosts); err != nil {
		return ep.Link{}, err
	}
	domain, puts := c.DomainOf(t.Rank), wire.Puts{Config: c, Rank: t.Rank, Fences: true}
	// Compiling waits for no peer, so it does without the step's deadline.
	sizes, err := wire.Share(ctx, t.End, "preparing the wire", func(context.Context) (int, error) {
		err := t.prepare(ctx, &puts, domain)
		return puts.Outbox.End, err
	})
	if err != nil {
		return ep.Link{}, err
	}
	size := slices.Max(sizes)
	if err := t.job.start(ctx, t.End, settings(c, size, len(t.hosts))); err != nil {
		return ep.Link{}, err
	}
	link := ep.Link{Config: c, Rank: t.Rank, Windows: make([]ops.Tensor, t.Ranks)}
	err = t.Step(ctx, "making the windows", func(ctx context.Context) error {
		if err := t.job.do(ctx, t.Backend, func() error { return t.makeWindows(link, domain, size) }); err != nil {
			return err
		}
		puts.Memory = wire.Memory(t.job.memory, size)
		return t.Backend.Clear(puts.Memory)
	})
	if err != nil {
		return ep.Link{}, err
	}
	between := "nothing"
	if t.module != nil {
		puts.Module, between = t.module, "puts and signals"
		puts.Attach(&link)
		link.Fault, t.stopWatching = wire.Watch(t.Backend, puts.Pulse, c.Timeout, nil, nil)
	}
	t.Announcer().InfoContext(ctx, "NVSHMEM is connected", "version", t.library.Version.String(), "hosts", t.hosts, "between", between)
	return link, nil
}

// prepare does what needs no peer.
func (t *transport) prepare(ctx context.Context, puts *wire.Puts, d ep.Domain) error {
	traffic, err := wire.Survey(puts.Config, t.Rank, d)
	puts.Outbox = wire.NewOutbox(puts.Config, traffic)
	if err != nil || d.Size == t.Ranks {
		return err
	}
	if puts.Pulse, err = wire.NewPulse(t.Backend); err != nil {
		return err
	}
	t.module = t.job.module
	if t.module != nil {
		return nil
	}
	s, err := source(t.library)
	if err == nil {
		t.module, err = t.Backend.Load(ctx, s)
	}
	return err
}

func (t *transport) makeWindows(link ep.Link, d ep.Domain, size int) error {
	if err := t.job.allocate(size); err != nil {
		return err
	}
	for _, rank := range d.Ranks() {
		addr := api.Ptr.Call(t.job.memory, uintptr(rank))
		if addr == 0 {
			return fmt.Errorf("NVSHMEM cannot map the memory of rank %d on the same host (`nvidia-smi topo -p2p w` shows which cards can)", rank)
		}
		link.Windows[rank] = wire.Memory(addr, link.Config.WindowSize())
	}
	if t.module == nil || t.module == t.job.module {
		return nil
	}
	if err := check(api.CumoduleInit, api.CumoduleInit.Call(t.module.Handle)); err != nil {
		return err
	}
	t.job.module = t.module
	return nil
}

// Close leaves the window to the next Connect, or to the end of the process: NVSHMEM frees nothing without every peer.
func (t *transport) Close() error {
	if t.stopWatching != nil {
		t.stopWatching()
	}
	if t.job != nil {
		t.job.mu.Unlock()
		t.job = nil
	}
	return nil
}
