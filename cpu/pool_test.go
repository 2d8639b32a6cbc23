package cpu

import (
	"runtime"
	"slices"
	"sync"
	"testing"
)

func TestEveryUnitRunsOnce(t *testing.T) {
	for _, threads := range []int{1, 2, 5} {
		p := newPool(threads, nil, false)
		for round := range 2000 {
			runs := make([]int, round%67)
			count := jobFunc(func(_ *worker, lo, hi int) {
				for unit := lo; unit < hi; unit++ {
					runs[unit]++
				}
			})
			p.share(count, len(runs))
			p.deal(count, len(runs))
			if slices.ContainsFunc(runs, func(n int) bool { return n != 2 }) {
				t.Fatalf("with %d threads, two jobs ran their units %v times", threads, runs)
			}
		}
		p.close()
	}
}

// A helper that never slept, or never woke, would hang this test.
func TestHelpersSleepWhenIdleAndWakeForWork(t *testing.T) {
	const threads = 4
	for _, dedicated := range []bool{false, true} {
		p := newPool(threads, nil, dedicated)
		for range 3 {
			for p.posted.sleepers.Load() < threads-1 {
				runtime.Gosched()
			}
			var arrived sync.WaitGroup
			arrived.Add(threads)
			p.deal(jobFunc(func(*worker, int, int) { arrived.Done(); arrived.Wait() }), threads)
		}
		p.close()
	}
}
