package engine

import (
	"fmt"
	"sync"
)

// worker runs a rank on a goroutine of its own. The leader sends it a forward and then a sample for every step,
// and receives a result for each sample unless the rank fails.
type worker struct {
	inbox   chan any // at most two steps' messages
	results chan result
	done    sync.WaitGroup
}

// startWorker starts a rank. Its errors go to fail, from any goroutine.
func startWorker(index int, r *rank, fail func(error)) *worker {
	w := &worker{inbox: make(chan any, 4), results: make(chan result, 1)}
	w.done.Go(func() { w.serve(r, func(err error) { fail(fmt.Errorf("rank %d: %w", index, err)) }) })
	return w
}

func (w *worker) serve(r *rank, fail func(error)) {
	// Peers may free their windows only when this rank has stopped writing to them.
	defer r.drain() //nolint:errcheck // the engine has already ended, with its own cause

	var counted uint32
	for message := range w.inbox {
		switch m := message.(type) {
		case forward:
			if err := r.forward(m); err != nil {
				fail(err)
				return
			}
		case sample:
			wait, err := r.sample(m)
			if err != nil {
				fail(err)
				return
			}
			// The next forward pass must not wait for this result. The next sample does, so counted has one user.
			w.done.Go(func() {
				drawn, count, err := wait()
				if err != nil {
					fail(err)
					return
				}
				touched := int(count - counted)
				counted = count
				w.results <- result{drawn: drawn, touched: touched}
			})
		}
	}
}

// stop waits until the rank has no work left.
func (w *worker) stop() {
	close(w.inbox)
	w.done.Wait()
}
