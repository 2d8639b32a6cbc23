package engine

import (
	"cmp"
	"fmt"
	"log/slog"
	"slices"

	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/models"
	"github.com/shunt/shunt/ops"
)

// A team is the consecutive ranks that split the attention of the same sequences: by default, one. The scheduler takes it for
// a single rank. All its ranks get the same messages, and so have the same seats and pages, and draw the same tokens.

// split gives the layout teams of some size.
func (l *layout) split(size int) error {
	for rank := 0; rank < size && size > 1; rank++ {
		part, err := l.model.Part(rank, size)
		if err != nil {
			return fmt.Errorf("--tensor-parallel-size: %w", err)
		}
		l.parts = append(l.parts, part)
	}
	return nil
}

func (l *layout) teamSize() int { return max(len(l.parts), 1) }

func (l *layout) teams() int { return len(l.pages) / l.teamSize() }

// part returns what a rank holds of the model.
func (l *layout) part(rank int) *models.Model {
	if l.parts == nil {
		return l.model
	}
	return l.parts[rank%len(l.parts)]
}

// share returns the most that one rank owns of a team's tokens.
func (l *layout) share(tokens int) int { return ops.Share(tokens, 0, l.teamSize()) }

// domainsOf returns the size of each run of ranks that write to each other directly.
func domainsOf(c *Config, sites []site) []int {
	return ep.Refine(ep.DomainsOf(c.DomainSize, len(sites)), sites[0].Domains)
}

// teamSizes returns those that divide every domain and that the model can take, from 1 up.
func teamSizes(c *Config, m *models.Model, sites []site) (sizes []int) {
	domains := append(domainsOf(c, sites), len(sites))
	for size := 1; size <= min(m.MostRanks(), len(sites)); size++ {
		if !slices.ContainsFunc(domains, func(n int) bool { return n%size != 0 }) {
			sizes = append(sizes, size)
		}
	}
	return sizes
}

// planTeams divides the model, or says which sizes would do.
func (l *layout) planTeams(c *Config, sites []site) error {
	size, sizes := c.TensorParallelSize, teamSizes(c, l.model, sites)
	if err := l.split(size); err != nil || size < 2 || slices.Contains(sizes, size) {
		return err
	} else if len(sites)%size != 0 {
		return fmt.Errorf("--tensor-parallel-size is %d, and must divide the %d ranks: it can be one of %v", size, len(sites), sizes)
	}
	return fmt.Errorf("--tensor-parallel-size is %d, and must divide each run of ranks that can address each other's memory, "+
		"as in an NVLink domain and never over tcp. Those have %v ranks, so it can be one of %v", size, domainsOf(c, sites), sizes)
}

// shrinkTeams lowers their size to one that the survivors of a failure can form.
func shrinkTeams(c *Config, m *models.Model, sites []site) {
	sizes := slices.DeleteFunc(teamSizes(c, m, sites), func(size int) bool { return size > max(c.TensorParallelSize, 1) })
	if size := slices.Max(sizes); size < c.TensorParallelSize {
		c.Log.Warn("attention is split over fewer ranks than were asked for, since some are lost", "tensor_parallel_size", size)
		c.TensorParallelSize = size
	}
}

// suggestTeams returns the flags for the smallest teams that hold the wanted context, or else for those that hold the most.
// It returns none unless that is more than the given context.
func suggestTeams(c Config, m *models.Model, sites []site, context int) (advice string) {
	c.Log = slog.New(slog.DiscardHandler)
	for _, size := range teamSizes(&c, m, sites) {
		if size <= max(c.TensorParallelSize, 1) || context == cmp.Or(c.MaxModelLen, m.MaxPositions) {
			continue
		}
		trial := c
		trial.TensorParallelSize = size
		if l, err := fitLayout(&trial, m, sites); err == nil && l.context > context {
			context, advice = l.context, fmt.Sprintf("--ep-size %d --tensor-parallel-size %d would hold a context of %d tokens", len(sites), size, l.context)
		}
	}
	return advice
}

// byTeam checks the ranks' results of a step, and makes one of each team's. It returns nil if that has ended the crew.
func (c *crew) byTeam(st *step, results []result) (merged []result) {
	size := c.layout.teamSize()
	for team := range st.batches {
		b, ranks := &st.batches[team], results[team*size:][:size]
		sum := result{drawn: ranks[0].drawn}
		for member, r := range ranks {
			if err := checkResult(r, sum.drawn, len(b.rows), countIDs(b.traces, member, size)); err != nil {
				c.fail(team*size+member, err)
				return nil
			}
			sum.touched += r.touched
		}
		sum.routing = interleave(b.traces, ranks)
		merged = append(merged, sum)
	}
	return merged
}

// checkResult holds a rank to the draws of its team's first, since each goes on from the tokens that it drew itself.
func checkResult(r result, first []Token, rows, routed int) error {
	if len(r.drawn) != rows {
		return fmt.Errorf("it answered %d rows of %d", len(r.drawn), rows)
	} else if len(r.routing) != routed {
		return fmt.Errorf("it answered %d routed experts of %d", len(r.routing), routed)
	}
	for i := range first {
		if ours, theirs := r.drawn[i].ID, first[i].ID; ours != theirs {
			return fmt.Errorf("it drew token %d, and the first rank of its attention group %d from the same logits", ours, theirs)
		}
	}
	return nil
}
