package cuda

import (
	"slices"
	"strings"
	"testing"

	"github.com/shunt/shunt/ops"
)

func kernelNames(launches []launch) string {
	var names []string
	for _, l := range launches {
		names = append(names, l.name)
	}
	return strings.Join(names, " ")
}

func TestOneTokenFusesItsSmallOperations(t *testing.T) {
	const plain = "gemv attention_decode gemv gemv gemv_up gemv_down "
	for shape, want := range map[string]string{
		"qwen3-30b-a3b": plain + plain, "qwen3-30b-a3b-fp8": plain + plain, "qwen3-30b-a3b-awq": plain + plain,
		"qwen3.5-35b-a3b": "attention_decode gemv gemv gemv gemv gemv gemv_up gemv_down gemv", // with a gated shared expert
	} {
		if got := kernelNames(plan(t, h100, step(t, "../scripts/shapes/"+shape, 1, 1, false))); !strings.Contains(got, want) {
			t.Errorf("%s launches %.400s, want %s among that", shape, got, want)
		}
	}
}

func TestOneDeterministicTokenHasKernelsOfItsOwn(t *testing.T) {
	for shape, want := range map[string]string{
		"qwen3-30b-a3b":     "gemv attention_ordered gemv gemv gemv_up gemv_down gemv",
		"qwen3-30b-a3b-fp8": "gemm_fp8 attention_ordered gemm_fp8_cast gemm_fp8", // gemv would round FP8 otherwise
	} {
		if got := kernelNames(plan(t, deterministicH100, step(t, "../scripts/shapes/"+shape, 1, 1, false))); !strings.Contains(got, want) {
			t.Errorf("%s launches %.400s, want %s among that", shape, got, want)
		}
	}
}

func TestLinearThatReadsTheExpertsStaysBehindThem(t *testing.T) {
	list := step(t, largeModel, 1, 1, false)
	at := slices.IndexFunc(list, func(op ops.Op) bool { _, ok := op.(ops.Experts); return ok })
	router, route, experts, combine := list[at-2].(ops.Linear), list[at-1], list[at].(ops.Experts), list[at+1].(ops.Combine)
	apart := router
	apart.Out = combine.Out
	reader := apart
	reader.In = experts.Out[0].At(0).At(1)
	for _, c := range []struct {
		linear ops.Linear
		want   string
	}{
		{apart, "gemv gemv_up gemv_down"},
		{reader, "gemv_up gemv_down gemv residual"},
		{router, "gemv_up gemv_down gemv residual"}, // it overwrites the logits
	} {
		if got := kernelNames(plan(t, h100, []ops.Op{route, experts, c.linear, combine})); got != c.want {
			t.Errorf("got %s, want %s", got, c.want)
		}
	}
}
