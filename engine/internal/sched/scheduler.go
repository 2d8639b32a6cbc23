// Package sched decides what runs in each step: continuous batching, chunked prefill, prefix reuse, preemption and the verifying
// of drafts. It does no I/O and reads no clock. It takes an attention group for one rank, and asks package kvcache for memory.
//
// A step has three parts. Planning picks the tokens of its forward pass. Sampling says how to pick the next tokens from its
// logits. Committing gives those tokens to the sequences. Turn overlaps the parts of two steps, so that ranks never wait.
package sched

import (
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/shunt/shunt/engine/internal/kvcache"
	"github.com/shunt/shunt/engine/internal/plan"
	"github.com/shunt/shunt/engine/internal/protocol"
)

// Config is what a scheduler needs besides a plan.
type Config struct {
	Vocab       int     // the rows of the head, which masks cover
	TextVocab   int     // those of them that are tokens, and may be sampled
	Drafter     Drafter // nil for none, or if the plan has the model's own
	GuessTokens int     // the most that are verified of a guess, unless 0

	ForcedAcceptance *float64 // as in engine.Config
	FixedLength      bool     // the model's drafter proposes all that there is room for, whatever it costs
}

// Scheduler runs sequences on the ranks of one plan. One goroutine uses it, which may add and remove sequences between turns.
type Scheduler struct {
	config Config
	plan   *plan.Plan

	groups   []*group
	waiting  []*Sequence // by precedence
	arrivals uint64
	totals   Stats // the counters alone

	speculator *speculator // nil without drafts
	inFlight   *Step       // sent to the ranks, and not yet committed

	jobs    []*MaskJob // handed out, and not yet collected
	stalled bool       // the last turn did nothing, and no sequence has come or gone since

	perGoroutine int // SequencesPerGoroutine, except in tests
}

// SequencesPerGoroutine is the fewest running sequences whose batches are worth a goroutine of their own.
const SequencesPerGoroutine = 512

// Stats has the fields of engine.Stats, where they are described.
type Stats struct {
	Waiting, Running int
	CacheUsage       float64

	PromptTokens, CachedTokens         int64
	HostCachedTokens, DiskCachedTokens int64
	OutputTokens                       int64
	Preemptions                        int64
	Drafts                             int64
	DraftedTokens, AcceptedTokens      int64
}

// New returns a scheduler for ranks whose caches are empty. Tiers has those of each attention group that has any.
func New(p *plan.Plan, c Config, tiers map[int]*kvcache.Tiers) *Scheduler {
	s := &Scheduler{config: c, plan: p, perGoroutine: SequencesPerGoroutine}
	for index := range p.Groups() {
		s.groups = append(s.groups, newGroup(p, index, tiers[index]))
	}
	if c.Drafter != nil || p.DraftTokens > 0 {
		s.speculator = &speculator{drafter: c.Drafter}
	}
	return s
}

// Ranks is the scheduler's way to the outside. Turn calls its methods in the order given here.
type Ranks interface {
	// Forward sends a step's forward pass, and does not wait.
	Forward(next *Step)
	// Await returns each attention group's result of the step before, and when they came. It returns nil if a rank has failed.
	Await(last *Step) ([]protocol.Result, time.Time)
	// Committed follows the commit of that step, and comes before its sequences' sinks get their events.
	Committed(last *Step)
	// Swap sends a swap to an attention group, and does not wait. Its end is for Swapped.
	Swap(group int, swap kvcache.Swap)
	// Mask starts the jobs, and may return before all are done. A turn may also begin with it. When a late job ends, ask Idle again.
	Mask(jobs []*MaskJob)
	// Sample sends the second message of the step that Forward began, and does not wait.
	Sample(next *Step)
}

