package conformance

import (
	"cmp"
	"errors"
	"sync"

	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/ops"
)

// Together runs a check on ranks that are all in this process, and returns the first failure. That aborts the others.
func Together(backends []ops.Backend, links []ep.Link, check func(ops.Backend, ep.Link, Barrier) error) (first error) {
	var recorded, done sync.WaitGroup
	var once sync.Once
	echoes := make([]error, len(links))
	recorded.Add(len(links))
	for rank, link := range links {
		done.Go(func() {
			err := check(backends[rank], link, func() error {
				recorded.Done()
				recorded.Wait()
				return nil
			})
			if err == nil || errors.Is(err, ops.ErrPeerFailed) { // that peer has the cause
				echoes[rank] = err
				return
			}
			once.Do(func() {
				first = err
				for _, b := range backends {
					b.Abort(err)
				}
			})
		})
	}
	done.Wait()
	return cmp.Or(first, cmp.Or(echoes...))
}
