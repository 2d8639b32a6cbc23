package engine

import (
	"errors"
	"fmt"
	"slices"
	"time"
)

const (
	// settled is how long a crew must last for earlier restarts to be forgotten.
	settled = 5 * time.Minute
	// The pause before a restart doubles with each crew in a row that has done no work.
	firstPause, longestPause = 200 * time.Millisecond, 30 * time.Second
	// mostStrikes is how many starts a place may spoil, before the next is tried without it.
	mostStrikes = 2
)

// restarts decides whether a new crew is started, when, and in which places. It does no I/O and reads no clock.
type restarts struct {
	most, count int
	pause       time.Duration
	served      []string // the places of the last crew that was ready
	strikes     map[string]int
	team        int // if above 1, so many consecutive places serve together or not at all
}

func (r *restarts) wanted(place string) bool { return r.strikes[place] < mostStrikes }

// after takes a crew that has ended, and returns the pause before the next, or why there is none.
func (r *restarts) after(c *crew, cause error, now time.Time) (time.Duration, error) {
	var places []string
	for _, m := range c.members {
		places = append(places, m.place)
	}
	f, blamed := errors.AsType[*fault](cause)
	switch newcomers := slices.DeleteFunc(slices.Clone(places), func(p string) bool { return slices.Contains(r.served, p) }); {
	case !c.ready.IsZero():
		r.served, r.strikes = places, map[string]int{}
		if now.Sub(c.ready) >= settled {
			r.count = 0
		}
	case errors.Is(cause, errReturned):
	case len(newcomers) > 0: // the others have worked together, whichever of them reports the failure
		for _, place := range newcomers {
			r.strikes[place]++
		}
	case blamed:
		size := max(r.team, 1)
		for _, place := range slices.Collect(slices.Chunk(places, size))[f.rank/size] {
			r.strikes[place]++
		}
	default: // too few are left
		clear(r.strikes)
	}

	switch {
	case errors.Is(cause, errReturned):
		return 0, nil
	case r.most == 0:
		return 0, cause
	case r.count == r.most:
		return 0, fmt.Errorf("giving up after --max-restarts, which is %d: %w", r.most, cause)
	case c.proven:
		r.pause = 0
	default:
		r.pause = min(max(2*r.pause, firstPause), longestPause)
	}
	r.count++
	return r.pause, nil
}