// Turn begins one step and ends the one before it:
//
//	scheduler   plan n+1 | await and commit n | sample n+1 | plan n+2 ...
//	ranks       forward n, sample n           | forward n+1, sample n+1
//
// The forward pass of a step is queued before the tokens of the last are known, since a rank can fill those in itself.
// Its sampling waits for the commit, because masks and penalties depend on them.
//
// Turn reports false if a rank has failed. The scheduler is then good only for Recompute and Abort.
func (s *Scheduler) Turn(ranks Ranks) bool {
	s.makeMasks(ranks, nil)
	preemptions := s.totals.Preemptions
	last, next := s.inFlight, s.planStep()
	s.stalled = last == nil && next == nil && s.totals.Preemptions == preemptions
	if next != nil {
		ranks.Forward(next)
	}
	if last != nil {
		results, arrived := ranks.Await(last)
		if results == nil {
			return false
		}
		s.speculator.timeStep(last, arrived)
		s.commit(last, results)
		ranks.Committed(last)
		s.eachBatch(last, (*batch).deliver)
	}
	if last != nil || next == nil {
		s.beginSwaps(ranks, last)
	}
	if next != nil {
		s.eachBatch(next, (*batch).settle)
		s.makeMasks(ranks, next)
		s.planSamples(next)
		ranks.Sample(next)
	}
	s.inFlight = next
	return true
}

// Add queues a sequence.
func (s *Scheduler) Add(seq *Sequence) {
	s.arrivals++
	seq.arrival, seq.place, seq.kv.PromptTile = s.arrivals, s.arrivals, s.plan.PromptTile
	s.waiting, s.stalled = insert(s.waiting, seq), false
}

// Remove ends a sequence without an event. A step in flight still computes it, and its result is dropped.
func (s *Scheduler) Remove(seq *Sequence) {
	if !seq.ended && seq.group == nil {
		s.waiting = without(s.waiting, seq)
	}
	seq.end()
	s.stalled = false
}

// Abort ends every sequence with an error.
func (s *Scheduler) Abort(err error) {
	for _, seq := range s.unfinished() {
		s.Remove(seq)
		seq.sink.Put(Event{}, err)
	}
	for _, j := range s.jobs {
		if j.failure != nil {
			j.seq.sink.Put(Event{}, err)
		}
	}
	s.jobs = nil
}

// Recompute returns the scheduler for new ranks, whose caches are empty. Every unfinished sequence waits in it, as after a
// preemption, and the steps that were not committed are void.
func (s *Scheduler) Recompute(p *plan.Plan, tiers map[int]*kvcache.Tiers) *Scheduler {
	for _, g := range s.groups {
		g.cache.Close()
	}
	fresh := New(p, s.config, tiers)
	fresh.arrivals, fresh.totals, fresh.jobs = s.arrivals, s.totals, s.jobs
	for _, seq := range s.unfinished() {
		seq.forget()
		seq.kv.PromptTile, fresh.waiting = p.PromptTile, insert(fresh.waiting, seq)
	}
	return fresh
}

// Idle reports whether a turn would have nothing to do, until a sequence is added or removed, a late MaskJob ends, or
// Swapped or Recalled is called.
func (s *Scheduler) Idle() bool {
	if slices.ContainsFunc(s.jobs, func(j *MaskJob) bool { return j.done.Load() }) || s.hasSwaps() {
		return false
	}
	return s.stalled && (len(s.jobs) > 0 || s.awaitsTiers()) || s.inFlight == nil && len(s.waiting) == 0 && s.running() == 0
}

// Stats returns the present load, and the totals.
func (s *Scheduler) Stats() Stats {
	stats, held, pages := s.totals, 0, 0
	for _, g := range s.groups {
		groupHeld, groupPages := g.cache.Usage()
		held, pages = held+groupHeld, pages+groupPages
	}
	stats.Waiting, stats.Running, stats.CacheUsage = len(s.waiting), s.running(), float64(held)/float64(pages)
	return stats
}

func (s *Scheduler) running() (n int) {
	for _, g := range s.groups {
		n += len(g.running)
	}
	return n
}

// unfinished returns the sequences that run or wait, by precedence.
func (s *Scheduler) unfinished() []*Sequence {
	all := slices.Clone(s.waiting)
	for _, g := range s.groups {
		all = append(all, g.running...)
	}
	slices.SortFunc(all, byPrecedence)
	return all
}

