package cuda

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/shunt/shunt/cuda/internal/nvrtc"
	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/models"
	"github.com/shunt/shunt/ops"
)

// findNVRTC skips without NVRTC, unless the environment names one.
func findNVRTC(t *testing.T) *nvrtc.Compiler {
	t.Helper()
	library, err := nvrtc.Find(13)
	if err != nil && os.Getenv(nvrtc.Variable) == "" {
		t.Skip(err)
	} else if err != nil {
		t.Fatal(err)
	}
	return library
}

// addresses is a back end that only hands out addresses, by which the planner sees what it may fuse.
type addresses struct {
	ops.Backend
	next uint64
}

func (a *addresses) Alloc(dtype ops.DType, shape ...int) (ops.Tensor, error) {
	t := ops.Tensor{DType: dtype, Shape: shape, Addr: a.next + 256}
	a.next = t.Addr + uint64(t.Size())
	return t, nil
}

func (*addresses) Info() ops.Info                 { return ops.Info{} }
func (*addresses) Write(ops.Tensor, []byte) error { return nil }

// step returns the operations of a model's step on one of some ranks.
func step(t *testing.T, dir string, ranks, tokens int, chunks bool) []ops.Op {
	t.Helper()
	return stepWithin(t, openModel(t, dir), ranks, tokens, 8192, chunks)
}

func openModel(t *testing.T, dir string) *models.Model {
	t.Helper()
	m, err := models.Open(dir, models.Precision{})
	if err != nil {
		t.Fatal(err)
	}
	return m
}

// stepWithin is step in a shard that has room for so many tokens.
func stepWithin(t *testing.T, m *models.Model, ranks, tokens, room int, chunks bool) []ops.Op {
	t.Helper()
	a := &ops.Arena{Backend: &addresses{}}
	exchange := ep.Alone(a, m.Experts, room, m.TopK, m.ExpertHidden)
	if ranks > 1 {
		exchange = newExchange(t, a, ep.Config{Hidden: m.ExpertHidden, TopK: m.TopK}, m.Experts, ranks)
	}
	shard := models.NewShard(a, m, models.ShardConfig{
		Tokens: room, LogitRows: 256, Positions: 16, Pages: 1, Exchanges: slices.Repeat([]ep.Layer{exchange}, m.SparseLayers),
	})
	count := func(most int) ops.Count { return ops.Count{Live: a.New(ops.I32, 1), Max: most} }
	batch := ops.Batch{Tokens: count(tokens), Decodes: count(min(tokens, 256))}
	if chunks {
		batch.Chunks = count(min(tokens, 256))
	}
	head, logits := shard.Logits(batch.Decodes, a.New(ops.I32, 256))
	forward, err := shard.Forward(models.Step{Batch: batch})
	if err != nil {
		t.Fatal(err)
	}
	return slices.Concat(forward, head, []ops.Op{ops.Sample{Rows: batch.Decodes, Logits: logits}, ops.Random{Out: logits}})
}

func newExchange(t *testing.T, a *ops.Arena, c ep.Config, experts, ranks int) *ep.Exchange {
	t.Helper()
	var err error
	if c.Placement, err = ep.Spread(experts, ranks); err != nil {
		t.Fatal(err)
	}
	c.LowLatencyRows, c.RoundRows, c.Domains = 256, 4096, []int{1, ranks - 1}
	link := ep.Link{Config: c}
	for range ranks {
		link.Windows = append(link.Windows, a.New(ops.U8, c.WindowSize()))
	}
	return ep.NewExchange(a, link)
}

// libraryExchange returns the operations of package ep that the engine does not use.
func libraryExchange(t *testing.T, rows int) []ops.Op {
	t.Helper()
	const hidden, topK = 2880, 8
	a := &ops.Arena{Backend: &addresses{}}
	x := newExchange(t, a, ep.Config{Hidden: hidden, TopK: topK, Precision: ep.FP8PowerOfTwo, Multiprocessors: 20}, 30, 4)
	tokens := ep.Tokens{
		Rows: ops.Count{Max: rows}, Hidden: a.New(ops.BF16, rows, hidden), IDs: a.New(ops.I32, rows, topK), Weights: a.New(ops.F32, rows, topK),
	}
	begin := x.Throughput
	if rows == 1 {
		begin = x.Begin
	}
	rounds, err := begin(tokens)
	if err != nil {
		t.Fatal(err)
	}
	h := rounds[0]
	g := h.NewGroups(a, 128)
	return slices.Concat([]ops.Op{x.Layout(tokens, x.NewCounts(a))}, h.SendDispatch(), h.ReceiveDispatch(), h.Sort(g), h.Pack(g),
		h.SendGrouped(g, tokens.Hidden), h.ReceiveCombine(ep.Sum{Out: tokens.Hidden, Addend: tokens.Hidden}))
}

