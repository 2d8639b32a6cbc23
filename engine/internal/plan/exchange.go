package plan

import (
	"cmp"
	"math/bits"
	"sort"

	"github.com/shunt/shunt/ep"
)

const (
	// lowLatencyRows is the most tokens of a rank that are exchanged in low-latency mode.
	lowLatencyRows = 256
	// A round of throughput mode gives each rank's experts enough rows to be bound by arithmetic. More would only take memory.
	roundRowsOfAll, leastRoundRows = 16384, 512

	// Between domains, a rank's buffers grow with the group. The modes hold fewer rows until they fit these bytes.
	exchangeBudget, lowLatencyBudget = 1536 << 20, 384 << 20
	// Rounds shrink in steps of so many rows, and to no fewer.
	roundRowsStep = 8
	// Compact rounds stage a token once for each domain, and the host steers them. That pays if a domain gets at most this share of the tokens.
	compactShare = 0.75
)

// planExchange sizes the ranks' windows, and places the experts as if nothing were known of their load.
func (b *builder) planExchange(sites []Site) (err error) {
	p, m, ranks := &b.plan, b.Model, len(sites)
	x := ep.Config{Hidden: cmp.Or(m.ExpertHidden, m.Hidden), Exact: b.Exact, Timeout: b.Timeout, Domains: b.domains(sites)}
	if p.GroupSize > 1 {
		x.Teams = m.TeamConfig(p.GroupSize, p.StepTokens, p.LogitRows())
	} else if m.Experts == 0 || ranks == 1 {
		return nil
	}
	if m.Experts == 0 { // the attention groups need windows, and the trial exchange needs somewhere to send a row
		x.TopK, x.LowLatencyRows = 1, 1
		x.Placement, err = ep.Spread(ranks, ranks)
		p.Exchange = x
		return cmp.Or(err, x.Check())
	}
	slots, err := b.shareSlots(sites)
	if err != nil {
		return err
	}
	if err := b.placeEvenly(slots, min(ranks, 1+b.RedundantExperts)); err != nil {
		return err
	}
	rows := p.Share(p.StepTokens)
	x.Placement, x.TopK, x.LowLatencyRows = p.Experts.Layers[0], m.TopK, min(rows, lowLatencyRows)
	if m.FP8Experts {
		x.Precision = ep.FP8
	}
	if rows > lowLatencyRows {
		perRank := roundRowsOfAll >> bits.Len(uint(ranks-1)) // as if the ranks were the next power of two
		x.RoundRows = min(rows, max(perRank, leastRoundRows))
	}
	p.Exchange = x
	b.planOverlap()
	if err := p.Exchange.Check(); err != nil || len(x.Domains) < 2 {
		return err
	}
	b.fitExchange(rows)
	return p.Exchange.Check()
}

// fitExchange keeps the exchange of a group that spans domains within its budget, for steps of so many rows. The tokens that
// low-latency mode then cannot hold go through gateways, which sends fewer rows between the domains.
func (b *builder) fitExchange(rows int) {
	x := &b.plan.Exchange
	size := func() int64 { return max(b.windowBytes(0, x.Domains), b.windowBytes(len(b.plan.Ranks)-1, x.Domains)) }
	roundRows := cmp.Or(x.RoundRows, rows)
	for x.RoundRows = 0; x.LowLatencyRows > 1 && size() > lowLatencyBudget; {
		x.LowLatencyRows /= 2
	}
	if rows <= x.LowLatencyRows {
		return
	}
	x.Compact = x.DomainShare() <= compactShare
	take := func(steps int) {
		x.RoundRows = min(steps*roundRowsStep, roundRows)
		x.RoundBuffers = max(min(x.Rounds(rows), ep.PipelinedRounds), b.plan.overlapBuffers())
	}
	fitting := sort.Search((roundRows+roundRowsStep-1)/roundRowsStep, func(i int) bool {
		take(i + 1)
		return size() > exchangeBudget
	})
	take(max(fitting, 1))
}

// graphBytes estimates what a GPU's driver takes for the graphs of a rank's exchanges between domains. Measured on an H200, a kernel's
// launch takes up to 4 KiB, and a graph 110 KiB.
func (b *builder) graphBytes() int64 {
	const (
		perRound           = 16 * 4 << 10
		perCompactExchange = 4 * 110 << 10 // over slabs, whose calls need graphs. Other wires take one
	)
	p := &b.plan
	if p.Exchange.RoundRows == 0 {
		return 0
	}
	rows, halves := p.Share(p.StepTokens), 0
	if p.Overlaps() {
		halves = 2
	}
	// There is a program for each power of two of tokens, so all together have twice the rounds of the largest.
	perLayer := 2 * p.Exchange.Rounds(rows) * (1 + halves/2) * perRound
	if p.Exchange.Compact {
		perLayer = bits.Len(uint(rows)) * (1 + halves) * perCompactExchange
	}
	return int64(b.Model.SparseLayers * perLayer)
}
