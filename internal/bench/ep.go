package bench

import (
	"cmp"
	"context"
	"fmt"
	"io"

	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/ops"
)

// EPReport holds the times of dispatch and combine.
type EPReport struct {
	Hardware Hardware `json:"hardware"`
	// CopyRate is the bytes read and written in a second by a copy within a GPU that all ranks share.
	CopyRate float64 `json:"copy_bytes_per_second,omitempty"`
	// WireRate is the bytes a second to which each rank's wire was paced, if it was.
	WireRate float64    `json:"paced_bytes_per_second,omitempty"`
	Results  []EPResult `json:"results"`
	// Published holds other libraries' figures for those of the cases that have any.
	Published []Published `json:"published,omitempty"`
}

// EPResult is one phase at one size.
type EPResult struct {
	Tokens int    `json:"tokens"` // of each rank
	Mode   string `json:"mode"`
	// Phase is "dispatch", which ends with the rows packed by expert; "indexed dispatch", which leaves them in the windows
	// with a sorted index; or "combine", which begins with the outputs where ep.Received says.
	Phase        string  `json:"phase"`
	Microseconds float64 `json:"microseconds"`
	// Bandwidth is the bytes a second that one rank sends, to itself too.
	Bandwidth float64 `json:"bytes_per_second"`
	// Between is the part of that which leaves its domain, and so takes RDMA on a cluster.
	Between float64 `json:"bytes_per_second_between_domains"`
	// Share is the rate of the necessary payload of all ranks, each source row read once and each delivered row written
	// once, over the copy rate.
	Share float64 `json:"share_of_copy_rate,omitempty"`
	// WireShare is the time that a paced wire needs for the rows between domains, over that of the phase. The latter includes the
	// other phase's signals, which the wire may hide.
	WireShare float64 `json:"share_of_wire_rate,omitempty"`
}

// Print writes the report as a table.
func (r EPReport) Print(w io.Writer) error {
	var rows []string
	for _, c := range r.Results {
		share := "-"
		if r.WireRate > 0 {
			share = fmt.Sprintf("%.1f%% of %g GB/s", 100*c.WireShare, r.WireRate/1e9)
		} else if c.Share > 0 {
			share = fmt.Sprintf("%.1f%% of %.0f GB/s", 100*c.Share, r.CopyRate/1e9)
		}
		rows = append(rows, fmt.Sprintf("%d\t%s\t%s\t%.1f\t%.1f\t%.1f\t%s\t", c.Tokens, c.Mode, c.Phase, c.Microseconds,
			c.Bandwidth/1e9, c.Between/1e9, share))
	}
	share := "payload over copy rate"
	if r.WireRate > 0 {
		share = "share of the paced wire"
	}
	err := printTable(w, r.Hardware, "tokens\tmode\tphase\tµs\tGB/s a rank\tbetween domains\t"+share+"\t", rows)
	return cmp.Or(err, r.printPublished(w))
}

// Measure adds the results of one size, with evenly random routing. It is given all ranks and the zero Group, or else one
// rank of a group whose ranks all call it. Then only rank 0 gets results.
func (r *EPReport) Measure(ctx context.Context, g ep.Group, backends []ops.Backend, links []ep.Link, tokens int) (err error) {
	c := links[0].Config
	if c.TopK > c.Placement.Experts() {
		return fmt.Errorf("a token cannot choose %d of %d experts", c.TopK, c.Placement.Experts())
	}
	r.Hardware = identify(backends)
	if r.Results == nil && g.Gather == nil && r.WireRate == 0 {
		if r.CopyRate, err = copyRate(ctx, backends[0], r.Hardware); err != nil {
			return err
		}
	}
	repeats := max(1, min(20, 2048/tokens)) // in a program, so that its launch does not count
	ranks := make([]*epRank, len(links))
	for i, link := range links {
		if ranks[i], err = newEPRank(backends[i], link, tokens, repeats); err != nil {
			return fmt.Errorf("rank %d: %w", i, err)
		}
	}
	var seconds [epPrograms]float64
	for program := range seconds {
		if seconds[program], err = timeTogether(ctx, g, func(runs int) error { return runAll(ranks, program, runs) }); err != nil {
			return err
		}
	}
	if g.Rank > 0 {
		return nil
	}
	sent, err := countRows(backends[0], links[0], ranks[0].counts)
	for program := range seconds {
		seconds[program] /= float64(repeats)
	}
	r.add(c, tokens, sent, seconds)
	return err
}

