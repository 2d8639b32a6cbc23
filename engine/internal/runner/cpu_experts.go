package runner

import (
	"cmp"
	"log/slog"

	"github.com/shunt/shunt/engine/internal/protocol"
	"github.com/shunt/shunt/models"
	"github.com/shunt/shunt/ops"
)

// allocateExperts is allocateFull for the role plan.CPUExperts.
func (r *Rank) allocateExperts(a *ops.Arena, m *models.Model) {
	r.output, r.meter.load = a.New(ops.U8, outputHeader), a.New(ops.U64, m.SparseLayers, m.Experts)
	r.shard = models.NewShard(a, m, models.ShardConfig{ExpertsOnly: true, Tokens: r.plan.StepTokens, Exchanges: r.meter.layers.All()})
}

// describeExperts lists that role's programs. They serve the GPU's tokens, and sample nothing.
func (r *Rank) describeExperts() (all []*recording, err error) {
	inputs, most := newBlock(r.forwardBlock), r.plan.StepTokens
	for i := range bucket(most) + 1 {
		p := &program[forwardInput]{input: newForwardInput(inputs, r.plan, min(1<<i, most), false)}
		if p.list, err = r.shard.Serve(p.input.batch(p.input.paged, true).Tokens, r.counter(touchedAt)); err != nil {
			return nil, err
		}
		r.prefillers, all = append(r.prefillers, p), append(all, &p.recording)
		if r.plan.DraftTokens == 0 || i > bucket(r.plan.DecodeTokens()) {
			continue
		}
		pass := &program[forwardInput]{input: p.input}
		if pass.list, err = r.shard.ServeDraft(p.input.batch(p.input.paged, true).Tokens, r.counter(draftTouchedAt)); err != nil {
			return nil, err
		}
		r.drafter.extenders, all = append(r.drafter.extenders, pass), append(all, &pass.recording)
	}
	return all, nil
}

// serveDrafts takes part in each pass of the GPU's drafter that reaches its experts. The first has the tokens of the forward pass.
func (r *Rank) serveDrafts(m protocol.Drafting) error {
	tokens := r.last.GroupTokens
	for depth := 0; depth < m.Length && m.GroupProposals > 0; depth++ {
		if err := r.drafter.extenders[bucket(tokens)].Run(); err != nil {
			return err
		}
		tokens = m.GroupProposals
	}
	return nil
}

// BorrowFrom lets a GPU compute the CPU's experts from copies, where that is faster. It follows the CPU's Prepare and comes
// before the GPU's, whose programs read those experts and depend on the CPU's speed. Unless assumed is nil, it stands for
// the costs that are measured.
func (r *Rank) BorrowFrom(cpu *Rank, assumed *ops.Costs, log *slog.Logger) error {
	borrowed, err := r.shard.Borrow(r.backend, cpu.shard)
	if err != nil {
		log.Warn("the GPU cannot read the CPU's experts, so long prompts will be slow", "error", err)
		return nil
	}
	costs, err := borrowed.Measure(r.backend, cpu.backend)
	if err != nil {
		return err
	}
	r.borrowed = borrowed
	r.exchange.Borrow(*cmp.Or(assumed, &costs))
	log.Info("the GPU borrows the CPU's experts where that is faster", "copy", costs.Copy, "on_cpu", costs.Read, "each_row", costs.Row)
	return nil
}