// eachBatch works on a step's batches, several at once if the sequences are many. Work may change a batch, its group and its
// sequences, which no other batch has, so the outcome does not depend on the order.
func (s *Scheduler) eachBatch(st *Step, work func(*batch)) {
	parts := max(1, min(runtime.GOMAXPROCS(0), len(st.batches), s.running()/s.perGoroutine))
	run := func(part int) {
		for i := part * len(st.batches) / parts; i < (part+1)*len(st.batches)/parts; i++ {
			work(&st.batches[i])
		}
	}
	var others sync.WaitGroup
	for part := 1; part < parts; part++ {
		others.Go(func() { run(part) })
	}
	run(0)
	others.Wait()
}

// planStep returns the next step, or nil if there is nothing to compute until a commit.
func (s *Scheduler) planStep() *Step {
	guesses := s.chooseGuesses()
	if s.config.Drafter != nil && s.inFlight != nil && (s.inFlight.extra > 0 || len(guesses) > 0) {
		return nil
	}
	if s.mustKnowTokens() {
		return nil
	}
	st := &Step{batches: make([]batch, len(s.groups))}
	for i, g := range s.groups {
		st.batches[i] = batch{group: g, budget: s.plan.StepTokens, scoreRows: plan.ScoreRows}
	}
	s.eachBatch(st, (*batch).plan)

	preempted := false
	for i := range st.batches {
		for _, victim := range st.batches[i].preempted {
			s.waiting, preempted = insert(s.waiting, victim), true
			s.totals.Preemptions++
		}
	}
	if !preempted { // such a sequence may have a token on its way, and memory is short anyway
		s.admitWaiting(st)
	}
	s.speculate(st, guesses)
	return st.finish()
}

// admitWaiting begins sequences by precedence, until one finds no room. One that waits for the disk is overtaken, and keeps a
// place. One that waits for the groups to which its prefix was fetched is overtaken only in the others.
func (s *Scheduler) admitWaiting(st *Step) {
	for i, recalling := 0, 0; i < len(s.waiting) && s.running()+recalling < s.plan.MaxNumSeqs; {
		switch seq := s.waiting[i]; {
		case !seq.kv.Recalling() && s.admit(st, seq):
			s.waiting, st.admits = slices.Delete(s.waiting, i, i+1), true
		case seq.kv.Recalling():
			i, recalling = i+1, recalling+1
		case st.keepRoomFor(seq):
			i++
		default:
			return
		}
	}
}

// admit begins a sequence's prefill in the group that would then hold the fewest pages, not counting those of the sequence
// that it has cached. It reports false if no group has room, or if the sequence gains by waiting for
// the next step or for the disk.
func (s *Scheduler) admit(st *Step, seq *Sequence) bool {
	var best *batch
	var bestPrefix kvcache.Prefix
	bestLoad, fetched := 0, slices.ContainsFunc(s.groups, seq.fetchedFor)
	for i, g := range s.groups {
		if st.batches[i].closed || st.batches[i].budget <= 0 || len(g.freeSlots) == 0 || fetched && !seq.fetchedFor(g) {
			continue
		}
		keys := g.reusableKeys(seq)
		prefix := g.cache.Match(keys)
		// A spare page for each running sequence keeps the newcomer from being preempted at once.
		if !g.cache.CanAdmit(&prefix, len(seq.tokens), len(g.running)) {
			continue
		}
		held, _ := g.cache.Usage()
		if load := held - prefix.Worth() - g.cache.DiskWorth(&seq.kv, keys, &prefix); best == nil || load < bestLoad {
			best, bestPrefix, bestLoad = &st.batches[i], prefix, load
		}
	}
	if best == nil || bestPrefix.Early() || best.group.cache.Recall(&seq.kv, best.group.reusableKeys(seq), &bestPrefix) {
		return false
	}
	host, disk := best.group.cache.Gains(&seq.kv, &bestPrefix)
	best.group.admit(seq, &bestPrefix)
	if !seq.started {
		seq.started, seq.cached, seq.fromTiers = true, seq.computed, TierHits{host, disk}
		seq.sink.Begin()
		s.totals.PromptTokens += int64(len(seq.Prompt))
		s.totals.CachedTokens += int64(seq.cached)
		s.totals.HostCachedTokens += int64(host)
		s.totals.DiskCachedTokens += int64(disk)
	}
	best.prefill(seq)
	return true
}