// phaseSeconds takes the other phase's bare signals off a program's time. If noise in their time would leave
// nothing, it keeps the whole time, which the phase cannot exceed.
func phaseSeconds(program, bothBare float64) float64 {
	if net := program - bothBare/2; net > 0 {
		return net
	}
	return program
}

// traffic is the rows that move for one rank's tokens: all of them, and those that cross between domains.
type traffic struct{ all, between float64 }

type epTraffic struct{ dispatch, combine traffic }

func countRows(b ops.Backend, link ep.Link, counts ep.Counts) (epTraffic, error) {
	perExpert, expertErr := ops.Download[int32](b, counts.PerExpert)
	perRank, rankErr := ops.Download[int32](b, counts.PerRank)
	perDomain, domainErr := ops.Download[int32](b, counts.PerDomain)
	c, own := link.Config, link.Config.DomainOf(link.Rank)
	var copies, choices traffic
	for rank, n := range perRank {
		chosen, far := 0.0, 0.0
		for _, expert := range c.Placement.Held(rank) {
			chosen += float64(perExpert[expert])
		}
		if !own.Holds(rank) {
			far = 1
		}
		copies = traffic{copies.all + float64(n), copies.between + far*float64(n)}
		choices = traffic{choices.all + chosen, choices.between + far*chosen}
	}
	t := epTraffic{dispatch: copies, combine: choices}
	if c.RoundRows > 0 {
		t.dispatch.between = 0
		for domain, n := range perDomain {
			if domain != own.Index {
				t.dispatch.between += float64(n)
			}
		}
		if c.SumsOnRanks() {
			t.combine = t.dispatch
		} else if !c.Exact {
			t.combine.between = t.dispatch.between
		}
	}
	return t, cmp.Or(expertErr, rankErr, domainErr)
}

func (r *EPReport) add(c ep.Config, tokens int, t epTraffic, seconds [epPrograms]float64) {
	rows, choices := float64(tokens), float64(tokens*c.TopK)
	wide, sent := float64(ep.BF16.RowBytes(c.Hidden)), float64(c.Precision.RowBytes(c.Hidden))
	mode := "low latency"
	if c.RoundRows > 0 {
		mode = "throughput"
	}
	dispatch, delivered := "indexed dispatch", t.dispatch.all
	if c.Fetch {
		dispatch, delivered = "dispatch", choices
	}
	for _, phase := range []struct {
		name    string
		program int
		traffic
		rowBytes, payload float64
	}{
		{dispatch, dispatchOnly, t.dispatch, sent, rows*wide + delivered*sent},
		{"combine", combineOnly, t.combine, wide, (choices + rows) * wide},
	} {
		s := phaseSeconds(seconds[phase.program], seconds[bareSignals])
		result := EPResult{
			Tokens: tokens, Mode: mode, Phase: phase.name, Microseconds: 1e6 * s,
			Bandwidth: phase.all * phase.rowBytes / s, Between: phase.between * phase.rowBytes / s,
		}
		if r.CopyRate > 0 {
			result.Share = float64(c.Placement.Ranks()) * phase.payload / s / r.CopyRate
		}
		if r.WireRate > 0 {
			result.WireShare = phase.between * phase.rowBytes / r.WireRate / seconds[phase.program]
		}
		r.Results = append(r.Results, result)
	}
}

// copyRate returns 0 unless all ranks share a GPU.
func copyRate(ctx context.Context, b ops.Backend, h Hardware) (float64, error) {
	copier, ok := b.(interface {
		Copy(dst, src ops.Tensor) error
	})
	if !ok || h.Devices > 1 {
		return 0, nil
	}
	a := &ops.Arena{Backend: b}
	src, dst := a.New(ops.BF16, 1<<29), a.New(ops.BF16, 1<<29)
	if a.Err != nil {
		return 0, a.Err
	}
	err := ops.Run(b, ops.Random{Deviation: 1, Out: src})
	seconds, timeErr := timeRuns(ctx, func(runs int) error {
		for range runs {
			err = cmp.Or(err, copier.Copy(dst, src))
		}
		return cmp.Or(err, ops.Wait(b))
	})
	return 2 * float64(src.Size()) / seconds, timeErr
}
