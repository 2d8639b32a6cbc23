package cpu

import (
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/shunt/shunt/ops"
)

// The default model's shape. The benchmarks go round enough layers that no weight is found in a cache.
const (
	benchLayers, benchHidden               = 4, 1024
	benchExperts, benchWidth, benchTopK    = 32, 512, 8
	benchHeads, benchKVHeads, benchHeadDim = 16, 8, 64
)

// bench builds operations on a back end that has as many threads as -cpu says.
type bench struct {
	*testing.B
	ops.Arena
	seed uint64
}

func newBench(b *testing.B) *bench {
	backend := New(Options{})
	b.Cleanup(func() { _ = backend.Close() })
	return &bench{B: b, Arena: ops.Arena{Backend: backend}}
}

func (b *bench) random(dtype ops.DType, shape ...int) ops.Tensor {
	t := b.New(dtype, shape...)
	if b.seed++; b.Err == nil {
		b.Err = ops.Run(b.Backend, ops.Random{Seed: b.seed, Deviation: 0.1, Out: t})
	}
	return t
}

func (b *bench) ints(values []int32, shape ...int) ops.Tensor {
	t := b.New(ops.I32, shape...)
	b.Fill(t, ops.Bytes(values))
	return t
}

func (b *bench) count(n int) ops.Count {
	return ops.Count{Live: b.ints([]int32{int32(n)}, 1), Max: n}
}

// measure reports rates for each second of processor time, which other work on the host disturbs less than the clock.
func (b *bench) measure(list []ops.Op, flops, bytes int) {
	program, err := b.Backend.Record(list...)
	if b.Err != nil || err != nil {
		b.Fatal(b.Err, err)
	}
	run := func() {
		if err := program.Run(); err != nil {
			b.Fatal(err)
		}
	}
	run()
	b.ReportAllocs()
	start := b.processorTime()
	for b.Loop() {
		run()
	}
	perRun := float64(b.processorTime()-start) / float64(b.N)
	b.ReportMetric(float64(flops)/perRun, "GFLOP/core-s")
	b.ReportMetric(float64(bytes)/perRun, "GB/core-s")
}

func (b *bench) processorTime() time.Duration {
	var usage unix.Rusage
	if err := unix.Getrusage(unix.RUSAGE_SELF, &usage); err != nil {
		b.Fatal(err)
	}
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

func BenchmarkLinear(b *testing.B) {
	for _, c := range []struct{ rows, depth int }{{1, 1024}, {4, 1024}, {16, 1024}, {512, 1024}, {1, 4096}, {512, 4096}} {
		b.Run(fmt.Sprintf("rows=%d/depth=%d", c.rows, c.depth), func(tb *testing.B) {
			const weights = 4 << 20
			b, cols, layers := newBench(tb), weights/c.depth, max(4, 32/c.rows, 16*min(1, 16/c.rows))
			in, out := b.random(ops.BF16, c.rows, c.depth), b.New(ops.BF16, c.rows, cols)
			var list []ops.Op
			for range layers {
				list = append(list, ops.Linear{Rows: b.count(c.rows), In: in, Weight: b.random(ops.BF16, cols, c.depth), Scale: 1, Out: out})
			}
			b.measure(list, 2*layers*weights*c.rows, 2*layers*weights)
		})
	}
}

func BenchmarkExperts(b *testing.B) {
	for _, tokens := range []int{1, 16, 64, 512} {
		b.Run(fmt.Sprint("tokens=", tokens), func(tb *testing.B) {
			const weights = 3 * benchHidden * benchWidth
			b, random := newBench(tb), rand.New(rand.NewPCG(1, 2))
			op := ops.Experts{
				Counts: b.count(tokens).Live, MaxRows: tokens, Total: benchExperts, In: b.random(ops.BF16, 1, tokens, benchHidden),
				Scratch: b.New(ops.BF16, tokens*benchTopK, benchWidth), Touched: b.New(ops.I32, 1),
				Out: []ops.Tensor{b.New(ops.BF16, tokens, benchTopK, benchHidden)},
			}
			var list []ops.Op
			touched := 0
			for range benchLayers {
				var slots []int32
				used := map[int]bool{}
				for range tokens {
					for _, e := range random.Perm(benchExperts)[:benchTopK] {
						slots, used[e] = append(slots, int32(e)), true
					}
				}
				touched += len(used)
				op.Slots = b.ints(slots, 1, tokens, benchTopK)
				op.GateUp = b.random(ops.BF16, benchExperts, 2*benchWidth, benchHidden)
				op.Down = b.random(ops.BF16, benchExperts, benchHidden, benchWidth)
				list = append(list, op)
			}
			b.measure(list, 2*benchLayers*tokens*benchTopK*weights, 2*touched*weights)
		})
	}
}

func BenchmarkAttention(b *testing.B) {
	for _, c := range []struct{ sequences, tokens, length int }{{1, 512, 512}, {1, 512, 4096}, {1, 1, 16384}, {16, 1, 1024}} {
		b.Run(fmt.Sprintf("sequences=%d/tokens=%d/length=%d", c.sequences, c.tokens, c.length), func(tb *testing.B) {
			b, tokens, pages := newBench(tb), c.sequences*c.tokens, c.sequences*c.length/ops.PageSize
			var table, pageStarts, starts, positions, slots []int32
			for _, page := range rand.New(rand.NewPCG(1, 2)).Perm(pages) {
				table = append(table, int32(page))
			}
			seen := 0
			for s := range c.sequences {
				first := s * c.length / ops.PageSize
				pageStarts, starts = append(pageStarts, int32(first)), append(starts, int32(s*c.tokens))
				for p := c.length - c.tokens; p < c.length; p++ {
					positions = append(positions, int32(p))
					slots = append(slots, table[first+p/ops.PageSize]*ops.PageSize+int32(p%ops.PageSize))
					seen += p + 1
				}
			}
			op := ops.Attention{
				Batch: ops.Batch{
					Tokens: b.count(tokens), Decodes: b.count(0), Chunks: b.count(c.sequences),
					Positions: b.ints(positions, tokens), CacheSlots: b.ints(slots, tokens),
					Starts:     b.ints(append(starts, int32(tokens)), c.sequences+1),
					PageStarts: b.ints(pageStarts, c.sequences), Pages: b.ints(table, pages),
				},
				Heads: benchHeads, Scale: 0.125, Rotary: b.New(ops.F32, c.length, benchHeadDim),
				QKV: b.random(ops.BF16, tokens, (benchHeads+2*benchKVHeads)*benchHeadDim),
				Out: b.New(ops.BF16, tokens, benchHeads*benchHeadDim),
			}
			var list []ops.Op
			for range benchLayers {
				op.Keys = b.random(ops.BF16, pages, benchKVHeads, ops.PageSize, benchHeadDim)
				op.Values = b.random(ops.BF16, pages, benchKVHeads, ops.PageSize, benchHeadDim)
				list = append(list, op)
			}
			b.measure(list, benchLayers*seen*benchHeads*benchHeadDim*4, benchLayers*2*op.Keys.Size())
		})
	}
}
