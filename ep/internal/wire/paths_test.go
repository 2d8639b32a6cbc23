//go:build cgo && linux

package wire_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/shunt/shunt/cuda"
	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/ep/conformance"
	"github.com/shunt/shunt/ep/nccl"
	"github.com/shunt/shunt/ep/nvshmem"
	"github.com/shunt/shunt/internal/backendtest"
	"github.com/shunt/shunt/internal/dl"
	"github.com/shunt/shunt/internal/ranktest"
	"github.com/shunt/shunt/ops"
)

// path is one way for rows to travel, arranged for processes that share a GPU.
type path struct {
	name         string
	nvshmem, gin bool
	domain       int    // how many ranks pass for one host
	wire         string // the type of the link's
	groups       []int  // the sizes that it is checked in
	env          []string
	together     bool // all ranks are in one process, whose host NCCL knows
}

const oneHost = 64

// Each wire gets every case, alone in the small groups and beside mapped windows in the large ones. Without a wire a library only
// supplies addresses, so a few cases do.
var small, large, unwired = []int{2, 3}, []int{4, 5, 6, 8}, []int{3, 8}

var paths = []path{
	{name: "nccl-network", domain: 1, wire: "*wire.Slabs", groups: small},
	{name: "nccl-windows", domain: oneHost, groups: unwired},
	{name: "nccl-mixed", domain: 2, wire: "*wire.Slabs", groups: large},
	{name: "gin", gin: true, domain: 1, wire: "wire.Puts", groups: small},
	{name: "gin-two-ports", gin: true, domain: 1, wire: "wire.Puts", groups: []int{2}, env: []string{"NCCL_GIN_NCONNECTIONS=2"}},
	{name: "gin-mixed", gin: true, domain: 2, wire: "wire.Puts", groups: large},
	{name: "nvshmem-peer", nvshmem: true, domain: oneHost, groups: unwired},
	{name: "nvshmem-puts", nvshmem: true, domain: 1, wire: "wire.Puts", groups: small},
	{name: "nvshmem-mixed", nvshmem: true, domain: 2, wire: "wire.Puts", groups: large},
}

// options skips the test unless the host has a GPU and the path's library.
func (p path) options(t *testing.T, ranks int) ranktest.Options {
	t.Helper()
	if ranktest.IsRank() {
		return ranktest.Options{Ranks: ranks}
	}
	find, least := nccl.Find, dl.Version{}
	if p.nvshmem {
		find = nvshmem.Find
	} else if p.gin || p.domain > 1 || p.together {
		least = dl.Version{2, 30, 7}
	}
	_, err := cuda.Count()
	if err == nil {
		library := find()
		if version, _ := dl.ParseVersion(library.Version); library.Problem != "" {
			err = errors.New(library.Problem)
		} else if version.Before(least) {
			err = fmt.Errorf("%s is %v, and this path needs %v", library.Path, version, least)
		}
	}
	if err != nil && os.Getenv("SHUNT_REQUIRE_GPU") == "" {
		t.Skip(err)
	} else if err != nil {
		t.Fatal(err)
	}
	shared := []string{"NCCL_SOCKET_IFNAME=lo", "NCCL_IB_DISABLE=1", "NCCL_NET_PLUGIN=none", "NCCL_NVLS_ENABLE=0"}
	shared = append(shared, p.env...)
	if p.domain > 1 || p.together {
		shared = append(shared, "NCCL_MULTI_RANK_GPU_ENABLE=1")
	}
	if p.gin {
		shared = append(shared, "NCCL_RMA_PLUGIN="+buildLoopback(t))
	}
	return ranktest.Options{Ranks: ranks, Env: func(rank int) []string { return append(slices.Clip(shared), p.hostID(rank)) }}
}

func (p path) hostID(rank int) string { return fmt.Sprint("NCCL_HOSTID=host", rank/p.domain) }

func buildLoopback(t *testing.T) string {
	t.Helper()
	plugin := filepath.Join(t.TempDir(), "libnccl-rma-loopback.so")
	build := exec.CommandContext(t.Context(), "cc", "-O1", "-shared", "-fPIC", "-o", plugin, "testdata/loopback.c", "-ldl", "-lpthread")
	if out, err := build.CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	return plugin
}

func (p path) open(ctx context.Context, b ops.Backend, g ep.Group) (ep.Transport, error) {
	open := nccl.Open
	if p.nvshmem {
		open = nvshmem.Open
	}
	var log strings.Builder
	g.Log = slog.New(slog.NewTextHandler(io.MultiWriter(os.Stderr, &log), &slog.HandlerOptions{Level: slog.LevelDebug}))
	transport, err := open(ctx, b, g)
	due := p.gin && g.Rank == 0 && (g.Ranks%p.domain != 0 || p.together)
	if warned := strings.Contains(log.String(), "smaller than a node"); err == nil && warned != due {
		return nil, errors.Join(fmt.Errorf("warned of unequal nodes: %t, and should be %t", warned, due), transport.Close())
	}
	return onPath{transport, p, g.Ranks}, err
}

