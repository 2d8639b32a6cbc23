package runner

import (
	"cmp"
	"context"
	"math/bits"

	"golang.org/x/sync/errgroup"

	"github.com/shunt/shunt/engine/internal/plan"
	"github.com/shunt/shunt/engine/internal/tier"
	"github.com/shunt/shunt/models"
	"github.com/shunt/shunt/ops"
	"github.com/shunt/shunt/weights"
)

// Source is what a rank loads.
type Source struct {
	// Checkpoint is nil for random weights. If the plan lets experts move, it must stay open until the rank has stopped.
	Checkpoint *weights.Checkpoint
	// Vocab returns how many of the head's rows are tokens. It may block, and the weights load meanwhile.
	Vocab func() (int, error)
	// HostTier is nil if the rank has none. It must stay open until the rank has stopped.
	HostTier *tier.Memory
	// HostNodes is equal for the ranks that share their host memory. If it is nil, all do.
	HostNodes []int
}

// program is a recording, and the division of the input block that it reads.
type program[Input any] struct {
	input *Input
	recording
}

type recording struct {
	list []ops.Op // until it is recorded
	ops.Program
	inHalves *recording // the same with two-batch overlap; nil if no step needs that, or it makes no difference
}

func (p *recording) run(overlap bool) error {
	if overlap && p.inHalves != nil {
		return p.inHalves.Run()
	}
	return p.Run()
}

// bucket returns the index of the smallest program that takes n.
func bucket(n int) int { return bits.Len(uint(n - 1)) }

// Prepare loads the weights and records every program. Kernels compile while the weights load. No rank may take a step until
// all are prepared, since allocating can stall a GPU that they share.
func (r *Rank) Prepare(ctx context.Context, from Source) error {
	recordings, err := r.describe()
	if err != nil {
		return err
	}
	tasks, ctx := errgroup.WithContext(ctx)
	tasks.Go(func() error {
		vocab, err := from.Vocab()
		if err != nil {
			return err
		}
		limitSamplers(recordings, vocab)
		return r.compile(recordings)
	})
	tasks.Go(func() error {
		if from.Checkpoint == nil {
			return r.shard.Randomize(ctx, r.backend)
		}
		return r.shard.Load(ctx, r.backend, from.Checkpoint)
	})
	if err := tasks.Wait(); err != nil {
		return err
	}
	for _, p := range recordings {
		if p.Program, err = r.backend.Record(p.list...); err != nil {
			return err
		}
		p.list = nil
	}
	if from.HostTier != nil && r.swapStaging.Present() {
		if r.swapper, err = newSwapper(r, from.HostTier, from.HostNodes); err != nil {
			return err
		}
	}
	if r.mover != nil {
		r.mover.checkpoint = from.Checkpoint
		err = r.mover.staging.Prepare(r.backend)
	}
	return cmp.Or(err, r.drain())
}

func (r *Rank) compile(recordings []*recording) error {
	compiler, ok := r.backend.(ops.Compiler)
	if !ok {
		return nil
	}
	var all []ops.Op
	for _, p := range recordings {
		all = append(all, p.list...)
	}
	return compiler.Compile(all...)
}

// describe lists the operations of every program.
func (r *Rank) describe() ([]*recording, error) {
	if r.role() == plan.CPUExperts {
		return r.describeExperts()
	}
	inputs, sampleInputs := newBlock(r.forwardBlock), newBlock(r.sampleBlock)
	all, err := r.describeForwards(inputs)
	all = append(all, r.describeSamplers(sampleInputs)...)
	add := func(more []*recording, failed error) { all, err = append(all, more...), cmp.Or(err, failed) }
	if r.plan.DraftSlots > 0 {
		add(r.describeVerifiers(inputs, sampleInputs))
	}
	if r.plan.DraftTokens > 0 && err == nil {
		add(r.describeDrafter(inputs, sampleInputs))
	}
	return all, err
}

// step returns what the model needs of an input, for a program that takes chunks or only decodes.
func (r *Rank) step(in *forwardInput, chunks bool) models.Step {
	return models.Step{
		Batch: in.batch(in.paged, chunks), WindowBatch: in.batch(in.windowed, chunks),
		Tokens: in.tokens.Tensor, Last: r.sampler.last, Touched: r.counter(touchedAt), Saturated: r.saturation.counts,
		Choices: r.choicesOf(in.tokens.Len()), Load: r.meter.load, Borrowed: r.borrowed,
	}
}

func (r *Rank) describeForwards(inputs block) (all []*recording, err error) {
	most := r.plan.StepTokens
	describe := func(tokens int, chunks bool) *program[forwardInput] {
		in := newForwardInput(inputs, r.plan, tokens, false)
		p := &program[forwardInput]{input: in}
		step := r.step(in, chunks)
		list, failed := r.shard.Forward(step)
		p.list, all, err = r.resolved(step, in, list), append(all, &p.recording), cmp.Or(err, failed)
		if r.plan.MayOverlap(tokens) {
			list, failed := r.shard.ForwardInHalves(step)
			p.inHalves = &recording{list: r.resolved(step, in, list)}
			all, err = append(all, p.inHalves), cmp.Or(err, failed)
		}
		return p
	}
	for i := range bucket(most) + 1 {
		r.prefillers = append(r.prefillers, describe(min(1<<i, most), true))
		if i <= bucket(r.plan.SequenceSlots) {
			r.decoders = append(r.decoders, describe(min(1<<i, most), false))
		}
	}
	return all, err
}

func (r *Rank) describeSamplers(inputs block) (all []*recording) {
	for i := range bucket(r.plan.LogitRows()) + 1 {
		p, _ := r.describeSampler(inputs, min(1<<i, r.plan.LogitRows()))
		r.samplers, all = append(r.samplers, p), append(all, &p.recording)
	}
	return all
}

// describeSampler returns the program's last operation too.
func (r *Rank) describeSampler(inputs block, most int) (*program[sampleInput], ops.Sample) {
	in := newSampleInput(inputs, most)
	rows := ops.Count{Live: in.count.Tensor, Max: most}
	head, logits := r.shard.Logits(rows, in.rows.Tensor)
	sample := r.sampler.sample(rows, logits, in.params, r.output.Slice(outputHeader, r.output.Len()))
	return &program[sampleInput]{in, recording{list: append(head, sample)}}, sample
}

// limitSamplers keeps the described programs from sampling the rows that pad the head.
func limitSamplers(recordings []*recording, vocab int) {
	for _, p := range recordings {
		for i, op := range p.list {
			if sample, ok := op.(ops.Sample); ok {
				sample.Vocab = vocab
				p.list[i] = sample
			}
		}
	}
}

// choicesOf returns the routers' choices of a program for so many tokens. They lie together, so that one short read gets all.
func (r *Rank) choicesOf(tokens int) ops.Tensor {
	if !r.choices.Present() {
		return r.choices
	}
	return r.choices.View(0, ops.I32, r.choices.Dim(0), r.plan.Share(tokens), r.choices.Dim(2))
}
