package plan

import (
	"cmp"
	"math/bits"

	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/models"
)

// OverlapMode has the values of engine.Overlap, where they are described.
type OverlapMode int

// The modes.
const (
	OverlapAuto OverlapMode = iota
	OverlapOn
	OverlapOff
)

// leastOverlapped is the default of the fewest tokens that are cut in two. Fewer take too little time on a wire.
const leastOverlapped = 32

// Overlap says which steps may run in two halves. With the zero value none may.
type Overlap struct {
	// DecodeTokens and PrefillTokens are the fewest that the largest batch of such a step has, without a prompt and with one.
	DecodeTokens, PrefillTokens int
	// Forced has all of those run so, and not only the sizes that gain by it.
	Forced bool
}

// Overlaps reports whether the ranks have room and programs for steps in two halves.
func (p *Plan) Overlaps() bool { return p.Overlap != Overlap{} }

// MayOverlap reports whether some step with up to so many tokens in each attention group may run so.
func (p *Plan) MayOverlap(tokens int) bool {
	return p.Overlaps() && tokens >= min(p.Overlap.DecodeTokens, p.Overlap.PrefillTokens)
}

// HalfTokens returns the most tokens in either half of an attention group's batch, given the most that any group has in the step.
func (p *Plan) HalfTokens(groupTokens int) int {
	return models.HalfTokens(min(1<<bits.Len(uint(groupTokens-1)), p.StepTokens), p.GroupSize)
}

// planOverlap is part of planExchange. Within a domain kernels write to their peers themselves, and leave no time for other work.
func (b *builder) planOverlap() {
	p, forced := &b.plan, b.Overlap == OverlapOn
	o := Overlap{max(cmp.Or(b.OverlapDecodeTokens, leastOverlapped), 2), max(cmp.Or(b.OverlapPrefillTokens, leastOverlapped), 2), forced}
	if b.Overlap == OverlapOff || !forced && len(p.Exchange.Domains) < 2 || p.StepTokens < min(o.DecodeTokens, o.PrefillTokens) {
		return
	}
	p.Overlap = o
	p.Exchange.RoundBuffers = min(p.overlapBuffers(), 2) // one for each half, unless fitExchange finds a wire to keep busy
	if p.GroupSize > 1 {
		p.Exchange.Teams.Rows = models.RoomForHalves(p.StepTokens, p.GroupSize)
	}
}

// overlapBuffers returns how many buffers of throughput mode the halves of a step can use, given its rounds. Some wires take that
// mode for few rows too.
func (p *Plan) overlapBuffers() int {
	x, rows := p.Exchange, p.Share(p.HalfTokens(p.StepTokens))
	if !p.Overlaps() || x.RoundRows == 0 {
		return 0
	}
	return min(2*x.Rounds(rows), ep.MaxRoundBuffers)
}
