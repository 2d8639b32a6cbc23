package cuda

import (
	"testing"

	"github.com/shunt/shunt/ops"
)

// Programs are recorded smallest first, which leaves the most outgrown scratch behind.
func TestScratchIsWithinWhatIsReported(t *testing.T) {
	for _, shape := range []struct{ heads, kvHeads, dim int }{{32, 4, 128}, {64, 8, 64}, {16, 16, 128}, {24, 2, 256}} {
		for _, most := range []int{256, 1000, 1921, 8192} {
			p := &planner{target: h100, arena: ops.Arena{Backend: &addresses{}}, scratches: map[string]ops.Tensor{}}
			for decodes := 1; decodes < 2*most; decodes *= 2 {
				layer := newLayer(&ops.Arena{}, load{min(decodes, most), 1, 1})
				op, _ := paged(ops.Attention{Heads: shape.heads}, shape.kvHeads, shape.dim, shape.dim, ops.BF16)(layer)
				if _, err := p.plan([]ops.Op{op}); err != nil {
					t.Fatal(err)
				}
			}
			reported := Scratch().Bytes(most, shape.heads, shape.kvHeads, shape.dim)
			if used := p.arena.Size; used > reported || used < reported/4 {
				t.Errorf("%d decodes of %+v take %d bytes, and %d are reported", most, shape, used, reported)
			}
		}
	}
}

func TestScratchOfWholeStepsIsWithinWhatIsReported(t *testing.T) {
	const unreported = 80 << 20 // MLA's partial results and the masks of picks, which an engine's reserve must hold
	for _, shape := range []string{"deepseek-v3-8-layers-fp8", "kimi-k2.5-6-layers", "qwen3.5-35b-a3b", "qwen3-30b-a3b-fp8", "qwen3-30b-a3b-awq", "gpt-oss-20b", "deepseek-v3.2-8-layers-fp8"} {
		m, castHidden, castWidth := openModel(t, "../scripts/shapes/"+shape), 0, 0
		if m.FP8Experts {
			castHidden, castWidth = m.ExpertHidden, m.ExpertWidth
		}
		const most = 32768
		p := &planner{target: h100, arena: ops.Arena{Backend: &addresses{}}, scratches: map[string]ops.Tensor{}}
		for tokens := 1; tokens <= most; tokens *= 2 {
			if _, err := p.plan(stepWithin(t, m, 1, tokens, most, true)); err != nil {
				t.Fatal(err)
			}
		}
		reported := Scratch().ExpertBytes(most, most*m.TopK, castHidden, castWidth)
		if m.AttentionOverhead() > 1 {
			reported += unreported
		} else {
			reported += Scratch().Bytes(256, m.Heads, m.KVHeads, m.HeadDim) + mostPartialBytes // which the reserve holds in their place
		}
		t.Logf("%s: %d of %d MiB", shape, p.arena.Size>>20, reported>>20)
		if p.arena.Size > reported {
			t.Errorf("%s takes %d bytes, and %d are reported", shape, p.arena.Size, reported)
		}
	}
}
