package cpu

import (
	"math/rand/v2"
	"testing"

	"github.com/shunt/shunt/cpu/internal/kernel"
	"github.com/shunt/shunt/ops"
)

func open(t testing.TB, o Options, kernels *kernel.Set) *Backend {
	b := newBackend(o, kernels)
	t.Cleanup(func() {
		if err := b.Close(); err != nil {
			t.Error(err)
		}
	})
	return b
}

// builder makes operations over seeded random tensors.
type builder struct {
	testing.TB
	ops.Arena
	rng *rand.Rand
}

func newBuilder(t testing.TB, threads int, kernels *kernel.Set) *builder {
	return &builder{t, ops.Arena{Backend: open(t, Options{Threads: threads}, kernels)}, rand.New(rand.NewPCG(1, 2))}
}

func (b *builder) random(dtype ops.DType, shape ...int) ops.Tensor {
	t := b.New(dtype, shape...)
	if b.Err == nil {
		b.Err = ops.Run(b.Backend, ops.Random{Seed: b.rng.Uint64(), Deviation: 0.5, Out: t})
	}
	return t
}

func (b *builder) ints(values []int32, shape ...int) ops.Tensor {
	t := b.New(ops.I32, shape...)
	b.Fill(t, ops.Bytes(values))
	return t
}

func (b *builder) count(n int) ops.Count {
	return ops.Count{Live: b.ints([]int32{int32(n)}, 1), Max: n}
}

// record returns a function that runs the operations.
func (b *builder) record(list ...ops.Op) func() {
	if b.Err != nil {
		b.Fatal(b.Err)
	}
	program, err := b.Backend.Record(list...)
	if err != nil {
		b.Fatal(err)
	}
	return func() {
		if err := program.Run(); err != nil {
			b.Fatal(err)
		}
	}
}

func (b *builder) linear(p packing, rows, kDim, cols int) ops.Linear {
	return ops.Linear{
		Rows: b.count(rows), In: b.random(ops.BF16, rows, kDim), Weight: b.repacked(b.matrix(p, cols, kDim)),
		Scale: 1, Out: b.New(ops.F32, rows, cols),
	}
}

type expertsShape struct{ hidden, width, experts, topK int }

// experts routes tokens evenly.
func (b *builder) experts(p packing, s expertsShape, tokens int) ops.Experts {
	var slots []int32
	for range tokens {
		for _, e := range b.rng.Perm(s.experts)[:s.topK] {
			slots = append(slots, int32(e))
		}
	}
	return ops.Experts{
		Counts: b.count(tokens).Live, MaxRows: tokens, Total: s.experts,
		In: b.random(ops.BF16, 1, tokens, s.hidden), Slots: b.ints(slots, 1, tokens, s.topK),
		GateUp:  b.repacked(b.matrix(p, s.experts, 2*s.width, s.hidden)),
		Down:    b.repacked(b.matrix(p, s.experts, s.hidden, s.width)),
		Scratch: b.New(ops.BF16, tokens*s.topK, s.width), Touched: b.New(ops.I32, 1),
		Out: []ops.Tensor{b.New(ops.BF16, tokens, s.topK, s.hidden)},
	}
}

type headShape struct{ heads, kvHeads, dim int }

// chunks is sequences that each bring the last tokens of a length that fills its pages.
type chunks struct{ sequences, tokens, length int }

// attention scatters the sequences' pages.
func (b *builder) attention(s headShape, c chunks) ops.Attention {
	tokens, pages := c.sequences*c.tokens, c.sequences*c.length/ops.PageSize
	var table, pageStarts, starts, positions, slots []int32
	for _, page := range b.rng.Perm(pages) {
		table = append(table, int32(page))
	}
	for i := range c.sequences {
		first := i * c.length / ops.PageSize
		pageStarts, starts = append(pageStarts, int32(first)), append(starts, int32(i*c.tokens))
		for p := c.length - c.tokens; p < c.length; p++ {
			positions = append(positions, int32(p))
			slots = append(slots, table[first+p/ops.PageSize]*ops.PageSize+int32(p%ops.PageSize))
		}
	}
	return ops.Attention{
		Batch: ops.Batch{
			Tokens: b.count(tokens), Decodes: b.count(0), Chunks: b.count(c.sequences),
			Positions: b.ints(positions, tokens), SlotMapping: b.ints(slots, tokens),
			Starts:           b.ints(append(starts, int32(tokens)), c.sequences+1),
			BlockTableStarts: b.ints(pageStarts, c.sequences), BlockTables: b.ints(table, pages),
		},
		Heads: s.heads, Scale: 0.125, RoPE: b.random(ops.F32, c.length, s.dim),
		QKV:    b.random(ops.BF16, tokens, (s.heads+2*s.kvHeads)*s.dim),
		Keys:   b.random(ops.BF16, pages, s.kvHeads, ops.PageSize, s.dim),
		Values: b.random(ops.BF16, pages, s.kvHeads, ops.PageSize, s.dim),
		Out:    b.New(ops.BF16, tokens, s.heads*s.dim),
	}
}
