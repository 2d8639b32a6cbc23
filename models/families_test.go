package models

import (
	"bytes"
	"math"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/shunt/shunt/internal/backendtest"
	"github.com/shunt/shunt/models/internal/family"
	"github.com/shunt/shunt/ops"
	"github.com/shunt/shunt/ops/reference"
	"github.com/shunt/shunt/weights"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// loaded is a shard on its back end.
type loaded struct {
	backend ops.Backend
	shard   *Shard
}

// fixture is a tiny checkpoint on the ranks of one attention group, with what scripts/tiny_checkpoints.py expects of it.
type fixture struct {
	loaded   // the first
	ranks    []loaded
	borrowed *BorrowedExperts

	tokens    []int32
	logits    []float32
	bf16Error []float32 // the largest and the mean
}

func load(t *testing.T, name string, backends ...ops.Backend) *fixture {
	t.Helper()
	return loadFrom(t, name, filepath.Join("testdata", name), "", backends...)
}

// loadFrom takes a fixture's weights from any folder or GGUF file.
func loadFrom(t *testing.T, name, dir, overrides string, backends ...ops.Backend) *fixture {
	t.Helper()
	var p Precision
	if strings.HasSuffix(name, "-fp8-cache") {
		p.Cache = "fp8"
	}
	return loadModel(t, must(OpenOverridden(dir, overrides, p)), name, dir, backends)
}

func loadModel(t *testing.T, m *Model, name, dir string, backends []ops.Backend) *fixture {
	t.Helper()
	expected := must(weights.Open(filepath.Join("testdata", name, "expected.safetensors")))
	defer expected.Close()
	data := func(name string) []byte {
		tensor, _ := expected.Tensor(name)
		return slices.Clone(tensor.Data)
	}
	f := &fixture{
		tokens: ops.Elems[int32](data("tokens")),
		logits: ops.Elems[float32](data("logits")), bf16Error: ops.Elems[float32](data("bf16_error")),
	}
	m = m.AsStored(dir)
	checkpoint := must(m.OpenCheckpoint(dir))
	defer checkpoint.Close()
	for rank, shard := range newShards(t, m, f.room(), backends) {
		must(0, shard.Load(t.Context(), backends[rank], checkpoint))
		f.ranks = append(f.ranks, loaded{backends[rank], shard})
	}
	f.loaded = f.ranks[0]
	return f
}

// room returns the sizes of a shard that takes all of the fixture's tokens at once.
func (f *fixture) room() ShardConfig {
	n := len(f.tokens)
	pages := n/ops.PageSize + 1
	return ShardConfig{Tokens: n, LogitRows: n, Positions: n, Pages: pages, WindowPages: 2 * pages, SequenceSlots: 2}
}

// run returns the logits after tokens start to end-1, which it takes as one chunk, or as a decode if they are one.
func (f *fixture) run(start, end int) []float32 {
	return f.runOnAll(end-start, func(r loaded) []ops.Op {
		step, all := f.step(r, start, end)
		head, _ := r.shard.Logits(step.Batch.Tokens, all)
		return slices.Concat(must(r.shard.Forward(step)), head)
	})
}

// runOnAll runs some operations on each rank, and returns the first rows of the logits. Every rank must have the same.
func (f *fixture) runOnAll(rows int, list func(loaded) []ops.Op) []float32 {
	var programs []ops.Program
	for _, r := range f.ranks {
		programs = append(programs, must(r.backend.Record(list(r)...)))
	}
	var tasks errgroup.Group
	logits := make([][]byte, len(f.ranks))
	for rank, r := range f.ranks {
		tasks.Go(func() (err error) {
			if err = programs[rank].Run(); err == nil {
				logits[rank], err = ops.Download[byte](r.backend, r.shard.logits.Slice(0, rows))
			}
			return err
		})
	}
	must(0, tasks.Wait())
	if len(slices.CompactFunc(logits, bytes.Equal)) > 1 {
		panic("the ranks of an attention group have different logits")
	}
	return ops.Elems[float32](logits[0])
}

// step returns that of tokens start to end-1, and the indices of all its tokens.
func (f *fixture) step(r loaded, start, end int) (Step, ops.Tensor) {
	n := end - start
	upload := func(values ...int32) ops.Tensor { return must(ops.Upload(r.backend, ops.I32, values, len(values))) }
	count := func(n int) ops.Count { return ops.Count{Live: upload(int32(n)), Max: n} }
	series := func(first, n int) ops.Tensor {
		values := make([]int32, n)
		for i := range values {
			values[i] = int32(first + i)
		}
		return upload(values...)
	}
	batch := ops.Batch{
		Tokens: count(n), Decodes: count(1 / n), Chunks: count(1 - 1/n), Positions: series(start, n), SlotMapping: series(start, n),
		Starts: upload(0, int32(n)), BlockTableStarts: upload(0), BlockTables: series(0, end/ops.PageSize+1), SequenceSlots: upload(1),
	}
	// The layers with a window get pages that the others do not have.
	window, pages := batch, len(f.tokens)/ops.PageSize+1
	window.SlotMapping, window.BlockTables = series(pages*ops.PageSize+start, n), series(pages, end/ops.PageSize+1)
	return Step{
		Batch: batch, WindowBatch: window, Tokens: upload(f.tokens[start:end]...), Last: upload(0), Touched: upload(0), Borrowed: f.borrowed,
	}, series(0, n)
}

// errorRatio returns our logprobs' largest and mean error, whichever is worse, over that of transformers in BF16.
func (f *fixture) errorRatio() float64 {
	n := len(f.tokens)
	return f.ratioOf(slices.Concat(f.run(0, 5), f.run(5, n-2), f.run(n-2, n-1), f.run(n-1, n)), f.logits)
}

// ratioOf leaves out the tokens to which both give no chance.
func (f *fixture) ratioOf(got, want []float32) float64 {
	vocab := f.shard.model.Vocab
	var largest, sum, count float64
	for i := 0; i < len(got); i += vocab {
		ours, theirs := got[i:i+vocab], want[i:i+vocab]
		shift := logTotal(ours) - logTotal(theirs)
		for token := range ours {
			if !math.IsInf(float64(max(ours[token], theirs[token])), -1) {
				e := math.Abs(float64(ours[token]-theirs[token]) - shift)
				largest, sum, count = max(largest, e), sum+e, count+1
			}
		}
	}
	return max(largest/float64(f.bf16Error[0]), sum/count/float64(f.bf16Error[1]))
}

func logTotal(logits []float32) float64 {
	total := 0.0
	for _, logit := range logits {
		total += math.Exp(float64(logit))
	}
	return math.Log(total)
}

// without runs a function while one expert of the last layer adds nothing but its bias.
func (f *fixture) without(expert int, run func()) {
	m := f.shard.model
	down := f.shard.matrices[m.moes[m.SparseLayers-1].down.weight].At(expert)
	for _, t := range []ops.Tensor{down.Tensor, down.Scales} {
		if t.Present() {
			saved := must(ops.Download[byte](f.backend, t))
			must(0, f.backend.Write(t, make([]byte, len(saved))))
			defer func() { must(0, f.backend.Write(t, saved)) }()
		}
	}
	run()
}

func openReference(t *testing.T) ops.Backend {
	b := reference.New()
	t.Cleanup(func() { must(0, b.Close()) })
	return b
}

// bound is the most that errorRatio may be.
const bound = 1.5

// TestFamilies holds each back end to transformers' logits, for each family and each quantised layout, and shows that
// the same check sees the loss of any expert.
func TestFamilies(t *testing.T) {
	check := func(t *testing.T, open backendtest.Open, mostExperts int) {
		for _, name := range checkpoints() {
			t.Run(name, func(t *testing.T) {
				t.Parallel()
				f := load(t, name, open(t))
				ratio := f.errorRatio()
				if t.Logf("the error is %.2f times that of transformers in BF16", ratio); !(ratio <= bound) {
					t.Fail()
				}
				for expert := range min(f.shard.model.Experts, mostExperts) {
					f.without(expert, func() {
						if ratio := f.errorRatio(); ratio <= bound {
							t.Errorf("the check passes without expert %d, at %.2f", expert, ratio)
						}
					})
				}
			})
		}
	}
	t.Run("reference", func(t *testing.T) { check(t, openReference, 1) })
	backendtest.Each(t, false, func(t *testing.T, open backendtest.Open) { check(t, open, math.MaxInt) })
}

func TestEachFamilyHasACheckpoint(t *testing.T) {
	for _, name := range family.Names() {
		if got := must(Open(filepath.Join("testdata", name), Precision{})).Family; got != name {
			t.Errorf("testdata/%s is of the family %s", name, got)
		}
	}
}