// compactExchange returns filled rounds between two domains.
func compactExchange(t *testing.T) []ops.Op {
	t.Helper()
	const rows, hidden, topK = 8192, 7168, 8
	a := &ops.Arena{Backend: &addresses{}}
	x := newExchange(t, a, ep.Config{Hidden: hidden, TopK: topK, Precision: ep.FP8, Compact: true}, 256, 4)
	tokens := ep.Tokens{
		Rows: ops.Count{Max: rows}, Hidden: a.New(ops.BF16, rows, hidden), IDs: a.New(ops.I32, rows, topK), Weights: a.New(ops.F32, rows, topK),
	}
	list, err := x.Apply(tokens, func(ep.Received) []ops.Op { return nil }, ep.Sum{Out: a.New(ops.F32, rows, hidden)})
	if err != nil {
		t.Fatal(err)
	}
	return list
}

// rowOperations returns those that only drafters have.
func rowOperations() []ops.Op {
	a, rows := &ops.Arena{}, ops.Count{Max: 8}
	return []ops.Op{
		ops.CopyRows{Rows: rows, In: a.New(ops.F32, 8, 2048), Width: 2048, Out: a.New(ops.BF16, 8, 6144)},
		ops.CopyRun{Rows: rows, In: []ops.Tensor{a.New(ops.F32, 8, 2048)}, Out: []ops.Tensor{a.New(ops.F32, 8, 2048)}},
		ops.SpreadLogits{Rows: rows, In: a.New(ops.F32, 8, 32000), Columns: a.New(ops.I32, 151936), Out: a.New(ops.F32, 8, 151936)},
	}
}

// draftOperations returns those that verify drafts.
func draftOperations() []ops.Op {
	a, rows := &ops.Arena{}, ops.Count{Max: 8}
	v := ops.Verification{Batch: ops.Batch{Tokens: rows, Chunks: rows}, Seen: a.New(ops.I32, 8, 151936)}
	attention := mixedAttention("qwen3.5")[0].(ops.Attention)
	attention.Batch.TokenTableStarts = a.New(ops.I32, 8)
	verifying := mixedAttention("qwen3.5_delta")[0].(ops.GatedDeltaRule)
	verifying.Batch.TokenTableStarts = attention.Batch.TokenTableStarts
	replaying := verifying
	verifying.AllDrafts, replaying.StateOnly = true, true
	kept := []ops.Tensor{a.New(ops.BF16, 8, 12288), a.New(ops.F32, 8, 64)}
	return []ops.Op{
		ops.Resolve{Batch: v.Batch}, ops.Fork{Verification: v, Rows: rows}, ops.Accept{Verification: v}, ops.Propose{Rows: rows},
		ops.CopyRun{Rows: rows, In: kept, Out: kept}, attention, verifying, replaying,
	}
}

func borrowOperations() []ops.Op {
	a := &ops.Arena{}
	picks, spare := a.New(ops.I32, 8, 13), a.New(ops.BF16, 13, 2048, 768)
	awq := ops.Matrix{
		Tensor: a.New(ops.U8, 13, 2048, 384), Format: ops.QuantInt4, Band: 1, Group: 128,
		Scales: a.New(ops.F16, 13, 2048, 6), Zeros: a.New(ops.U8, 13, 2048, 6),
	}
	return []ops.Op{
		ops.TransferPanels{Picks: picks.At(0), In: awq, Out: awq},
		ops.Borrow{Rows: ops.Count{Max: 2048}, IDs: a.New(ops.I32, 2048, 8), Places: a.New(ops.I32, 128, 1, 3), Picks: picks, Refills: a.New(ops.I32, 10)},
		ops.Transfer{Picks: picks.At(0), In: spare, Out: spare},
	}
}

