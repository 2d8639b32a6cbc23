package hub

import (
	"fmt"
	"io"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/vbauerster/mpb/v8"
	"github.com/vbauerster/mpb/v8/decor"
	"golang.org/x/term"
)

const barInterval = 100 * time.Millisecond

// progress tells the user how a download is going. It is safe for concurrent use.
type progress struct {
	done     atomic.Int64 // bytes on disk, whoever wrote them
	received atomic.Int64 // bytes from the network, which give the speed
	interval time.Duration

	mu  sync.Mutex
	out io.Writer // nil for silence
}

// note writes a line, above the bar if there is one.
func (p *progress) note(format string, args ...any) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.out != nil {
		fmt.Fprintf(p.out, format+"\n", args...)
	}
}

// redirect sends notes to out, and returns where they went before.
func (p *progress) redirect(out io.Writer) (before io.Writer) {
	p.mu.Lock()
	defer p.mu.Unlock()
	before, p.out = p.out, out
	return before
}

// start reports on the next total bytes until stop is called.
func (p *progress) start(name string, total int64) (stop func(succeeded bool)) {
	p.done.Store(0)
	p.received.Store(0)
	began := time.Now()
	figures := func() string { return describe(p.done.Load(), total, p.received.Load(), time.Since(began)) }
	p.note("Downloading %s (%s)", name, formatSize(total))

	var stopReports func()
	if f, ok := p.out.(*os.File); ok && term.IsTerminal(int(f.Fd())) && os.Getenv("TERM") != "dumb" {
		stopReports = p.showBar(total, figures)
	} else {
		stopReports = every(p.interval, func() { p.note("Downloading %s: %s", name, figures()) })
	}
	return func(succeeded bool) {
		stopReports()
		if succeeded {
			p.note("Downloaded %s in %v", name, time.Since(began).Round(100*time.Millisecond))
		}
	}
}

func (p *progress) showBar(total int64, figures func() string) (stop func()) {
	screen := mpb.New(mpb.WithOutput(p.out), mpb.WithRefreshRate(barInterval))
	// Made with no total, the bar does not end itself at the last byte, when a hash may yet prove wrong.
	bar := screen.AddBar(0, mpb.BarWidth(30),
		mpb.AppendDecorators(decor.Any(func(decor.Statistics) string { return figures() })))
	bar.SetTotal(total, false)
	terminal := p.redirect(screen)
	stopUpdates := every(barInterval, func() { bar.SetCurrent(min(p.done.Load(), total)) })
	return func() {
		stopUpdates()
		bar.Abort(true)
		screen.Wait()
		p.redirect(terminal)
	}
}

// every calls f at that interval, and not after stop has returned.
func every(interval time.Duration, f func()) (stop func()) {
	stopped := make(chan struct{})
	var running sync.WaitGroup
	running.Go(func() {
		for tick := time.Tick(interval); ; {
			select {
			case <-tick:
				f()
			case <-stopped:
				return
			}
		}
	})
	return func() {
		close(stopped)
		running.Wait()
	}
}

func describe(done, total, received int64, elapsed time.Duration) string {
	done = min(done, total)
	text := fmt.Sprintf("%d%% of %s", 100*done/max(total, 1), formatSize(total))
	if received == 0 || elapsed <= 0 {
		return text
	}
	speed := float64(received) / elapsed.Seconds()
	left := time.Duration(min(float64(total-done)/speed, 1e9)) * time.Second
	return fmt.Sprintf("%s, %s/s, %v left", text, formatSize(int64(speed)), left)
}

// formatSize uses the decimal units that the hub's pages show.
func formatSize(bytes int64) string { return fmt.Sprintf("% .1f", decor.SizeB1000(bytes)) }
