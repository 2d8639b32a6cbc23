package plan

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"sort"

	"github.com/shunt/shunt/engine/internal/kvcache"
	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/models"
	"github.com/shunt/shunt/ops"
)

// ErrNoRoom is the error of a model that the devices cannot hold. It comes wrapped, with the figures.
var ErrNoRoom = errors.New("the model does not fit")

const (
	// cpuCache is the KV cache of a CPU, unless one context needs more. Its pages are committed on first use.
	cpuCache = 4 << 30
	// deviceReserve is left free on a GPU, for kernels, graphs, and the scratch that does not grow with a step.
	deviceReserve = 768 << 20
)

// device is one memory and the ranks that share it.
type device struct {
	ops.Info
	ranks []int
	fixed int64 // the bytes that they allocate, as the plan stands. Until they are given pages, that is all but the KV cache
	// unseen is what the driver and the transport's library take: by rounding allocations up, and for an exchange between domains.
	unseen int64
}

// devices measures the ranks by a dry run.
func (b *builder) devices(sites []Site) []*device {
	var devices []*device
	byName, wire, shared, runs := map[string]*device{}, 0, int64(0), dryRuns{}
	for rank, s := range sites {
		if s.Node != "" {
			s.Device += " of " + s.Node
		}
		d := byName[s.Device]
		if d == nil {
			d = &device{Info: s.Info}
			byName[s.Device], devices = d, append(devices, d)
		}
		if !s.Host && s.Domains != nil {
			s.Domains = b.plan.Exchange.Domains // NVSHMEM maps no window beyond these, even where it could
		}
		arena, wireBytes := runs.measure(b, rank, s.Domains)
		if !s.Host {
			wire = max(wire, wireBytes)
		}
		if !s.Host && len(sites[rank].Domains) > 1 {
			d.unseen += int64(ep.QueuesSize(len(sites))) + b.graphBytes()
		}
		if !s.Host && !b.plan.HasCPUExperts() { // with those, the GPU's tensors are packed
			d.unseen += arena.Rounding + b.mostCacheRounding(rank)
		}
		d.ranks = append(d.ranks, rank)
		d.fixed += arena.Size
		shared += arena.Shared
		if b.plan.Ranks[rank].Role == CPUExperts { // what the GPU shares with it lies in host memory
			d.fixed += shared
		} else if s.Host && !b.plan.HasCPUExperts() {
			d.fixed += arena.Shared
			if len(d.ranks) > 1 { // the first has counted the tables that they share
				d.fixed -= b.Model.Bytes().Host
			}
		}
	}
	for _, d := range devices {
		d.fixed += int64(len(d.ranks) * wire) // symmetric memory has one size on all ranks
	}
	return devices
}

// mostCacheRounding bounds what the driver adds to a rank's pages, whose number is not yet known.
func (b *builder) mostCacheRounding(rank int) (bytes int64) {
	for _, layer := range b.part(rank).CacheSpecs() {
		if layer.Kind == models.Paged {
			bytes += int64(len(layer.Tensors)) * ops.DevicePage
		}
	}
	return bytes
}

// sizeCaches gives the KV cache what the weights and buffers leave, and cuts the context to that.
func (b *builder) sizeCaches(sites []Site) error {
	p := &b.plan
	least := cmp.Or(b.MaxModelLen, min(p.Context, cmp.Or(b.CacheTokens, leastContext)))
	if b.CacheTokens > 0 && b.CacheTokens < least {
		return fmt.Errorf("a KV cache of %d tokens cannot hold a context of %d", b.CacheTokens, least)
	}
	least = max(least, b.CacheTokens)
	if err := b.checkHostTables(sites); err != nil {
		return err
	}
	wantedSlots := p.SequenceSlots
	if b.MaxNumSeqs == 0 {
		b.fitSlots(sites, least)
	}
	b.fitSnapshots(sites, max(least, p.Context))
	devices := b.devices(sites)
	for _, d := range devices {
		pages, err := b.cachePages(d, least)
		if err != nil {
			return err
		}
		for _, rank := range d.ranks {
			p.Ranks[rank].Pages = pages
		}
		p.Context = min(p.Context, pages*ops.PageSize)
	}
	for group := range slices.Chunk(p.Ranks, p.GroupSize) {
		fewest := slices.MinFunc(group, func(a, b Rank) int { return cmp.Compare(a.Pages, b.Pages) }).Pages
		for i := range group {
			group[i].Pages = fewest
		}
	}
	for _, d := range devices {
		b.Log.Info("memory planned", "device", d.Device, "name", d.Name, "ranks", len(d.ranks), "weights_and_buffers", gib(d.fixed),
			"cache", gib(b.plannedCache(d)), "cache_tokens_per_rank", p.Ranks[d.ranks[0]].Pages*ops.PageSize)
	}
	if p.SequenceSlots < wantedSlots {
		b.Log.Info("fewer sequences run at once than by default, to fit the memory", "max_num_seqs", p.MaxNumSeqs)
	}
	return nil
}

// checkHostTables sees that each GPU's node has room for one copy of the tables that stay in host memory.
func (b *builder) checkHostTables(sites []Site) error {
	size := b.Model.Bytes().Host
	for _, s := range sites {
		if s.FreeHostMemory > 0 && size > s.FreeHostMemory {
			return fmt.Errorf("%w in the memory of %s: its table of n-grams needs %s there, and %s is free",
				ErrNoRoom, cmp.Or(s.Node, "the host"), gib(size), gib(s.FreeHostMemory))
		}
	}
	return nil
}

// cacheBytes returns the size of so many pages for each rank on a device.
func (b *builder) cacheBytes(d *device, pages int) (bytes int64) {
	for _, rank := range d.ranks {
		bytes += int64(pages*ops.PageSize) * b.part(rank).CacheBytes()
	}
	return bytes
}

