// Package runner is one rank. It allocates what a plan gives it, loads the weights, records the model's programs, and then
// turns the leader's messages into work for its back end. It decides nothing.
//
// One goroutine calls Connect, Prepare, then Forward and Sample for each step, and last Stop and Close.
package runner

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"

	"github.com/shunt/shunt/engine/internal/kvcache"
	"github.com/shunt/shunt/engine/internal/plan"
	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/models"
	"github.com/shunt/shunt/ops"
)

// Rank is a model's shard on one back end, with the buffers through which steps go in and out.
type Rank struct {
	plan     *plan.Plan
	index    int
	backend  ops.Backend
	shard    *models.Shard
	exchange *ep.Exchange            // nil unless the ranks exchange
	fault    <-chan error            // its link's
	mover    *mover                  // nil unless experts may move
	borrowed *models.BorrowedExperts // nil unless it is a GPU that borrows its CPU's
	swapper  *swapper                // nil unless it has a tier in host memory
	meter    meter
	drafter  drafter // zero unless the model drafts
	verification
	last lastForward

	tables      models.HostTables // zero unless ranks share them
	closeTables func() error

	forwardBlock, sampleBlock ops.Tensor
	swapStaging               ops.Tensor
	sampler                   samplerState
	output                    ops.Tensor // the counts of experts touched, then an ops.Sampled for each row
	blockTables               [][]int32  // of the Paged layers, for each sequence slot
	choices, lastChoices      ops.Tensor // room for models.Step.Choices, and those of the last forward pass
	touched                   uint32     // the count in output, when it was last read
	saturation                saturation // zero unless the KV cache is FP8

	// Programs for 1, 2, 4 and so on tokens or rows, so that back ends can fit their kernels to the size.
	decoders, prefillers []*program[forwardInput]
	samplers             []*program[sampleInput]
	verifiers            []verifier
}

// outputHeader is the bytes of Rank.output that come before its rows. It holds counts of I32, each at an offset of its own.
// Nobody reads that of the drafter's experts.
const touchedAt, draftTouchedAt, outputHeader = 0, 8, 16

// counter returns one of the header's counts.
func (r *Rank) counter(offset int) ops.Tensor { return r.output.View(offset, ops.I32, 1) }

// ErrTransport is in the error of a transport that did not connect, or failed its trial.
var ErrTransport = errors.New("the trial exchange failed")

// Connect allocates a rank, given its plan.Plan.Part of the model. It tries the exchange before any weight is loaded, so all
// ranks call it together.
func Connect(ctx context.Context, b ops.Backend, p *plan.Plan, part *models.Model, link ep.Link, g ep.Group) (*Rank, error) {
	arena := &ops.Arena{Backend: b}
	r := &Rank{plan: p, backend: b, closeTables: func() error { return nil }}
	if size := part.Bytes().Host; size > 0 && len(p.Ranks) > 1 && !p.HasCPUExperts() {
		err := r.shareHostTables(ctx, size, g)
		runtime.AddCleanup(r, func(closeTables func() error) { _ = closeTables() }, r.closeTables) // a start that fails closes no rank
		if err != nil {
			return nil, fmt.Errorf("sharing the table of n-grams: %w", err)
		}
	}
	if p.HasCPUExperts() && link.Rank != ep.HostRank { // a card that is too small has no memory to lose
		arena.Pack(func(dry *ops.Arena) { DryRun(dry, p, part, link) })
	}
	r.allocate(arena, part, link)
	if arena.Err == nil && p.Exchanges() {
		if err := r.exchange.Check(ctx, b, g); err != nil {
			return nil, fmt.Errorf("%w: %w", ErrTransport, err)
		}
	}
	return r, arena.Err
}

// DryRun is a plan.Planner's way to measure a rank.
func DryRun(a *ops.Arena, p *plan.Plan, part *models.Model, link ep.Link) (wireBytes int) {
	r := &Rank{plan: p}
	if r.allocate(a, part, link); r.exchange != nil {
		return r.exchange.WireSize()
	}
	return 0
}