func saturationCount() ops.Op {
	cache := new(ops.Arena).New(ops.U8, 1, 4, ops.PageSize, 128)
	return ops.CountSaturated{Batch: ops.Batch{Tokens: ops.Count{Max: 8}}, Caches: []ops.Tensor{cache, cache}, Ratio: 1}
}

// hybridOperations returns those that only Gemma 4, Qwen4, Laguna, Mamba-2 and Kimi Delta Attention have, and attention with heads of 512.
func hybridOperations(t *testing.T) (list []ops.Op) {
	t.Helper()
	for _, family := range []string{"gemma4_text", "nemotron_h", "kimi_linear", "qwen4_exp_text", "laguna"} {
		for _, op := range step(t, "../models/testdata/"+family, 1, 64, true) {
			switch op := op.(type) {
			case ops.SoftplusGate, ops.GatedNorm, ops.AddNorm, ops.Blend, ops.Inject, ops.NGramEmbed, ops.NGramMatch, ops.NGramAdd:
				list = append(list, op)
			case ops.Attention:
				if op.HeadDim() == 512 {
					list = append(list, op)
				}
			}
		}
	}
	for _, build := range []builder{nemotronScan, kimiScan} {
		op, _ := build(newLayer(&ops.Arena{}, load{1, 64, 64}))
		list = append(list, op)
	}
	return list
}

// mixedAttention returns the named attentionLayers, in steps with room for decodes and chunks.
func mixedAttention(names ...string) (list []ops.Op) {
	for _, model := range attentionLayers {
		if slices.Contains(names, model.name) {
			l := newLayer(&ops.Arena{}, model.loads[0])
			l.batch.Chunks.Max = 1
			op, _ := model.build(l)
			list = append(list, op)
		}
	}
	return list
}

var a100, h100 = newTarget(80, 108, 13000, Options{}), newTarget(90, 132, 13000, Options{})

var deterministicH100 = newTarget(90, 132, 13000, Options{Deterministic: true})

const largeModel = "../scripts/shapes/qwen3-30b-a3b"

func plan(t *testing.T, target target, list []ops.Op) []launch {
	t.Helper()
	launches, err := target.planAll(list)
	if err != nil {
		t.Fatal(err)
	}
	return launches
}

// everyKernel returns operations that need each kernel file, on one architecture or the other.
func everyKernel(t *testing.T) []ops.Op {
	t.Helper()
	list := slices.Concat(libraryExchange(t, 64), libraryExchange(t, 1), compactExchange(t), collectiveOperations())
	list = slices.Concat(list, borrowOperations(), draftOperations(), rowOperations(), sparseOperations(t))
	list = append(list, step(t, largeModel, 1, 1, false)...)
	list = append(list, step(t, largeModel, 1, 32, false)...)
	list = append(list, step(t, largeModel, 4, 8192, true)...)
	list = append(list, step(t, "../models/testdata/olmoe", 1, 64, true)...)
	list = append(list, hybridOperations(t)...)
	list = slices.Concat(list, quantGEMMs(ops.QuantFP8, 1), quantGEMMs(ops.QuantFP8, 2)[1:2],
		quantGEMMs(ops.QuantFP8, 8192), quantGEMMs(ops.QuantMXFP4, 256),
		quantGEMMs(ops.QuantInt4, 8), quantGEMMs(ops.QuantInt8, 64), quantGEMMs(ops.QuantNVFP4, 16)[3:], quantGEMMs(ops.QuantMXFP8, 64)[1:2])
	list = append(list, actOrderGEMM(1), blockGEMM(ops.BlockQ4K, ops.BlockQ6K, 512), blockGEMM(ops.BlockQ5K, ops.BlockIQ4XS, 1),
		blockGEMM(ops.BlockQ2K, ops.BlockQ3K, 1), blockGEMM(ops.BlockQ50, ops.BlockMXFP4, 1), blockGEMM(ops.BlockQ80, ops.BlockBF16, 1))
	list = append(list, mixedAttention("qwen3_fp8", "gpt-oss_window", "qwen3.5", "qwen3.5_delta", "deepseek-v2-lite", "deepseek-v3_fp8")...)
	longChunk, _ := deepSeek(128, ops.U8)(newLayer(&ops.Arena{}, load{1, 256, 256}))
	return append(list, saturationCount(), longChunk)
}

