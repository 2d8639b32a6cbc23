package cuda

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/shunt/shunt/ops"
)

// sparseShapes are the families with sparse attention, at their published widths.
var sparseShapes = []string{
	"../scripts/shapes/deepseek-v3.2-8-layers-fp8", "../scripts/shapes/deepseek-v4-flash", "../scripts/shapes/minimax-m3-7-layers",
}

// sparseOperations returns the first of each kind of operation that only those families have, from each one's step with chunks,
// and V4's from a step of decodes too. The last has an FP8 cache.
func sparseOperations(t *testing.T) (list []ops.Op) {
	t.Helper()
	steps := [][]ops.Op{step(t, sparseShapes[1], 1, 8, false)}
	for _, dir := range sparseShapes {
		steps = append(steps, step(t, dir, 1, 256, true))
	}
	for _, all := range steps {
		kinds := map[string]bool{}
		list = append(list, slices.DeleteFunc(all, func(op ops.Op) bool {
			var wanted bool
			switch op := op.(type) {
			case ops.MLA, ops.Indexer, ops.Compress, ops.HyperConnection:
				wanted = true
			case ops.NormRoPE:
				wanted = op.Norm == ops.LayerNorm
			case ops.SparseAttention:
				wanted = op.Picks.Present()
			}
			if kind := fmt.Sprintf("%T", op); wanted && !kinds[kind] {
				kinds[kind] = true
				return false
			}
			return true
		})...)
	}
	widened, _ := sparseDeepSeek(newLayer(&ops.Arena{}, load{1, 1, 1}), ops.U8)
	return append(list, widened)
}

// Those kernels would attend to every position.
func TestPicksKeepMLAFromItsDenseKernels(t *testing.T) {
	for _, l := range plan(t, h100, step(t, sparseShapes[0], 1, 8192, true)) {
		unmasked := l.name == "mla_expand_attention" && !strings.Contains(l.shape, "kMasked=true")
		if unmasked || l.name == "mla_wgmma" || l.name == "mla_attention" {
			t.Fatalf("a step with picks launches %v", l.kernel)
		}
	}
}

func TestSparseLaunchesFitTheSmallestCard(t *testing.T) {
	for _, dir := range sparseShapes {
		for _, l := range plan(t, newTarget(86, 28, 13000, Options{}), step(t, dir, 1, 1024, true)) {
			if l.shared > 99<<10 || l.threads > 1024 {
				t.Fatalf("%s: %v has %d bytes of shared memory and %d threads", dir, l.kernel, l.shared, l.threads)
			}
		}
	}
}

// lightningIndexer has DeepSeek-V3.2's sizes.
func lightningIndexer(l *layer, cache ops.DType) (ops.Op, int) {
	const heads, dim, topK = 64, 128, 2048
	op := ops.Indexer{
		Batch: l.batch, Queries: l.noise(ops.BF16, l.rows(), heads*dim), Weights: l.noise(ops.F32, l.rows(), heads),
		Keys: ops.EntryCache{Tensor: l.noise(cache, l.pages(), ops.PageSize, dim), Ratio: 1}, Block: 1,
		Scores: l.New(ops.F32, min(l.rows(), 256), 1, l.context), Picks: l.New(ops.I32, l.rows(), 1, topK),
	}
	return op, op.Keys.Size()
}

// sparseDeepSeek gives each token picks all over its context.
func sparseDeepSeek(l *layer, cache ops.DType) (ops.Op, int) {
	const topK = 2048
	dense, _ := deepSeek(128, cache)(l)
	op, picks := dense.(ops.MLA), make([]int32, l.rows()*topK)
	for i := range picks {
		stride := max((l.context-l.tokens+i/topK%l.tokens+1)/topK, 1)
		picks[i] = int32(i%topK*stride + int(ops.Hash(0, uint64(i))%uint64(stride)))
	}
	op.Picks = l.New(ops.I32, l.rows(), 1, topK)
	l.Fill(op.Picks, ops.Bytes(picks))
	return op, l.rows()*topK*op.Cache.Dim(2)*cache.Size() + op.KeyUp.Size() + op.ValueUp.Size()
}

// BenchmarkSparseAttention is BenchmarkAttention for the two halves of DeepSeek-V3.2's. The chunk in the middle of a 64K
// prompt costs what its chunks do on average.
func BenchmarkSparseAttention(b *testing.B) {
	for _, half := range []struct {
		name  string
		build func(*layer, ops.DType) (ops.Op, int)
		loads []load
	}{
		{"indexer", lightningIndexer, []load{{32, 1, 8192}, {32, 1, 131072}, {1, 1, 131072}, {1, 1, 1 << 20}, {1, 2048, 33792}}},
		{"attention", sparseDeepSeek, []load{{32, 1, 8192}, {1, 1, 131072}, {1, 2048, 4096}, {1, 2048, 33792}}},
	} {
		for suffix, cache := range map[string]ops.DType{"": ops.BF16, "_fp8": ops.U8} {
			for _, l := range half.loads {
				b.Run(fmt.Sprint(half.name, suffix, "/", l), func(b *testing.B) {
					benchmarkLayers(b, func(l *layer) (ops.Op, int) { return half.build(l, cache) }, l)
				})
			}
		}
	}
}
