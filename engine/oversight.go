package engine

import (
	"errors"
	"fmt"
	"time"
)

// order adds the balancer's order to a step.
func (l *leader) order(st *step) {
	o, moved := l.balancer.plan(l.ledger.recent, time.Now())
	for team := range st.batches {
		st.batches[team].forward.order = o
	}
	if moved > 0 {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.moves += int64(moved)
		l.publishImbalance()
	}
}

// meterInterval is how often the ranks' meters are read while they step. Each reading has a count for every expert of
// every layer, so a large crew is read less often.
func meterInterval(ranks int) time.Duration {
	return max(250*time.Millisecond, time.Duration(ranks)*time.Second/64)
}

// meterDue reports whether the step that is about to be sampled should read the meters.
func (l *leader) meterDue() bool {
	now := time.Now()
	if l.unmetered = now.Sub(l.metered) < meterInterval(len(l.crew.members)); !l.unmetered {
		l.metered = now
	}
	return !l.unmetered
}

// settle reads what the meters have counted since a step last did. No step may be under way.
func (l *leader) settle() {
	for _, w := range l.crew.workers {
		w.post(sample{meter: true})
	}
	l.unmetered = false
	if results := l.crew.await(); results != nil {
		l.account(results)
	}
}

// account takes what results tell of the ranks. It reports whether the crew still runs.
func (l *leader) account(results []result) bool {
	if err := l.balancer.hear(results); err != nil {
		l.config.Log.Warn("experts stay where they are from now on", "why", err)
	}
	if results[0].reading == nil {
		return true
	}
	load := make([]int64, l.model.SparseLayers*l.model.Experts)
	for rank, r := range results {
		if err := l.checkReading(r.reading); err != nil {
			l.crew.fail(rank, err)
			return false
		}
		for i, n := range r.reading.load {
			load[i] += n
		}
	}
	now := time.Now()
	defer l.ledger.save(now)
	l.mu.Lock()
	defer l.mu.Unlock()
	l.ledger.add(load, now)
	addLoad(l.chosen, load)
	for rank, r := range results {
		own, t := l.rankStatus(rank), r.reading.traffic
		own.Tokens, own.Waited = own.Tokens+int64(r.reading.tokens), own.Waited+t.Waited
		for peer := range t.Choices {
			s := l.rankStatus(peer)
			s.ExpertTokens, s.SentBytes = s.ExpertTokens+t.Choices[peer], s.SentBytes+t.Bytes[peer]
		}
		if t.Choices == nil {
			own.ExpertTokens += int64(r.reading.tokens * l.model.SparseLayers * l.model.TopK)
		}
	}
	l.publishImbalance()
	return true
}

func (l *leader) checkReading(r *reading) error {
	ranks := 0
	if l.crew.layout.spreads() {
		ranks = len(l.crew.workers)
	}
	if r == nil {
		return errors.New("it did not read its meter")
	} else if len(r.load) != l.model.SparseLayers*l.model.Experts || len(r.traffic.Choices) != ranks || len(r.traffic.Bytes) != ranks {
		return fmt.Errorf("its meter has %d experts and %d ranks", len(r.load), len(r.traffic.Choices))
	}
	return nil
}

// rankStatus and publishImbalance need the lock.
func (l *leader) rankStatus(rank int) *RankStatus {
	return &l.roster[l.enrolled[rank]].RankStatus
}

func (l *leader) publishImbalance() {
	var byRank []float64
	l.imbalance, byRank = l.balancer.imbalance(l.ledger.recent, len(l.crew.members))
	for rank, ratio := range byRank {
		l.rankStatus(rank).Imbalance = ratio
	}
}
