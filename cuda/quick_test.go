package cuda

import (
	"io/fs"
	"path"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/shunt/shunt/cpu"
	"github.com/shunt/shunt/ops"
	"github.com/shunt/shunt/ops/opstest"
)

// QuickCases are the cases of opstest that TestQuick runs.
var QuickCases = []string{
	"Random",
	"Embed/hidden=72/max=16",
	"Norm/pick_hidden=72/max=32",
	"Linear/store_bf16_n=200_k=136/max=8",
	"Linear/swiglu_bf16_n=256_k=256/max=128",
	"Experts/hidden=136_width=72_slots=4of12_top=3_sources=3/max=32",
	"Experts/hidden=136_width=72_slots=72of72_top=16_sources=1_biases/max=350",
	"Chain/moe_hidden=256_width=128_slots=8of8_top=2_sources=1/max=2",
	"Chain/moe_hidden=256_width=128_slots=8of8_top=2_sources=1/max=1",
	"Quantised/fp8/Chain/max=1",
	"Quantised/int4/Chain/max=1",
	"Attention/dim=128_kv=1_group=8_norm=each/decode/max=1",
	"Routing/experts=256_top=8_sigmoid_bias_groups=4of8_load/max=16",
	"Quantised/fp8/Experts/hidden=256_width=128_slots=4of4_top=2_sources=1_band=128/max=8",
	"Quantised/fp8/Experts/hidden=256_width=128_slots=4of4_top=2_sources=1_band=128/max=33",
	"Quantised/fp8/Linear/swiglu_bf16_n=256_k=256_band=128/max=33",
	"Quantised/fp8/Linear/store_bf16_n=264_k=96_band=32_weightonly/max=64",
	"Linear/store_bf16_n=3528_k=160_band=128/max=2200",
	"Quantised/mxfp4/Experts/hidden=160_width=96_slots=4of12_top=3_sources=3_biases_limit/max=2",
	"Quantised/mxfp4/Experts/hidden=160_width=96_slots=4of12_top=3_sources=3_biases_limit/max=17",
	"Quantised/int4/Linear/accumulate_f32_n=136_k=384_group=128_bf16_zeros_gate/max=33",
	"Quantised/int4/Experts/hidden=256_width=128_slots=4of4_top=2_sources=1_group=128_f16_zeros/max=33",
	"Quantised/int4/Experts/hidden=256_width=128_slots=4of4_top=2_sources=1_group=128_f16_zeros/max=300",
	"Quantised/int8/Linear/swiglu_bf16_n=144_k=256_group=128_f16/max=8",
	"Quantised/int8-ordered/Experts/hidden=256_width=128_slots=4of4_top=2_sources=1_group=128_f16_zeros/max=33",
	"Quantised/int4-ordered/Experts/hidden=256_width=128_slots=4of4_top=2_sources=1_group=64_f16_zeros/max=33",
	"Quantised/nvfp4/Experts/hidden=256_width=128_slots=4of4_top=2_sources=1/max=8",
	"Quantised/nvfp4/Experts/hidden=256_width=128_slots=4of4_top=2_sources=1/max=33",
	"Quantised/mxfp8/Linear/swiglu_bf16_n=144_k=352/max=17",
	"Quantised/blocks/Linear/store_bf16_n=264_k=512_Q4_K_Q4_K_Q6_K/max=8",
	"Quantised/blocks/Experts/hidden=512_width=256_slots=4of4_top=2_sources=1_Q4_K/max=17",
	"Quantised/blocks/Experts/hidden=512_width=256_slots=4of4_top=2_sources=1_Q4_K/max=130",
	"Attention/dim=128_kv=1_group=8_norm=each/max=32",
	"Variants/dim=64_kv=2_group=2_norm=none_window=128_sinks_fp8/decode/max=32",
	"Variants/dim=128_kv=1_group=12_norm=each_rotary=64_fp8/max=32",
	"Variants/dim=256_kv=1_group=2_norm=each_rotary=64_gated_fp8/max=32",
	"Variants/dim=128_kv=1_group=4_norm=each_bidirectional/max=40",
	"MLA/heads=4_rank=32_rope=16_nope=16_value=16_interleaved/max=16",
	"MLA/long_heads=4_rank=512_rope=64_nope=128_value=128_interleaved/max=256",
	"MLA/published_heads=20_rank=512_rope=64_nope=16_value=16/decode/max=2",
	"GatedDelta/keys=2x128_values=2x32_taps=8_drafts/max=130",
	"GatedDelta/keys=1x128_values=2x32_taps=4/max=130",
	"GatedDelta/keys=2x16_values=4x16_taps=4_drafts/max=64",
	"GatedDelta/keys=2x16_values=4x16_taps=4_drafts/max=300",
	"NormRoPE/layer_norm_cached/max=16",
	"Indexer/heads=5_dim=32_top=11/max=40",
	"Sparse/heads=3_kv=1_dim=32_window=21_ratio=4_top=300x1_sinks/max=16",
	"Indexer/heads=32_dim=64_top=40_ratio=4/max=40",
	"Sparse/heads=3_kv=1_dim=512_window=70_ratio=32_top=0x0_sinks/max=16",
	"Sparse/published_long_heads=8_kv=1_dim=256_window=0_ratio=1_top=17x4_values_tail/max=288",
	"Compress/dim=48_ratio=4_series=2/decode/max=2",
	"Streams/streams=4_hidden=72/max=2",
	"Scan/groups=2_state=4x32x64_taps=4_drafts/max=130",
	"Scan/delta_state=5x32x64_taps=4_drafts_floor/max=130",
	"SoftplusGate/gates=3_width=48/max=16",
	"AddNorm/hidden=72/max=32",
	"GatedStreams/streams=4_hidden=72/max=2",
	"Rows/copy_width=72/max=2",
	"Rows/spread/max=4",
	"NGram/embed/max=40",
	"NGram/match_and_add/max=2",
	"Activation/Experts/hidden=256_width=192_slots=4of4_top=2_sources=1_band=128_relu2/max=130",
	"Variants/published_dim=512_kv=1_group=3_norm=each_fp8_normvalues/max=16",
	"Sample/vocab=1003/max=16",
	"Sample/padded",
	"Draft/resolve/max=40",
	"Draft/accept/max=40",
	"Draft/propose/max=40",
	"Draft/Attention/dim=256_kv=1_group=2_norm=each_rotary=64_gated/max=8",
	"Draft/GatedDelta/keys=2x128_values=4x128_taps=4_drafts/max=32",
	"Draft/MLA/heads=4_rank=32_rope=16_nope=16_value=16_interleaved/max=8",
	"Team/reduce_ranks=2_width=72/max=37",
	"Team/gather_ranks=2_width=72/max=37",
	"Team/join_ranks=2_width=72/max=37",
	"Team/norm_ranks=2_width=72/max=37",
	"Borrow/experts=11_rounds=3_slots=2/max=300",
	"Borrow/experts=11_rounds=1_slots=2_staying=3/max=1",
	"Borrow/panels/int4_group=32_f16_zeros",
	"Borrow/panels/nvfp4",
	"Borrow/panels/blocks_Q4_K_Q6_K",
	"CopyRun/max=300",
	"Saturation/ratio=4/max=40",
	"Rounds/ranks=2",
}

