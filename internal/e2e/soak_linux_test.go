package e2e

import (
	"flag"
	"fmt"
	"math"
	"math/rand/v2"
	"net/http"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/shunt/shunt/internal/e2e/scripted"
)

var soak = flag.Duration("soak", 0, "how long TestSoak keeps up its load; with 0 it sends each request once, and measures nothing")

// soaked is a server with all its ranks in one process, so that its metrics count them. Its caches are so small that they soon fill.
type soaked struct {
	*process
	url  string
	sent atomic.Int64
}

func startSoaked(t *testing.T) *soaked {
	t.Setenv("GOGC", "100")
	p := shunt(t, "serve", scripted.Folder(t, nil), "--port", "0", "--hf-overrides", `{"max_position_embeddings":1024}`,
		"--ep-size", "2", "--redundant-experts", "2", "--rebalance-every", "1s", "--speculate", "ngram", "--max-num-seqs", "6",
		"--response-store-gb", "0.001", "--cache-host-gib", "0.002", "--cache-dir", t.TempDir(), "--cache-disk-gib", "0.004")
	s := &soaked{process: p, url: strings.TrimSuffix(p.await("ready").Get("url").Str, "/v1")}
	var logged sync.WaitGroup
	logged.Go(func() {
		for p.log.Scan() {
			if line := p.log.Text(); !strings.Contains(line, `"level":"INFO"`) {
				t.Error(line)
			}
		}
	})
	t.Cleanup(logged.Wait) // by then the test's context has ended the process
	return s
}

func (s *soaked) metric(name string) float64 {
	_, page := ask(s.t, s.url+"/metrics", "", "")
	match := regexp.MustCompile(`(?m)^` + name + `(?:\{.*\})? (\S+)$`).FindStringSubmatch(page)
	if match == nil {
		s.t.Fatalf("there is no metric %s in %s", name, page)
	}
	value, _ := strconv.ParseFloat(match[1], 64)
	return value
}

// lowest returns a metric's least value over some time, which leaves out what requests hold for a moment.
func (s *soaked) lowest(name string, length time.Duration) float64 {
	least := math.Inf(1)
	for end := time.Now().Add(length); time.Now().Before(end) && !s.t.Failed() || math.IsInf(least, 1); time.Sleep(200 * time.Millisecond) {
		least = min(least, s.metric(name))
	}
	return least
}

// footprint is what a server holds after a round of load.
type footprint struct{ heapMiB, residentMiB, goroutines, files float64 }

func (f footprint) String() string {
	return fmt.Sprintf("a live heap of %.1f MiB, %.1f MiB resident, %.0f goroutines, %.0f files", f.heapMiB, f.residentMiB, f.goroutines, f.files)
}

// round has more clients than run at once keep up the load. A quarter of their requests are given up.
func (s *soaked) round(seed uint64, length time.Duration) (f footprint) {
	var clients sync.WaitGroup
	defer clients.Wait()
	requests, end := soakRequests(), time.Now().Add(length)
	for i := range uint64(12) {
		c := soakClient{s.url, rand.New(rand.NewPCG(seed, i))}
		clients.Go(func() {
			for ; time.Now().Before(end) && !s.t.Failed(); s.sent.Add(1) {
				if err := c.send(s.t.Context(), requests[c.random.IntN(len(requests))], c.random.IntN(2) == 0, c.random.IntN(4) == 0); err != nil {
					s.t.Error(err)
				}
			}
		})
	}
	f.heapMiB = s.lowest("go_memstats_next_gc_bytes", length) / 2 / (1 << 20) // the collector's goal is twice what it last found alive
	clients.Wait()
	http.DefaultClient.CloseIdleConnections()
	eventually(s.t, "the server to be idle", func() bool {
		return s.metric("shunt_sequences_running")+s.metric("shunt_sequences_waiting")+s.metric("shunt_cache_usage_ratio") == 0
	})
	f.residentMiB, f.goroutines, f.files = s.metric("process_resident_memory_bytes")/(1<<20), s.lowest("go_goroutines", time.Second), s.metric("process_open_fds")
	return f
}

// TestSoak runs twelve rounds. Four fill the caches. The least of the last four must then be no higher than that of the four between.
func TestSoak(t *testing.T) {
	const third = 4
	s := startSoaked(t)
	c := soakClient{s.url, rand.New(rand.NewPCG(0, 0))}
	for _, r := range soakRequests() {
		for _, streams := range []bool{false, true} {
			if err := c.send(t.Context(), r, streams, false); err != nil {
				t.Error(err)
			}
		}
	}
	if *soak == 0 {
		return
	}
	var rounds []footprint
	for i := range 3 * third {
		rounds = append(rounds, s.round(uint64(1+i), *soak/(3*third)))
		if t.Logf("after %d requests: %v", s.sent.Load(), rounds[i]); t.Failed() {
			return
		}
	}
	for _, measure := range []struct {
		name  string
		of    func(footprint) float64
		slack float64
	}{
		{"the live heap, in MiB,", func(f footprint) float64 { return f.heapMiB }, 2},
		{"resident memory, in MiB,", func(f footprint) float64 { return f.residentMiB }, 16},
		{"the number of goroutines", func(f footprint) float64 { return f.goroutines }, 12},
		{"the number of open files", func(f footprint) float64 { return f.files }, 2},
	} {
		var values []float64
		for _, f := range rounds {
			values = append(values, measure.of(f))
		}
		if before, after := slices.Min(values[third:2*third]), slices.Min(values[2*third:]); after > before+measure.slack {
			t.Errorf("%s has grown from %.1f to %.1f", measure.name, before, after)
		}
	}
}
