// Package nccl is the transport on NVIDIA's NCCL, for GPU ranks that are processes.
//
// Ranks that NVLink joins write to each other's windows, from NCCL 2.29.2 on. Rows for the others go by GIN (GPU-initiated
// networking) from inside a kernel, where NCCL offers that and nvcc and NCCL's headers are installed. Otherwise, or with
// NCCL_GIN_ENABLE=0, they go by ncclSend and ncclRecv.
package nccl

import (
	"context"
	"errors"
	"os"
	"slices"
	"strconv"
	"unsafe"

	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/ep/internal/wire"
	"github.com/shunt/shunt/internal/dl"
	"github.com/shunt/shunt/ops"
)

var defaults = map[string]string{
	"NCCL_GRAPH_REGISTER":      "0",                         // registering slabs would have a capture wait for peers
	"NCCL_NUM_RMA_CTX":         "0",                         // the host's one-sided calls are not used, and would start a thread that spins
	"NCCL_GIN_ERROR_QUERY_SEC": "0",                         // or NCCL would ask the NIC for a failed completion only every 10 s
	"NCCL_GIN_GDAKI_QP_DEPTH":  strconv.Itoa(ep.QueueDepth), // it stands since kernels/gin.cu asks for no depth, which would override the user's
}

type transport struct {
	wire.End
	library  dl.Copy
	domains  []int
	hasGIN   bool
	settings ginSettings // of all ranks

	world *comm
	// windows is world, or this host's ranks if world has no windows, or nil if those have none either.
	windows *comm
	comms   []*comm

	gin          gin       // once a link has needed it
	memories     []uintptr // from ncclMemAlloc, one for each link
	captured     bool      // graphs may hold world's sends
	stopWatching func()
}

// Open starts NCCL on all ranks together. See ep.Transport.
func Open(ctx context.Context, b ops.Backend, g ep.Group) (ep.Transport, error) {
	end, err := wire.NewEnd(ctx, b, g)
	if err != nil {
		return nil, err
	}
	t := &transport{End: end, stopWatching: func() {}}
	if err := t.open(ctx); err != nil {
		return nil, errors.Join(err, t.Close())
	}
	return t, nil
}

func (t *transport) open(ctx context.Context) error {
	versions, err := wire.Share(ctx, t.End, "loading NCCL", func(context.Context) (_ dl.Version, err error) {
		awaitAborts()
		t.library, err = bind()
		return t.library.Version, errors.Join(err, wire.Defaults(defaults))
	})
	if err != nil {
		return err
	}
	if err := wire.Same("NCCL's version", versions); err != nil {
		return err
	}
	settings, err := ep.Share(ctx, t.Group, ownGINSettings(), nil)
	if err != nil {
		return err
	}
	t.settings = combined(settings)
	var reaches []reach
	if t.world, reaches, err = t.join(ctx, ep.Domain{Size: t.Ranks}); err != nil {
		return err
	}
	hosts, err := t.Hosts(ctx, os.Getenv("NCCL_HOSTID"))
	if err != nil {
		return err
	}
	r := reaches[0]
	if r.Team == 0 || wire.Same("", reaches) != nil {
		return t.openHosts(ctx, hosts)
	}
	t.windows, t.domains, t.hasGIN = t.world, ep.DomainsOf(r.Team, t.Ranks), r.GIN && !t.settings.Off
	if r.Team < slices.Max(hosts) {
		t.Announcer().WarnContext(ctx, "NCCL's domains are smaller than a node, so rows within it cross the network; "+
			"give every node the same number of ranks", "nodes", hosts, "domains", t.domains)
	}
	return nil
}

// openHosts looks for windows within each host, since without GIN a communicator that spans hosts has none.
func (t *transport) openHosts(ctx context.Context, hosts []int) error {
	t.domains = ep.DomainsOf(1, t.Ranks)
	if !api.GetLsaDevicePointer.Found() || len(hosts) == 1 || len(hosts) == t.Ranks {
		return nil
	}
	local, reaches, err := t.join(ctx, ep.FindDomain(hosts, t.Ranks, t.Rank))
	if err != nil {
		return err
	}
	for rank, r := range reaches {
		if r.Team != ep.FindDomain(hosts, t.Ranks, rank).Size {
			return nil
		}
	}
	t.windows, t.domains = local, hosts
	return nil
}

func (t *transport) join(ctx context.Context, d ep.Domain) (*comm, []reach, error) {
	c := newComm(t.Backend)
	t.comms = append(t.comms, c)
	if err := c.join(ctx, t.End, d); err != nil {
		return nil, nil, err
	}
	reaches, err := wire.Share(ctx, t.End, "asking what NCCL offers", func(context.Context) (reach, error) { return c.reach(t.library.Version) })
	return c, reaches, err
}

func (t *transport) Domains() []int { return slices.Clone(t.domains) }

// Connect may be called again once no rank uses its last link, which spares NCCL's start. All links' memory stays until Close.
func (t *transport) Connect(ctx context.Context, c ep.Config) (ep.Link, error) {
	if err := t.Agree(ctx, c, t.domains); err != nil {
		return ep.Link{}, err
	}
	t.stopWatching()
	k := connection{transport: t, Link: ep.Link{Config: c, Rank: t.Rank, Windows: make([]ops.Tensor, t.Ranks)}}
	if err := k.connect(ctx); err != nil {
		return ep.Link{}, err
	}
	// Aborting a communicator frees its windows under the kernels that use them, unless graphs hold it.
	var release func()
	if t.captured {
		release = t.world.abort
	}
	k.Fault, t.stopWatching = wire.Watch(t.Backend, k.pulse, c.Timeout, t.poll, release)
	t.Announcer().InfoContext(ctx, "NCCL is connected", "version", t.library.Version.String(), "domains", t.domains, "between", k.between)
	return k.Link, nil
}

func (t *transport) poll() error {
	for _, c := range t.comms {
		if _, err := c.poll("NCCL's asynchronous error"); err != nil {
			return err
		}
	}
	return nil
}

// Close aborts the communicators, which is NCCL's only way to end one without its peers. That drops rows which are
// still on their way, so close no rank before all have finished their last step.
func (t *transport) Close() error {
	t.stopWatching()
	for _, c := range t.comms {
		c.abort()
	}
	if !t.captured {
		awaitAborts()
	}
	var err error
	for _, memory := range t.memories { // NCCL holds the pages for as long as a window maps them
		err = errors.Join(err, t.onThread(func() error { return call(api.MemFree, memory) }))
	}
	t.comms, t.memories = nil, nil
	return err
}

func (t *transport) allocate(size int) (ops.Tensor, error) {
	var addr uintptr
	if err := t.onThread(func() error { return call(api.MemAlloc, uintptr(unsafe.Pointer(&addr)), uintptr(size)) }); err != nil {
		return ops.Tensor{}, err
	}
	t.memories = append(t.memories, addr)
	return wire.Memory(addr, size), nil
}

// onThread is for calls that need the card, but no communicator.
func (t *transport) onThread(calls func() error) error {
	thread := dl.NewThread()
	defer thread.Close()
	if err := thread.Do(t.Backend.MakeCurrent); err != nil {
		return err
	}
	return thread.Do(calls)
}