// QuickDeterministicCases are those that it runs on a deterministic back end.
var QuickDeterministicCases = []string{
	"Attention/dim=128_kv=1_group=8_norm=each/decode/max=1",
	"Chain/moe_hidden=256_width=128_slots=8of8_top=2_sources=1/max=1",
}

// kernelsOutsideOpstest move rows between ranks, which package ep's conformance suite checks, or have TestQuickSwap.
var kernelsOutsideOpstest = []string{
	"swap", "exchange_dispatch_send", "exchange_forward", "exchange_combine_send", "exchange_sort", "exchange_pack", "exchange_layout",
	"exchange_rounds_fill", "exchange_rounds_agree", "exchange_sort_pack",
}

// planning is a CPU back end that also plans each program for some targets, and notes the kernels.
type planning struct {
	ops.Backend
	targets   []target
	addresses addresses
	reached   *sync.Map
}

func (b *planning) Alloc(dtype ops.DType, shape ...int) (ops.Tensor, error) {
	t, err := b.Backend.Alloc(dtype, shape...)
	onDevice, _ := b.addresses.Alloc(dtype, shape...)
	t.Addr = onDevice.Addr
	return t, err
}

func (b *planning) Record(list ...ops.Op) (ops.Program, error) {
	for _, target := range b.targets {
		launches, err := (&planner{target: target}).plan(list)
		if err != nil {
			return nil, err
		}
		for _, l := range launches {
			b.reached.Store(l.name, true)
		}
	}
	return b.Backend.Record(list...)
}

func TestQuickCasesReachEveryKernel(t *testing.T) {
	var reached sync.Map
	planFor := func(targets ...target) func(*testing.T) ops.Backend {
		return func(t *testing.T) ops.Backend {
			b := cpu.New(cpu.Options{Threads: 1})
			t.Cleanup(func() {
				if err := b.Close(); err != nil {
					t.Error(err)
				}
			})
			return &planning{Backend: b, targets: targets, reached: &reached}
		}
	}
	opstest.RunNamed(t, planFor(h100, newTarget(90, 132, 13000, Options{Portable: true})), QuickCases...)
	opstest.RunNamed(t, planFor(deterministicH100), QuickDeterministicCases...)

	files, err := fs.Glob(kernelFiles, "kernels/*.cu")
	if err != nil || len(files) == 0 {
		t.Fatalf("found the kernels %v: %v", files, err)
	}
	for _, file := range files {
		name := strings.TrimSuffix(path.Base(file), ".cu")
		_, got := reached.Load(name)
		if want := !slices.Contains(kernelsOutsideOpstest, name); got != want {
			t.Errorf("a quick case runs %s: %v, want %v", file, got, want)
		}
	}
}
