package plan

import (
	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/ops"
)

// rankKind is all that a rank's memory depends on within one plan. So the nodes of a cluster mostly repeat the first.
type rankKind struct {
	Rank
	member            int // of its attention group
	domainSize, place int // of its NVLink domain, and in it
}

// dryRuns measures each kind of rank once, since a dry run takes time in proportion to all ranks.
type dryRuns map[rankKind]dryRun

type dryRun struct {
	arena     *ops.Arena
	wireBytes int
}

func (runs dryRuns) measure(b *builder, rank int, domains []int) (arena *ops.Arena, wireBytes int) {
	domain := ep.FindDomain(domains, len(b.plan.Ranks), rank)
	kind := rankKind{Rank: b.plan.Ranks[rank], member: rank % b.plan.GroupSize, domainSize: domain.Size, place: rank - domain.First}
	run, ok := runs[kind]
	if !ok {
		run.arena = new(ops.Arena)
		run.wireBytes = b.DryRun(run.arena, &b.plan, b.part(rank), b.dryLink(run.arena, rank, domains))
		runs[kind] = run
	}
	return run.arena, run.wireBytes
}

// dryLink counts a rank's window. Those of other domains are absent, so that the memory which stands for them counts too.
func (b *builder) dryLink(arena *ops.Arena, rank int, domains []int) ep.Link {
	p := &b.plan
	link := ep.Link{Config: p.Exchange, Rank: rank, Wire: dryWire{}}
	if !p.Exchanges() {
		return link
	}
	allocate := arena.New
	if p.HasCPUExperts() {
		allocate = arena.NewShared
	}
	own := allocate(ops.U8, p.Exchange.WindowSize())
	link.Windows = make([]ops.Tensor, len(p.Ranks))
	for _, peer := range ep.FindDomain(domains, len(p.Ranks), rank).Ranks() {
		link.Windows[peer] = own
	}
	return link
}

type dryWire struct{}

func (dryWire) Send(ep.Batch) []ops.Op              { return nil }
func (dryWire) Flush(ep.Batch) []ops.Op             { return nil }
func (dryWire) Verify(ep.Batch, ops.Await) []ops.Op { return nil }
