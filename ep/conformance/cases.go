// Package conformance checks dispatch and combine on any back end and transport.
//
// Every rank derives all ranks' tokens from a seed, so it knows what it must receive without asking. The ranks of a check
// can therefore be goroutines, or processes on different hosts.
package conformance

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/ops"
)

// Case is a group, and the traffic that it must carry.
type Case struct {
	Name   string
	Config ep.Config
	// Rows is Rows.Max. Low-latency mode is used if it holds that many, and throughput mode otherwise.
	Rows    int
	Traffic Traffic
	Seed    uint64
	// Delay is the longest that a rank dawdles before each phase.
	Delay time.Duration
}

// Traffic is a pattern of routing.
type Traffic uint8

// The patterns. In all but Even some choices, and some whole rows, are ops.NoExpert.
const (
	Even       Traffic = iota
	Skewed             // a few experts get most tokens
	OneExpert          // and no other
	Unwanted           // rank 0 receives nothing
	SilentRank         // rank 0 sends nothing
)

// shape is what the cases vary.
type shape struct {
	hidden, topK, experts int
	domains               []int
	replicas              int
	precision             ep.Precision
	budget                int
	fetch, compact        bool
	traffic               Traffic
}

func (s shape) inModes(name string, rows int, seed uint64) []Case {
	ranks := 0
	for _, size := range s.domains {
		ranks += size
	}
	c := ep.Config{
		Placement: replicate(s.experts, ranks, s.replicas, seed), Hidden: s.hidden, TopK: s.topK, Precision: s.precision,
		Domains: s.domains, Fetch: s.fetch, Multiprocessors: s.budget, Timeout: time.Minute,
	}
	low, sums, exact := c, c, c
	low.LowLatencyRows = rows
	sums.RoundRows = rows - 1 // one token more than the window holds
	exact.RoundRows, exact.Exact = (rows+2)/3, true
	sums.RoundBuffers, exact.RoundBuffers = 1+int(seed%2), 2
	if s.compact {
		sums.Compact, sums.RoundRows, sums.RoundBuffers = true, (rows+4)/5, 1+int(seed%3)
		exact.Compact, exact.RoundRows, exact.RoundBuffers = true, (rows+6)/7, 4-int(seed%3)
	}
	return []Case{
		{Name: name + "/low latency", Config: low, Rows: rows, Traffic: s.traffic, Seed: seed},
		{Name: name + "/throughput", Config: sums, Rows: rows, Traffic: s.traffic, Seed: seed},
		{Name: name + "/exact throughput", Config: exact, Rows: rows, Traffic: s.traffic, Seed: seed},
	}
}

// replicate spreads experts evenly, and adds up to some replicas of the first few.
func replicate(experts, ranks, replicas int, seed uint64) ep.Placement {
	p, err := ep.Spread(experts, ranks)
	if err != nil {
		panic(err)
	}
	random, held := rand.New(rand.NewPCG(seed, 1)), make([][]int, ranks)
	for rank := range held {
		held[rank] = p.Held(rank)
	}
	for range replicas {
		if rank, expert := random.IntN(ranks), random.IntN(min(experts, 3)); !slices.Contains(held[rank], expert) {
			held[rank] = append(held[rank], expert)
		}
	}
	if p, err = ep.NewPlacement(experts, held); err != nil {
		panic(err)
	}
	return p
}

// Cases returns the shapes that every transport must carry, each in every mode.
func Cases() (cases []Case) {
	for i, c := range []struct {
		name string
		rows int
		shape
	}{
		{"hidden 2880", 9, shape{hidden: 2880, topK: 4, experts: 32, domains: []int{4}}},
		{"hidden 3584", 9, shape{hidden: 3584, topK: 8, experts: 32, domains: []int{2}, budget: 2}},
		{"hidden 8, top 1", 9, shape{hidden: 8, topK: 1, experts: 6, domains: []int{3}}},
		{"top 32", 9, shape{hidden: 72, topK: 32, experts: 40, domains: []int{2, 2}, traffic: Skewed}},
		{"30 experts on 8 ranks", 9, shape{hidden: 72, topK: 6, experts: 30, domains: []int{8}}},
		{"896 experts", 40, shape{hidden: 72, topK: 16, experts: 896, domains: []int{2}}},
		{"one rank", 9, shape{hidden: 72, topK: 3, experts: 5, domains: []int{1}}},
		{"5 ranks in unequal domains", 9, shape{hidden: 72, topK: 3, experts: 17, domains: []int{1, 4}, traffic: Skewed}},
		{"6 ranks in three domains", 9, shape{hidden: 72, topK: 3, experts: 17, domains: []int{3, 1, 2}}},
		{"a rank that sends nothing", 9, shape{hidden: 72, topK: 3, experts: 12, domains: []int{2, 2}, traffic: SilentRank}},
		{"a rank that receives nothing", 9, shape{hidden: 72, topK: 3, experts: 12, domains: []int{2, 2}, traffic: Unwanted}},
		{"all to one expert", 700, shape{hidden: 8, topK: 3, experts: 12, domains: []int{2, 2}, traffic: OneExpert}},
		{"replicas", 9, shape{hidden: 72, topK: 3, experts: 12, domains: []int{2, 2}, replicas: 9, traffic: Skewed}},
		{"fetched", 9, shape{hidden: 72, topK: 3, experts: 12, domains: []int{2, 2}, fetch: true}},
		{"fetched FP8", 9, shape{hidden: 136, topK: 3, experts: 12, domains: []int{2, 2}, precision: ep.FP8, fetch: true}},
		{"FP8", 9, shape{hidden: 2880, topK: 3, experts: 12, domains: []int{2, 2}, precision: ep.FP8}},
		{"FP8 with powers of two", 9, shape{hidden: 136, topK: 3, experts: 12, domains: []int{2}, precision: ep.FP8PowerOfTwo}},
		{"compact", 40, shape{hidden: 1032, topK: 2, experts: 12, domains: []int{1, 2, 1}, replicas: 9, traffic: Skewed, compact: true}},
		{"compact, all to one expert", 40, shape{hidden: 72, topK: 3, experts: 12, domains: []int{2, 2}, traffic: OneExpert, compact: true}},
		{"compact, long rounds", 1500, shape{hidden: 8, topK: 2, experts: 16, domains: []int{1, 1, 1, 1, 1, 1}, compact: true}},
		{"compact, fetched FP8", 20, shape{hidden: 136, topK: 3, experts: 12, domains: []int{2, 2}, precision: ep.FP8, fetch: true, compact: true}},
		{"two wide tokens", 2, shape{hidden: 7168, topK: 8, experts: 32, domains: []int{4}, precision: ep.FP8}},
		{"messages for several queues", 40, shape{hidden: 4096, topK: 2, experts: 3, domains: []int{1, 1}}},
	} {
		modes := c.inModes(c.name, c.rows, uint64(i))
		if c.compact { // which low-latency mode never is
			modes = modes[1:]
		}
		cases = append(cases, modes...)
	}
	return cases
}

