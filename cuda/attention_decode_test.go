package cuda

import (
	"slices"
	"strings"
	"testing"

	"github.com/shunt/shunt/ops"
)

// A decode may read a page that a chunk fills in the same step, so it loads none early behind a kernel that stores keys.
func TestDecodesLoadEarlyOnlyWhereNoPageIsBeingWritten(t *testing.T) {
	mixed := mixedAttention("qwen3_fp8")[0].(ops.Attention)
	decodes := mixed
	decodes.Batch.Decodes.Max, decodes.Batch.Chunks.Max = 1, 0
	other := ops.Random{Out: mixed.QKV}
	for name, c := range map[string]struct {
		target
		list  []ops.Op
		early bool
	}{
		"after another operation":          {h100, []ops.Op{other, decodes}, true},
		"beside chunks":                    {h100, []ops.Op{other, mixed}, false},
		"after decodes":                    {h100, []ops.Op{decodes, decodes}, false},
		"ordered, after another operation": {deterministicH100, []ops.Op{other, decodes}, true},
		"ordered, after decodes":           {deterministicH100, []ops.Op{decodes, decodes}, false},
	} {
		launches := slices.DeleteFunc(plan(t, c.target, c.list), func(l launch) bool { return !strings.Contains(l.shape, "kEarly=") })
		if last := launches[len(launches)-1]; strings.Contains(last.shape, "kEarly=true") != c.early {
			t.Errorf("%s: got %v, want kEarly=%t", name, last.kernel, c.early)
		}
	}
}