// plannedCache is cacheBytes for the pages that each rank has been given.
func (b *builder) plannedCache(d *device) (bytes int64) {
	for _, rank := range d.ranks {
		bytes += b.cacheBytes(&device{ranks: []int{rank}}, b.plan.Ranks[rank].Pages)
	}
	return bytes
}

// usable returns the memory of a device that the plan may fill.
func (b *builder) usable(d *device) int64 {
	if d.Host {
		return d.FreeMemory
	}
	scratch := int64(len(d.ranks)) * b.scratchBytes(d.Scratch)
	return min(d.FreeMemory-deviceReserve-scratch-d.unseen, int64(b.MemoryUtilization*float64(d.TotalMemory)))
}

// scratchBytes returns what a rank's back end allocates for itself.
func (b *builder) scratchBytes(s ops.Scratch) int64 {
	p, m := &b.plan, b.Model
	received, castHidden, castWidth := p.StepTokens, 0, 0
	if p.SpreadsExperts() {
		received = p.Exchange.MostReceived()
	}
	if m.FP8Experts {
		castWidth = m.ExpertWidth
	}
	if m.FP8Experts && p.Exchange.Precision != ep.FP8 {
		castHidden = m.ExpertHidden
	}
	return s.Bytes(p.DecodeTokens(), m.Heads, m.KVHeads, m.HeadDim) + s.ExpertBytes(received, received*m.TopK, castHidden, castWidth)
}

// cachePages returns the KV cache of each rank on a device, which must hold at least the given tokens.
func (b *builder) cachePages(d *device, least int) (int, error) {
	usable := b.usable(d)
	if cache := b.cacheBytes(d, kvcache.PagesFor(least)); d.fixed+cache > usable {
		return 0, fmt.Errorf("%w on %s (%s): weights and buffers need %s and a KV cache of %d tokens %s, but %s of its %s can be used.\n%s",
			ErrNoRoom, d.Device, d.Name, gib(d.fixed), least, gib(cache), gib(max(usable, 0)), gib(d.TotalMemory), b.waysToFit(d))
	}
	if b.CacheTokens > 0 {
		return kvcache.PagesFor(b.CacheTokens), nil
	}
	page := max(b.cacheBytes(d, 1), 1) // it costs nothing if every layer has a window or a state
	contextPages := kvcache.PagesFor(b.plan.Context)
	pages := min(int((usable-d.fixed)/page), b.plan.SequenceSlots*contextPages)
	if d.Host {
		pages = min(pages, max(contextPages, int(cpuCache/page)))
	}
	return pages, nil
}

// waysToFit is the advice for a device that is too small.
func (b *builder) waysToFit(d *device) string {
	name := b.Names.Of
	advice := fmt.Sprintf("Try a lower %s, %s or %s, %s, %s fp8, ",
		name("MaxModelLen"), name("MaxNumBatchedTokens"), name("MaxNumSeqs"), name("Precision.Quantization"), name("Precision.Cache"))
	switch {
	case d.Host:
		return advice + "a smaller model, or a host with more memory"
	case b.Model.Experts > 1 && !b.plan.Exchanges():
		advice += name("CPUExperts") + " auto, "
	case b.plan.HasCPUExperts() && b.plan.Ranks[0].ExpertSlots > 1:
		advice += "a higher " + name("CPUExperts") + ", "
	}
	return advice + "a higher " + name("MemoryUtilization") + ", more GPUs, or serving on the CPU"
}

// fitSlots lowers the number of sequence slots until they take at most half of the memory that they and the KV cache divide,
// once that holds the given tokens. It matters where each sequence has a window or a recurrent state.
func (b *builder) fitSlots(sites []Site, least int) {
	spare := func(slots int) (bytes []int64) {
		trial := *b
		trial.plan.SequenceSlots = slots
		for _, d := range trial.devices(sites) {
			bytes = append(bytes, trial.usable(d)-d.fixed-b.cacheBytes(d, kvcache.PagesFor(least)))
		}
		return bytes
	}
	withOne := spare(1)
	tooMany := func(slots int) bool {
		return !slices.EqualFunc(spare(slots), withOne, func(left, all int64) bool {
			return left >= 0 && (left >= all/2 || b.Model.CacheBytes() == 0)
		})
	}
	p := &b.plan
	switch {
	case slices.Min(withOne) < 0:
		p.SequenceSlots = 1
	case tooMany(p.SequenceSlots):
		p.SequenceSlots = 1 + sort.Search(p.SequenceSlots-1, func(i int) bool { return tooMany(i + 2) })
	default:
		return
	}
	p.MaxNumSeqs = p.SequenceSlots * len(sites) / p.GroupSize
}

// fitSnapshots gives recurrent layers entries for snapshots, which also use those of idle sequence slots. They take at most a
// quarter of the memory that is left once the KV cache holds the given tokens, and so never shorten the context.
func (b *builder) fitSnapshots(sites []Site, tokens int) {
	const least, gpuSpacing = 8, 256
	p := &b.plan
	if b.Model.StateBytes() == 0 {
		return
	}
	snapshots := max(least, p.SequenceSlots/2)
	for _, d := range b.devices(sites) {
		var each int64
		for _, rank := range d.ranks {
			if p.Ranks[rank].Role == Full {
				each += b.part(rank).StateBytes()
			}
		}
		if spare := b.usable(d) - d.fixed - b.cacheBytes(d, kvcache.PagesFor(tokens)); each > 0 {
			snapshots = min(snapshots, int(max(spare, 0)/4/each))
		}
	}
	p.Snapshots, p.SnapshotSpacing = snapshots, gpuSpacing
	if sites[0].Host {
		p.SnapshotSpacing = ops.PageSize
	}
}