// Random returns a case of any shape, skew and delay.
func Random(seed uint64) Case {
	random := rand.New(rand.NewPCG(seed, 2))
	s := shape{
		hidden: 8 * (1 + random.IntN(1<<random.IntN(9))), experts: 9 + random.IntN(60), replicas: random.IntN(2) * random.IntN(9),
		precision: ep.Precision(random.IntN(3)), budget: random.IntN(2) * random.IntN(5), traffic: Traffic(random.IntN(5)),
	}
	s.fetch = random.IntN(2) == 0
	s.topK = 1 + random.IntN(min(s.experts, 1<<random.IntN(6)))
	for range 1 + random.IntN(3) {
		s.domains = append(s.domains, 1+random.IntN(3))
	}
	s.compact = random.IntN(2) == 0
	c := s.inModes(fmt.Sprint("seed ", seed), 2+random.IntN(30), seed)[random.IntN(3)]
	c.Delay = time.Duration(random.IntN(2)) * time.Millisecond
	return c
}

// batch is one rank's tokens in one run.
type batch struct {
	count   int
	rows    []ops.BFloat16
	ids     []int32
	weights []float32
}

// batchOf is full in the first run, and of any size later.
func (c Case) batchOf(run, rank int) batch {
	random := rand.New(rand.NewPCG(c.Seed, uint64(run<<16|rank)))
	b := batch{count: c.Rows}
	if run > 0 {
		b.count = random.IntN(c.Rows + 1)
	}
	if c.Traffic == SilentRank && rank == 0 {
		b.count = 0
	}
	for range b.count {
		size := []float32{1, 1e-6, 1000, 0}[random.IntN(8)%4*random.IntN(2)]
		for range c.Config.Hidden {
			outlier := 1 + 999*float32(random.IntN(200)/199)
			b.rows = append(b.rows, ops.ToBF16(size*outlier*float32(random.NormFloat64())))
		}
		for _, id := range c.choose(random) {
			b.ids, b.weights = append(b.ids, id), append(b.weights, random.Float32())
		}
	}
	return b
}

func (c Case) choose(random *rand.Rand) []int32 {
	p, ids := c.Config.Placement, slices.Repeat([]int32{ops.NoExpert}, c.Config.TopK)
	if c.Traffic == Even {
		for k, expert := range random.Perm(p.Experts())[:len(ids)] {
			ids[k] = int32(expert)
		}
		return ids
	}
	for k := range len(ids) * min(random.IntN(6), 1) {
		expert := random.IntN(p.Experts())
		switch c.Traffic {
		case Skewed:
			expert = random.IntN(1 + expert)
		case OneExpert:
			expert = p.Experts() - 1
		}
		unwanted := c.Traffic == Unwanted && slices.Contains(p.Held(0), expert)
		if !unwanted && random.IntN(8) > 0 && !slices.Contains(ids, int32(expert)) {
			ids[k] = int32(expert)
		}
	}
	return ids
}

// output is what an expert makes of an origin's token.
func (c Case) output(run, origin, token, expert int) []ops.BFloat16 {
	seed, y := ops.Hash(c.Seed, uint64(run<<56|origin<<44|expert<<28|token)), make([]ops.BFloat16, c.Config.Hidden)
	for i := range y {
		y[i] = ops.ToBF16(ops.Noise(seed, uint64(i)))
	}
	return y
}