// compileFor compiles a kernel with no warning, and holds its shared memory, static and dynamic, to a limit. It returns ptxas's report.
func compileFor(t *testing.T, c *compiler, k kernel, sm string, room int) string {
	t.Helper()
	cubin, log, err := c.compile(k, append(c.options(sm), "--ptxas-options=--verbose"))
	if err != nil {
		t.Fatal(err)
	}
	if _, err := k.entryPoint(cubin); err != nil {
		t.Error(err)
	}
	usage := regexp.MustCompile(`Used \d+ registers(?:.*?(\d+) bytes smem)?`).FindStringSubmatch(log)
	if usage == nil || !bytes.HasPrefix(cubin, []byte("\x7fELF")) || regexp.MustCompile(`(?i)warning|performance loss`).MatchString(log) {
		t.Fatalf("%v:\n%s", k, log)
	}
	t.Log(k, usage[0], k.shared)
	if static, _ := strconv.Atoi(usage[1]); static+k.shared > room {
		t.Errorf("%v has %d bytes of static shared memory and %d of dynamic, and there is room for %d", k, static, k.shared, room)
	}
	return log
}

// TestKernelsCompile builds every kernel file for both architectures, with no warning and no spilled register.
func TestKernelsCompile(t *testing.T) {
	c, list, covered := newCompiler(findNVRTC(t), ""), everyKernel(t), map[string]bool{}
	room := map[string]int{a100.sm: leastSharedMemory, h100.sm: 227 << 10}
	for _, target := range []target{a100, h100} {
		launches := plan(t, target, list)
		if target.wgmma {
			launches = append(launches, plan(t, deterministicH100, step(t, largeModel, 1, 1, false))...)
		}
		for i, k := range append(distinctKernels(launches), swapKernel()) {
			covered[k.name+".cu"] = true
			t.Run(fmt.Sprintf("%s/%s/%d", target.sm, k.name, i), func(t *testing.T) {
				t.Parallel()
				if log := compileFor(t, c, k, target.sm, room[target.sm]); !strings.Contains(log, " 0 bytes stack frame") {
					t.Errorf("%v:\n%s", k, log)
				}
			})
		}
	}
	for name := range c.sources {
		if filepath.Ext(name) == ".cu" && !covered[name] {
			t.Errorf("no case compiles %s", name)
		}
	}
}

func TestCacheSurvivesDamage(t *testing.T) {
	library, folder := findNVRTC(t), t.TempDir()
	k := newKernel("embed", constants{"kHidden": 64})
	want, err := newCompiler(library, folder).cubin(k, "sm_80")
	if err != nil {
		t.Fatal(err)
	}
	files, _ := filepath.Glob(filepath.Join(folder, "*"))
	if len(files) != 1 {
		t.Fatalf("the cache holds %v, want one file", files)
	}

	// Without its sources a compiler can only answer from the cache.
	cachedOnly := func() ([]byte, error) {
		c := newCompiler(library, folder)
		c.sources = nil
		return c.cubin(k, "sm_80")
	}
	if got, err := cachedOnly(); err != nil || !bytes.Equal(got, want) {
		t.Errorf("the cached kernel was not used: %v", err)
	}
	if err := os.Truncate(files[0], int64(len(want)/2)); err != nil {
		t.Fatal(err)
	}
	if _, err := cachedOnly(); err == nil {
		t.Error("a damaged kernel was used")
	}
	if got, err := newCompiler(library, folder).cubin(k, "sm_80"); err != nil || !bytes.Equal(got, want) {
		t.Errorf("a damaged kernel was not compiled again: %v", err)
	}
}

func TestTooManyDecodesAreRefused(t *testing.T) {
	list := step(t, largeModel, 1, 1, false)
	op := list[slices.IndexFunc(list, func(op ops.Op) bool { _, ok := op.(ops.Attention); return ok })].(ops.Attention)
	op.Batch.Decodes.Max = 1 << 16
	_, err := (&planner{target: h100}).plan([]ops.Op{op})
	if err == nil || !strings.Contains(err.Error(), "fewer sequences") {
		t.Errorf("got %v", err)
	}
}
