package cli

import (
	"fmt"
	"math"
	"sync"
	"time"

	"github.com/vbauerster/mpb/v8"
	"github.com/vbauerster/mpb/v8/decor"

	"github.com/shunt/shunt/batch"
)

// meter tells people how a batch job is going.
type meter struct {
	progress func() batch.Progress
	began    time.Time
}

// show draws a bar on a terminal, if one is allowed, and otherwise logs a line now and then, until hide is called.
func (m meter) show(env *environment, allowBar bool) (hide func()) {
	period, update, end := 30*time.Second, func() { env.log.Info(status(m.progress(), time.Since(m.began))) }, func() {}
	if allowBar && isTerminal(env.stderr) {
		period = 200 * time.Millisecond
		update, end = m.bar(env)
	}
	done := make(chan struct{})
	var wg sync.WaitGroup
	wg.Go(func() {
		defer end()
		for tick := time.Tick(period); ; {
			select {
			case <-tick:
				update()
			case <-done:
				return
			}
		}
	})
	return func() {
		close(done)
		wg.Wait()
	}
}

func (m meter) bar(env *environment) (update, end func()) {
	display := mpb.New(mpb.WithOutput(env.stderr), mpb.WithWidth(30))
	bar := display.AddBar(0, mpb.AppendDecorators(decor.Any(func(decor.Statistics) string {
		return status(m.progress(), time.Since(m.began))
	})))
	update = func() {
		if p := m.progress(); p.Total > 0 {
			bar.SetTotal(p.Total, false)
			bar.SetCurrent(p.Resumed + p.Answered)
		}
	}
	return update, func() {
		bar.Abort(true)
		display.Wait()
	}
}

// status is one line of progress. The time left goes by this run's requests alone.
func status(p batch.Progress, elapsed time.Duration) string {
	done, speed := p.Resumed+p.Answered, float64(p.OutputTokens)/elapsed.Seconds()
	if p.Total < 0 {
		return fmt.Sprintf("%d requests, %.0f tokens/s", done, speed)
	}
	line := fmt.Sprintf("%d of %d requests, %.0f tokens/s", done, p.Total, speed)
	if p.Answered == 0 {
		return line
	}
	left := time.Duration(float64(elapsed) * float64(p.Total-done) / float64(p.Answered))
	return fmt.Sprintf("%s, %v left", line, left.Round(time.Second))
}

// summary returns attributes for the log.
func (m meter) summary() []any {
	p, took := m.progress(), time.Since(m.began)
	return []any{
		"results", p.Written, "failed", p.Failed, "prompt_tokens", p.PromptTokens, "output_tokens", p.OutputTokens,
		"took", took.Round(time.Millisecond), "output_tokens_per_second", math.Round(float64(p.OutputTokens)/took.Seconds()*10) / 10,
	}
}
