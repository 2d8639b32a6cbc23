package hub

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"strconv"
	"time"
)

// maxPause is the longest wait that the hub may ask for. Beyond it, the user decides.
const maxPause = time.Minute

// transientError is a failure that another try may not meet.
type transientError struct {
	cause error
	pause time.Duration // what the hub asks for, if anything
}

func (e *transientError) Error() string { return e.cause.Error() }
func (e *transientError) Unwrap() error { return e.cause }

// retry calls try until it succeeds or fails for good. A try that advanced starts the count of failures afresh.
func (c *client) retry(ctx context.Context, try func() (advanced bool, err error)) error {
	failures := 0
	for {
		advanced, err := try()
		failure, transient := errors.AsType[*transientError](err)
		switch {
		case !transient:
			return err
		case ctx.Err() != nil:
			return ctx.Err()
		case advanced:
			failures = 0
		default:
			failures++
		}
		if failures >= c.attempts || failure.pause > maxPause {
			return fmt.Errorf("%w at %s: %w; try again later, set HF_ENDPOINT to a mirror, or give a model's folder",
				ErrUnreachable, c.base.Redacted(), failure.cause)
		}
		pause := max(c.firstPause<<failures, failure.pause)
		c.progress.note("Trying the hub again in %v: %v", pause, failure.cause)
		if err := sleep(ctx, pause); err != nil {
			return err
		}
	}
}

func sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// explainStatus turns a refusal into advice. The hub answers 401 both for a private model and for an unknown one.
func (c *client) explainStatus(reply *http.Response) error {
	status := reply.StatusCode
	answer := fmt.Sprintf("%s answers %d %s", reply.Request.URL.Host, status, http.StatusText(status))
	if message := reply.Header.Get("X-Error-Message"); message != "" {
		answer += fmt.Sprintf(" (%.200q)", message)
	}
	token := "set HF_TOKEN to a token that may read it"
	if c.bearer != "" {
		token = "check that the token in " + c.tokenSource + " is valid and may read it"
	}

	switch {
	case status == http.StatusTooManyRequests, status == http.StatusRequestTimeout, status >= 500:
		pause := requestedPause(reply)
		if pause > 0 {
			answer += fmt.Sprintf(" and asks for a pause of %v", pause)
		}
		return &transientError{cause: errors.New(answer), pause: pause}
	case reply.Header.Get("X-Error-Code") == "GatedRepo":
		return fmt.Errorf("%s; the model is gated: accept its terms at %s, and %s",
			answer, c.url(c.name).Redacted(), token)
	case reply.Header.Get("X-Error-Code") == "EntryNotFound", !c.isEndpoint(reply.Request.URL):
		return errors.New(answer)
	case status == http.StatusUnauthorized, status == http.StatusForbidden, status == http.StatusNotFound:
		return fmt.Errorf("%s, and no folder has that name; check the spelling, and if the model is private, %s",
			answer, token)
	}
	return errors.New(answer)
}

// The hub's RateLimit header holds the requests that remain, and the seconds until there are more: "api";r=0;t=55.
var exhaustedLimit = regexp.MustCompile(`;\s*r=0\s*;\s*t=(\d+)`)

func requestedPause(reply *http.Response) time.Duration {
	text := reply.Header.Get("Retry-After")
	if limit := exhaustedLimit.FindStringSubmatch(reply.Header.Get("RateLimit")); limit != nil {
		text = limit[1]
	}
	if when, err := http.ParseTime(text); err == nil {
		return max(0, time.Until(when).Round(time.Second))
	}
	seconds, _ := strconv.ParseUint(text, 10, 32) // 0 if there is no number
	return time.Duration(seconds) * time.Second
}