// allocate takes all of a rank's tensors from an arena.
func (r *Rank) allocate(a *ops.Arena, m *models.Model, link ep.Link) {
	p := r.plan
	r.index, r.fault, r.forwardBlock = link.Rank, link.Fault, a.New(ops.I32, forwardInputSize(p))
	if p.Exchanges() {
		r.exchange = ep.NewExchange(a, link)
	}
	if p.SpreadsExperts() { // each sparse layer has a placement of its own
		r.meter.layers = r.exchange.NewLayers(a, p.Experts.Layers, p.Experts.MaxCopies)
	}
	switch r.role() {
	case plan.Full:
		r.allocateFull(a, m, link)
	case plan.CPUExperts:
		r.allocateExperts(a, m)
	}
	if p.Experts.Movable {
		r.mover = newMover(r, r.shard.NewStaging(a))
	}
}

func (r *Rank) allocateFull(a *ops.Arena, m *models.Model, link ep.Link) {
	p := r.plan
	r.sampleBlock, r.sampler = a.New(ops.I32, sampleInputSize(p)), newSamplerState(a, p, m.Vocab)
	r.output, r.blockTables = a.New(ops.U8, outputHeader+p.LogitRows()*ops.SampledSize), make([][]int32, p.SequenceSlots)
	if m.Experts > 0 {
		r.choices = a.New(ops.I32, m.SparseLayers-m.Draft.SparseLayers, p.Share(p.StepTokens), m.TopK)
		r.meter.load = a.New(ops.U64, m.SparseLayers, m.Experts)
	}
	if m.HasFP8Cache() {
		r.saturation = saturation{a.New(ops.I32, p.StepTokens), make([]int32, p.StepTokens)}
	}
	if p.HostTier != nil {
		r.swapStaging = a.New(ops.U8, ops.SwapLanes, ops.SwapLaneBytes)
	}
	c := models.ShardConfig{
		Tokens: p.StepTokens, LogitRows: p.LogitRows(), Positions: p.Context, PromptContexts: p.PromptContexts(),
		Pages: r.cacheEntries(models.Paged), WindowPages: r.cacheEntries(models.Window), SequenceSlots: r.cacheEntries(models.State),
		SpareSlots: p.Exchange.Host.SpareSlots, StayingSlots: p.Exchange.Host.StayingSlots,
		HostEmbedding: p.HasCPUExperts(), HostTables: r.tables, Halves: p.Overlaps(), Sequences: p.SequenceSlots,
	}
	if p.SpreadsExperts() {
		c.Exchanges = r.meter.layers.All()
	} else if m.Experts > 0 {
		c.Exchanges = slices.Repeat([]ep.Layer{ep.Alone(a, m.Experts, p.StepTokens, m.TopK, m.ExpertHidden)}, m.SparseLayers)
	}
	if p.GroupSize > 1 {
		c.Team = ep.NewTeam(a, link)
		if p.SpreadsExperts() {
			r.meter.layers.Include(c.Team)
		}
	}
	r.shard = models.NewShard(a, m, c)
	if p.DraftSlots > 0 {
		r.allocateVerification(a)
	}
	if p.DraftTokens > 0 {
		r.drafter = drafter{mask: m.Draft.Mask, sampled: a.New(ops.U8, p.DraftSlots, ops.SampledSize)}
	}
}

// cacheEntries returns how many pages or states each layer of a kind has on this rank.
func (r *Rank) cacheEntries(kind models.CacheKind) int {
	if spec, ok := kvcache.Find(r.plan.Caches, kind); ok {
		return spec.Entries(r.plan.CacheCapacity(r.index))
	}
	return 0
}

func (r *Rank) role() plan.Role { return r.plan.Ranks[r.index].Role }

// member returns the rank's index in its attention group.
func (r *Rank) member() int { return r.index % r.plan.GroupSize }

// Fault receives a failure that the transport has found. It is nil for a transport that reports none.
func (r *Rank) Fault() <-chan error { return r.fault }

// Abort ends the rank's waits for its peers. Any goroutine may call it, and it returns at once.
func (r *Rank) Abort(cause error) { r.backend.Abort(cause) }

// Stop returns when the rank has no work left, and so no longer writes to its peers' windows or reads its checkpoint.
func (r *Rank) Stop() {
	r.mover.stop()
	r.swapper.stop()
	_ = r.drain() // whoever stops a rank already has a cause
}

// Close closes the back end. All ranks must have stopped.
func (r *Rank) Close() error { return errors.Join(r.backend.Close(), r.closeTables()) }

// drain waits for all queued work.
func (r *Rank) drain() error { return r.backend.Read(make([]byte, outputHeader), r.output)() }
