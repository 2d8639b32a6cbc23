package cuda

import (
	"flag"
	"slices"
	"testing"
	"time"

	"github.com/shunt/shunt/ops"
)

var (
	timePortable = flag.Bool("portable", false, "time the kernels that every card has, even on Hopper")
	timeRested   = flag.Bool("rested", false, "give the median of three batches, each after a rest, as scripts/kernel_peers.py does for peers")
)

// stopwatch times programs on the card, for a benchmark.
type stopwatch struct {
	*ops.Arena
	b       *testing.B
	backend *Backend
}

// newStopwatch skips the benchmark where there is no card.
func newStopwatch(b *testing.B) stopwatch {
	backend, err := New(Options{Portable: *timePortable})
	if err != nil {
		b.Skip(err)
	}
	s := stopwatch{&ops.Arena{Backend: backend}, b, backend}
	b.Cleanup(func() { s.check(backend.Close()) })
	return s
}

func (s stopwatch) check(err error) {
	if err != nil {
		s.b.Fatal(err)
	}
}

// timeOps runs fills once, and then times a list of operations. It returns the seconds of one run.
func (s stopwatch) timeOps(fills, list []ops.Op) float64 {
	s.check(s.Err)
	s.check(ops.Run(s.backend, fills...))
	program, err := s.backend.Record(list...)
	s.check(err)
	return s.time(program, len(list))
}

// timeKernels is timeOps for some of the operations' kernels, chosen by name. The others run once, and leave their results.
func (s stopwatch) timeKernels(fills, list []ops.Op, timed func(name string) bool) float64 {
	s.check(s.Err)
	s.check(ops.Run(s.backend, slices.Concat(fills, list)...))
	launches, err := s.backend.planner().plan(list)
	s.check(err)
	program, err := s.backend.capture(slices.DeleteFunc(launches, func(l launch) bool { return !timed(l.name) }))
	s.check(err)
	return s.time(program, len(list))
}

// time reports the microseconds for each of a program's operations, and returns the seconds for all.
func (s stopwatch) time(program ops.Program, operations int) float64 {
	batches, rest := 1, time.Duration(0)
	if *timeRested {
		batches, rest = 3, 20*time.Millisecond
	}
	s.check(s.backend.stream.Wait())
	s.b.ResetTimer()
	samples := make([]float64, batches)
	for i := range samples {
		time.Sleep(rest)
		samples[i] = s.batch(program, s.b.N)
	}
	s.b.StopTimer()
	slices.Sort(samples)
	seconds := samples[batches/2]
	s.b.ReportMetric(0, "ns/op")
	s.b.ReportMetric(1e6*seconds/float64(operations), "us/op")
	return seconds
}

// batch returns the seconds for each of some runs in a row, by the card's clock. One more run goes before them, and keeps the
// card busy while the host queues.
func (s stopwatch) batch(program ops.Program, runs int) float64 {
	s.check(program.Run())
	elapsed, err := s.backend.stream.Time(func() (err error) {
		for i := 0; i < runs && err == nil; i++ {
			err = program.Run()
		}
		return err
	})
	s.check(err)
	return elapsed.Seconds() / float64(runs)
}
