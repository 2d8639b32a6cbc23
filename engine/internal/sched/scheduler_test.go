package sched

import (
	"cmp"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/shunt/shunt/engine/internal/kvcache"
	"github.com/shunt/shunt/engine/internal/plan"
	"github.com/shunt/shunt/models"
	"github.com/shunt/shunt/ops"
)

// TestSchedulerAgainstNaiveTwin sends random traffic, with shared prefixes and cancellations, through small caches.
// Every other run speculates, half of those with the model's drafter, and in every other pair of runs masks come late. Every third has lower tiers.
// In every fifth, some tokens saturate the cache.
func TestSchedulerAgainstNaiveTwin(t *testing.T) {
	for name, vary := range map[string]func(*plan.Plan, *rand.Rand){
		"full pages":   func(*plan.Plan, *rand.Rand) {},
		"windows":      func(p *plan.Plan, random *rand.Rand) { addCache(p, models.Window, 1+random.IntN(70)) },
		"recurrent":    addState,
		"prompt forms": func(p *plan.Plan, _ *rand.Rand) { p.PromptTile = 1 },
		"prompt tiles": func(p *plan.Plan, random *rand.Rand) {
			addState(p, random)
			p.PromptTile, p.StepTokens = ops.DeltaTile, max(p.StepTokens, ops.DeltaTile)
		},
	} {
		t.Run(name, func(t *testing.T) {
			totals := runTwins(t, vary)
			if totals.Preemptions < 50 || totals.CachedTokens < 10_000 || totals.HostCachedTokens < 1000 || totals.DiskCachedTokens < 300 ||
				totals.AcceptedTokens < 1000 || totals.DraftedTokens < totals.AcceptedTokens+1000 {
				t.Errorf("the traffic was too easy: %+v", totals)
			}
		})
	}
}

func addCache(p *plan.Plan, kind models.CacheKind, window int) {
	p.Caches = append(p.Caches, kvcache.Spec{Kind: kind, Window: window})
}

func addState(p *plan.Plan, random *rand.Rand) {
	addCache(p, models.State, 0)
	p.Snapshots, p.SnapshotSpacing = random.IntN(20), ops.PageSize*(1+random.IntN(2))
}

func runTwins(t *testing.T, vary func(*plan.Plan, *rand.Rand)) (totals Stats) {
	for seed := range uint64(150) {
		random := rand.New(rand.NewPCG(seed, 0))
		pages, slots := 2+random.IntN(30), 1+random.IntN(6)
		p := toyPlan(1+random.IntN(3), pages, slots, slots+random.IntN(1<<random.IntN(10)))
		vary(p, random)
		context, texts := pages*ops.PageSize, [][]int32{nil}
		var drafter Drafter
		if seed%2 == 1 {
			drafter, p.DraftSlots = seer{&texts, random, 0.1}, 1+random.IntN(plan.MaxDraftSlots)
		}
		if drafter != nil && random.IntN(2) == 0 {
			drafter, p.DraftTokens = nil, 1+random.IntN(ops.MaxDraft)
			p.DraftBlock = random.IntN(2) * (p.DraftTokens + 1)
		}
		p.AttentionSpan = 1 + random.IntN(200)
		s := newSimulation(p, drafter)
		s.config.FixedLength = random.IntN(2) == 0
		if seed%4 >= 2 {
			s.isLate = func(*MaskJob) bool { return random.IntN(4) == 0 }
		}
		if seed%3 == 0 {
			s.addTiers(random)
		}
		if seed%5 == 0 {
			s.saturateEvery = 100
		}
		s.seer = seer{&texts, random, 0.1}
		requests := map[*Sequence]Request{}
		var all []*Sequence
		for s.tendTiers() || len(all) < 25 || !s.Idle() || len(s.late) > 0 {
			for len(all) < 25 && random.IntN(3) > 0 {
				r := randomRequest(random, texts[random.IntN(len(texts))], context)
				text := slices.Clone(r.Prompt)
				for _, token := range naiveWithForms(r, context, p.PromptTile > 0).Tokens {
					text = append(text, token.ID)
				}
				texts, all = append(texts, text), append(all, s.submit(r))
				requests[all[len(all)-1]] = r
			}
			if len(all) > 0 && random.IntN(40) == 0 {
				seq := all[random.IntN(len(all))]
				s.Remove(seq)
				delete(requests, seq)
			}
			if len(s.late) > 0 && random.IntN(3) == 0 {
				s.catchUp(random.IntN(len(s.late)))
			}
			s.turn()
		}

		for seq, r := range requests {
			if err := s.wantOutcome(seq, r); err != nil {
				t.Fatalf("seed %d, request %d: %v", seed, seq.arrival, err)
			}
		}
		for _, g := range s.groups {
			if held, _ := g.cache.Usage(); held != 0 || len(g.freeSlots) != slots {
				t.Fatalf("seed %d: %d pages are still held, and %d of %d slots came back", seed, held, len(g.freeSlots), slots)
			}
		}
		if s.tiers != nil && s.tiers.Filling() {
			t.Fatalf("seed %d: entries of a tier are still being filled", seed)
		}
		totals.HostCachedTokens += s.totals.HostCachedTokens
		totals.DiskCachedTokens += s.totals.DiskCachedTokens
		totals.Preemptions += s.totals.Preemptions
		totals.DraftedTokens += s.totals.DraftedTokens
		totals.AcceptedTokens += s.totals.AcceptedTokens
		totals.CachedTokens += s.totals.CachedTokens
	}
	return totals
}

