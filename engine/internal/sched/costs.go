package sched

import (
	"math/bits"
	"time"
)

// stepCosts learns how much longer a step of decodes takes when they bring extra tokens. A step lasts from one result to
// the next, so the time that a rank waits for the leader's drafts counts.
type stepCosts struct {
	last    time.Time // of a result
	plain   float64   // the seconds of a step without drafts
	decodes int       // in the last such step
	// surcharges is indexed by the buckets of the decodes and of the extra tokens. They fade, so that a size of draft
	// that was once slow is tried again.
	surcharges [32][32]surcharge
}

// surcharge is a sum over steps: their extra tokens, and the time that those added, in plain steps.
type surcharge struct{ tokens, time float64 }

// bucket rounds a size up to a power of two, and returns the exponent.
func bucket(n int) int { return bits.Len(uint(n - 1)) }

// knows reports whether a plain step of about this size has been timed.
func (c *stepCosts) knows(decodes int) bool {
	return c.plain > 0 && 4*max(decodes-c.decodes, c.decodes-decodes) <= decodes
}

func (c *stepCosts) measure(decodes, extra int, seconds float64) {
	const memory = 256 // in steps
	row := &c.surcharges[bucket(decodes)]
	for i, s := range row {
		row[i] = surcharge{s.tokens * (1 - 1.0/memory), s.time * (1 - 1.0/memory)}
	}
	// A hiccup of the machine must not count for much, so no step counts for more than twice its estimate.
	switch {
	case extra > 0 && c.knows(decodes) && seconds < 0.75*c.plain: // so the plain step had one
		c.plain = 0
	case extra > 0 && c.knows(decodes):
		s := &row[bucket(extra)]
		s.time += min(seconds/c.plain, 2*c.estimate(decodes, extra)) - 1
		s.tokens += float64(extra)
	case extra > 0:
	case c.knows(decodes) && seconds > c.plain/2:
		c.plain, c.decodes = c.plain+(min(seconds, 2*c.plain)-c.plain)/4, decodes
	default:
		c.plain, c.decodes = seconds, decodes
	}
}

// estimate returns a step's time, in plain steps.
func (c *stepCosts) estimate(decodes, extra int) float64 {
	// Until it is measured, one more token in every sequence is presumed to add a quarter, or what it adds in a shorter draft
	// if that is less. The presumption weighs an eighth of a step.
	const presumed, weight = 0.25, 0.125
	most := presumed / float64(decodes)
	each := most
	for size, s := range c.surcharges[bucket(decodes)][:bucket(extra)+1] {
		tokens := weight * float64(min(1<<size, extra))
		each = max(0, s.time+tokens*min(each, most)) / (s.tokens + tokens)
	}
	return 1 + float64(extra)*each
}
