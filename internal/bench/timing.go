package bench

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/shunt/shunt/ep"
)

// timeRuns returns the seconds of one run: the median of five batches, each long enough to hide the wait at its end.
func timeRuns(ctx context.Context, batch func(runs int) error) (float64, error) {
	const longEnough = 30 * time.Millisecond
	var seconds []float64
	for runs := 1; len(seconds) < 5; {
		began := time.Now()
		if err := errors.Join(context.Cause(ctx), batch(runs)); err != nil {
			return 0, err
		}
		if took := time.Since(began); took < longEnough && len(seconds) == 0 {
			runs *= 2
		} else {
			seconds = append(seconds, took.Seconds()/float64(runs))
		}
	}
	slices.Sort(seconds)
	return seconds[2], nil
}

// timeTogether is timeRuns by rank 0's clock, since ranks that each looked at their own would disagree on the runs.
func timeTogether(ctx context.Context, g ep.Group, batch func(runs int) error) (float64, error) {
	if g.Gather == nil {
		return timeRuns(ctx, batch)
	}
	follow := func(runs int) (int, error) {
		all, err := ep.Share(ctx, g, runs, nil)
		if err != nil {
			return 0, err
		}
		return all[0], batch(all[0])
	}
	for g.Rank > 0 {
		if runs, err := follow(0); runs == 0 || err != nil {
			return 0, err
		}
	}
	seconds, err := timeRuns(ctx, func(runs int) error {
		_, err := follow(runs)
		return err
	})
	if err == nil {
		_, err = follow(0)
	}
	return seconds, err
}