// randomRequest begins with a part of some earlier text.
func randomRequest(random *rand.Rand, earlier []int32, context int) Request {
	shared := random.IntN(len(earlier) + 1)
	r := Request{
		Prompt: slices.Clone(earlier[:shared]), MaxTokens: random.IntN(60), Priority: random.IntN(3) - 1,
		PromptLogprobs: random.IntN(5) == 0, Sampling: Sampling{Seed: random.Uint64()},
	}
	for range 1 + random.IntN(1<<random.IntN(10)) {
		r.Prompt = append(r.Prompt, random.Int32N(toyVocab))
	}
	r.Prompt = r.Prompt[:min(len(r.Prompt), context-1)]
	r.StableTokens = random.IntN(2) * random.IntN(len(r.Prompt))
	if random.IntN(3) == 0 {
		r.StopTokens, r.MinTokens = []int32{0}, random.IntN(r.MaxTokens+1)
	}
	if random.IntN(3) == 0 {
		r.Sampling.PresencePenalty = 1
	}
	if random.IntN(3) == 0 {
		r.Sampling.LogitBias = map[int32]float32{0: float32(random.IntN(100))}
	}
	switch random.IntN(6) {
	case 0, 1:
		r.Constraint = &toyConstraint{}
	case 2:
		r.Constraint = struct{ Constraint }{&toyConstraint{}} // no Rewinder
	}
	return r
}

var update = flag.Bool("update", false, "rewrite the transcripts")

// TestTranscripts runs the scripts in testdata. Lines that begin with > are commands, those with # comments, and the rest
// are what the commands print.
func TestTranscripts(t *testing.T) {
	paths, _ := filepath.Glob("testdata/*.txt")
	if len(paths) == 0 {
		t.Fatal("no transcripts")
	}
	for _, path := range paths {
		want, err := os.ReadFile(path)
		if err != nil {
			t.Fatal(err)
		}
		var script transcript
		for line := range strings.Lines(string(want)) {
			if strings.ContainsAny(line[:1], ">#\n") {
				script.WriteString(line)
			}
			if command, ok := strings.CutPrefix(line, ">"); ok {
				script.do(strings.Fields(command))
			}
		}
		if *update {
			err = os.WriteFile(path, []byte(script.String()), 0o600)
		} else if script.String() != string(want) {
			t.Errorf("%s differs; go test -update rewrites it as:\n%s", path, script.String())
		}
		if err != nil {
			t.Fatal(err)
		}
	}
}

type transcript struct {
	strings.Builder
	*simulation
	names    map[*Sequence]string
	lastText []int32
}

func (s *transcript) do(words []string) {
	option := func(name string, otherwise int) int {
		for _, word := range words {
			if text, ok := strings.CutPrefix(word, name+"="); ok {
				otherwise, _ = strconv.Atoi(text)
			}
		}
		return otherwise
	}
	switch words[0] {
	case "start":
		p := toyPlan(option("ranks", 1), option("pages", 64), option("slots", 4), option("tokens", 64))
		if window := option("window", 0); window > 0 {
			addCache(p, models.Window, window)
		}
		if option("recurrent", 0) > 0 {
			addCache(p, models.State, 0)
			p.Snapshots, p.SnapshotSpacing = option("snapshots", 8), option("spacing", 32)
		}
		p.AttentionSpan = option("span", p.AttentionSpan)
		s.simulation = newSimulation(p, nil)
		s.names = map[*Sequence]string{}
	case "add": // prompts with one text share their tokens
		r := Request{
			Prompt: slices.Repeat([]int32{int32(option("text", len(s.names)))}, option("prompt", 1)), MaxTokens: option("output", 1),
			Priority: option("priority", 0), CacheSalt: strconv.Itoa(option("salt", 0)), StableTokens: option("stable", 0),
			Tenant: strconv.Itoa(option("tenant", 0)),
		}
		if after := option("after", 0); after > 0 { // it begins with so many tokens of the last prompt and its output
			r.Prompt = slices.Concat(s.lastText[:after], r.Prompt)
		}
		s.lastText = slices.Clone(r.Prompt)
		for _, token := range naive(r, s.plan.Context).Tokens {
			s.lastText = append(s.lastText, token.ID)
		}
		s.names[s.submit(r)] = words[1]
	case "cancel":
		for seq, name := range s.names {
			if name == words[1] {
				s.Remove(seq)
			}
		}
	case "run": // prints only the steps that have a chunk of several tokens
		for !s.Idle() {
			if line := s.step(); s.planned != nil && s.planned.Info.PrefillTokens > 0 {
				fmt.Fprintln(s, line)
			}
		}
	case "step":
		for range option("times", 1) {
			fmt.Fprintln(s, s.step())
		}
	}
}

// step returns each rank's chunks as positions, and then what ended.
func (s *transcript) step() string {
	inSlot := map[[2]int]string{}
	note := func() {
		for _, g := range s.groups {
			for _, seq := range g.running {
				inSlot[[2]int{g.index, int(seq.slot)}] = s.names[seq]
			}
		}
	}
	note()
	preemptions := s.totals.Preemptions
	s.turn()
	note()

	var words []string
	for rank, b := range cmp.Or(s.planned, &Step{}).batches {
		if len(s.groups) > 1 {
			words = append(words, fmt.Sprintf("rank%d:", rank))
		}
		for _, c := range b.forward.Chunks {
			words = append(words, fmt.Sprintf("%s[%d:%d]", inSlot[[2]int{rank, int(c.Slot)}], c.Start, c.Start+len(c.Tokens)))
		}
	}
	if s.totals.Preemptions > preemptions {
		words = append(words, "(preempted)")
	}
	for _, b := range cmp.Or(s.committed, &Step{}).batches {
		for _, o := range b.outputs {
			if o.event.Finish != "" {
				words = append(words, fmt.Sprintf("(%s ends)", s.names[o.seq]))
			}
		}
	}
	return cmp.Or(strings.Join(words, " "), "-")
}