// onPath is a transport that fails where it would have taken another path.
type onPath struct {
	ep.Transport
	path
	size int
}

func (t onPath) Domains() []int {
	size := t.domain
	for t.gin && (t.size%size != 0 || t.domain%size != 0) { // NCCL's teams are of one size, which divides every host's
		size--
	}
	return ep.DomainsOf(size, t.size)
}

func (t onPath) Connect(ctx context.Context, c ep.Config) (ep.Link, error) {
	link, err := t.Transport.Connect(ctx, c)
	if err != nil {
		return link, err
	}
	if found := t.Transport.Domains(); !t.nvshmem && !slices.Equal(found, t.Domains()) {
		return link, fmt.Errorf("the domains are %v, and should be %v", found, t.Domains())
	}
	if wire := fmt.Sprintf("%T", link.Wire); len(t.Domains()) > 1 && wire != t.wire {
		return link, fmt.Errorf("the wire is %s, and should be %s", wire, t.wire)
	}
	return link, nil
}

func openGPU(t *testing.T) *cuda.Backend {
	t.Helper()
	b, err := cuda.New(cuda.Options{})
	if err != nil {
		t.Fatal(err)
	}
	return b
}

// TestConformance starts processes for each size of group, since NVSHMEM serves one group in a process's life. Either library
// starts once in each.
func TestConformance(t *testing.T) {
	for _, p := range paths {
		t.Run(p.name, func(t *testing.T) {
			for _, ranks := range p.groups {
				t.Run(fmt.Sprint("ranks=", ranks), func(t *testing.T) {
					ranktest.Conformance(t, p.options(t, ranks), ranktest.Suite{
						Open: p.open, Backend: func(t *testing.T) ops.Backend { return backendtest.GPU(t, cuda.Options{})(t) },
						Select: func(c conformance.Case) bool { return c.Config.Placement.Ranks() == ranks }, Reconnects: !p.nvshmem,
					})
				})
			}
		})
	}
}

// TestBackToBack has two ranks in one process. Processes take turns on a card, so that a round between them takes milliseconds, and
// their kernels never race. NVSHMEM allows a process only one rank.
func TestBackToBack(t *testing.T) {
	for _, p := range []path{
		{name: "nccl-windows", domain: oneHost},
		{name: "nccl-slabs", domain: 1, wire: "*wire.Slabs", env: []string{"NCCL_WIN_ENABLE=0"}},
		{name: "gin", gin: true, domain: 1, wire: "wire.Puts", env: []string{"NCCL_LSA_TEAM_SIZE=1"}},
	} {
		t.Run(p.name, func(t *testing.T) {
			p.together = true
			ranktest.Run(t, p.options(t, 1), func(t *testing.T, _ ep.Group) {
				t.Setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32") // a worker has fewer, on which a copy could queue behind the wait for it
				in0, out1, err := os.Pipe()
				in1, out0, other := os.Pipe()
				if err := errors.Join(err, other); err != nil {
					t.Fatal(err)
				}
				var ranks sync.WaitGroup
				for _, g := range []ep.Group{overPipes(0, in0, out0), overPipes(1, in1, out1)} {
					b := backendtest.GPU(t, cuda.Options{})(t)
					ranks.Go(func() {
						if err := p.stress(t, b, g); err != nil {
							t.Error(err)
						}
					})
				}
				ranks.Wait()
			})
		})
	}
}

func (p path) stress(t *testing.T, b ops.Backend, g ep.Group) (err error) {
	transport, err := p.open(t.Context(), b, g)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, transport.Close()) }()
	ready, exchanges := func() error { return g.Barrier(t.Context(), nil) }, conformance.Exchanges(600)
	for name, config := range conformance.StressConfigs(1, 1) {
		link, err := transport.Connect(t.Context(), config)
		if err != nil {
			return err
		}
		start := time.Now()
		if err := g.Barrier(t.Context(), conformance.Stress(b, link, ready, exchanges)); err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
		t.Logf("%s: %d exchanges in %v", name, exchanges, time.Since(start))
	}
	return nil
}

func TestLoopbackPluginBuilds(t *testing.T) {
	plugin, err := dl.Open(buildLoopback(t))
	if err != nil {
		t.Fatal(err)
	}
	var symbols struct {
		Table dl.Func `c:"ncclRmaPlugin_v14"`
	}
	if err := plugin.Bind(&symbols); err != nil {
		t.Error(err)
	}
}
