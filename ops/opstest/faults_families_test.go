package opstest

import (
	"math"

	"github.com/shunt/shunt/ops"
)

const (
	fp8Linear    = "Quantised/fp8/Linear/store_f32_n=37_k=10944_band=128_powers/max=1"
	int4Linear   = "Quantised/int4/Linear/store_f32_n=37_k=2880_group=64_f16_zeros/max=1"
	gatedLinear  = "Quantised/mxfp4/Linear/accumulate_f32_n=264_k=32_gate/max=2"
	castExperts  = "Quantised/fp8/Experts/hidden=256_width=128_slots=4of4_top=2_sources=1_band=128_casts=up/max=1"
	castDown     = "Quantised/fp8/Experts/hidden=256_width=128_slots=4of4_top=2_sources=1_band=128_powers_casts=down/max=2"
	fp8Experts   = "Quantised/fp8/Experts/hidden=160_width=96_slots=4of12_top=3_sources=3_band=1_biases_fp8rows/max=2"
	mxfp4Experts = "Quantised/mxfp4/Experts/hidden=160_width=96_slots=4of12_top=3_sources=3_biases_limit/max=2"
	int4Experts  = "Quantised/int4/Experts/hidden=192_width=64_slots=4of12_top=3_sources=3_group=64_bf16_zeros_biases_limit/max=2"
	someWindow   = "Variants/dim=16_kv=2_group=3_norm=none_window=5_sinks/decode/max=2"
	someGates    = "Variants/dim=48_kv=1_group=2_norm=each_rotary=16_gated_sinks/decode/max=2"
	someFP8Cache = "Variants/dim=128_kv=1_group=12_norm=each_rotary=64_fp8/decode/max=1"
	someMLA      = "MLA/heads=4_rank=32_rope=16_nope=16_value=16_interleaved/decode/max=2"
	fp8MLA       = "MLA/heads=3_rank=96_rope=32_nope=48_value=80_fp8/decode/max=2"
	someDelta    = "GatedDelta/keys=2x16_values=4x16_taps=4_drafts/max=64"
	wideDelta    = "GatedDelta/keys=2x128_values=2x32_taps=8_drafts/max=8"
	someMamba    = "Scan/groups=1_state=3x48x80_taps=2/max=32"
	someKDA      = "Scan/delta_state=2x96x48_taps=8/max=32"
	gatedStreams = "GatedStreams/streams=4_hidden=72/max=2"
	valuesNormed = "Variants/dim=32_kv=2_group=2_norm=each_window=40_normvalues/decode/max=2"
	someGroups   = "Routing/experts=256_top=8_sigmoid_bias_groups=4of8_load/max=2"
)

// withBytes returns a copy of a tensor with a function applied to its bytes.
func withBytes(t ops.Tensor, f func(byte) byte) ops.Tensor {
	t = clone(t)
	for i, b := range t.Host {
		t.Host[i] = f(b)
	}
	return t
}

func times(t ops.Tensor, factor float64) ops.Tensor {
	return altered(t, func(_ int, v float64) float64 { return v * factor })
}

func flushSubnormal(b byte) byte { return b * min(b&0x78, 1) }

var familyFaults = []faultCase{
	{"Random ignores Set", "Quantised/Random", "Out u8[3]", before(func(op *ops.Random) { op.Set = 0 })},
	{"Repack writes past its slot", castExperts, "repacking GateUp: must be exact or untouched", after(func(op ops.Repack) {
		*pastTheEnd(op.Matrix.Scales)++
	})},
	{"Linear ignores the order that Repack chose", gatedLinear, "Linear: ", after(func(op ops.Repack) {
		copy(op.Matrix.Host, withBytes(op.Matrix.Tensor, func(b byte) byte { return b<<4 | b>>4 }).Host)
	})},
	{"Linear flushes subnormal weights", fp8Linear, "Linear: ", before(func(op *ops.Linear) {
		op.Weight.Tensor = withBytes(op.Weight.Tensor, flushSubnormal)
	})},
	{"Linear does not cast its rows", fp8Linear, "Linear: ", before(func(op *ops.Linear) { op.Weight.WeightOnly = true })},
	{"Linear drops a short block", fp8Linear, "live=1: Linear: ", before(func(op *ops.Linear) {
		op.Weight.Scales = clone(op.Weight.Scales)
		set(op.Weight.Scales, op.Weight.Scales.Len()-1, 0)
	})},
	{"Linear drops one group of 45", int4Linear, "live=1: Linear: ", before(func(op *ops.Linear) {
		op.In = clone(op.In)
		clear(op.In.At(0).Slice(64, 128).Host)
	})},
	{"Linear keeps four bits of a zero", int4Linear, "Linear: ", before(func(op *ops.Linear) {
		op.Weight.Zeros = withBytes(op.Weight.Zeros, func(b byte) byte { return b & 15 })
	})},
	{"Linear rounds its gate", gatedLinear, "Linear: ", before(func(op *ops.Linear) { op.Gate = altered(op.Gate, toBF16) })},
	{"Experts does not cast its rows", castExperts, "Experts: ", before(func(op *ops.Experts) { op.GateUp.WeightOnly = true })},
	{"Experts does not cast its activations", castDown, "Experts: ", before(func(op *ops.Experts) { op.Down.WeightOnly = true })},
	{"Experts flushes subnormal weights", fp8Experts, "Experts: ", before(func(op *ops.Experts) {
		op.GateUp.Tensor = withBytes(op.GateUp.Tensor, flushSubnormal)
	})},
	{"Experts gives a row one scale", fp8Experts, "Experts: ", before(func(op *ops.Experts) {
		op.InScales = altered(op.InScales, func(i int, _ float64) float64 { return element(op.InScales, i&^1) })
	})},
	{"Experts has another limit", mxfp4Experts, "Experts: ", before(func(op *ops.Experts) { op.Limit *= 1.01 })},
	{"Experts rounds its first bias", mxfp4Experts, "Experts: ", before(func(op *ops.Experts) { op.GateUpBias = altered(op.GateUpBias, toBF16) })},
	{"Experts shrinks its second bias", int4Experts, "Experts: ", before(func(op *ops.Experts) { op.DownBias = times(op.DownBias, 0.5) })},

	{"Attention has a narrower window", someWindow, "attention's Out", before(func(op *ops.Attention) { op.Window-- })},
	{"Attention sees one position too many", someWindow, "attention's Out", before(func(op *ops.Attention) {
		if live(op.Batch.Tokens) == 1 && oldestSeen(int(ints(op.Batch.Positions)[0]), op.Window)%ops.PageSize > 0 {
			op.Window++
		}
	})},
	{"Attention scales its sinks", someWindow, "attention's Out", before(func(op *ops.Attention) { op.Sinks = times(op.Sinks, 1.01) })},
	{"Attention ignores its gates", someGates, "attention's Out", before(func(op *ops.Attention) { op.Gated = false })},
	{"Attention ignores the keys' factor", someFP8Cache, "Keys", before(func(op *ops.Attention) { op.KeyFactor = 0 })},
	{"Attention does not saturate", someFP8Cache, "Values", after(func(op ops.Attention) {
		if live(op.Batch.Tokens) > 0 {
			value := cacheRow(op.Values, int(ints(op.Batch.SlotMapping)[0]), 0)
			copy(value.Host, withBytes(value, func(b byte) byte { return b + b&0x7f/0x7e }).Host)
		}
	})},

	{"MLA pairs other channels", someMLA, "Cache", before(func(op *ops.MLA) { op.Interleaved = false })},
	{"MLA is scaled wrongly", someMLA, "Out", before(func(op *ops.MLA) { op.Scale *= 1.03 })},
	{"MLA loses one of 3,000 rows", fp8MLA, "census", instead(func(op ops.MLA, run func(ops.Op)) {
		if ints(op.Batch.Positions)[0] > 2500 {
			page := op.Cache.At(int(ints(op.Batch.BlockTables)[100]))
			defer copy(page.Host, clone(page).Host)
			clear(page.At(0).Host)
		}
		run(op)
	})},

	{"GatedDeltaRule keeps its drafts", someDelta, "State", before(func(op *ops.GatedDeltaRule) { op.Batch.Drafts = ops.Tensor{} })},
	{"GatedDeltaRule stores no snapshot", "GatedDelta/keys=1x48_values=3x80_taps=2/max=32", "History", before(func(op *ops.GatedDeltaRule) {
		op.Batch.SnapshotPositions = ops.Tensor{}
	})},
	{"GatedDeltaRule trusts a fresh sequence slot", someDelta, "NaN", before(func(op *ops.GatedDeltaRule) {
		op.Batch.Positions = altered(op.Batch.Positions, func(_ int, v float64) float64 { return v + 1 })
	})},
	{"GatedDeltaRule keeps its state in BF16", wideDelta, "State", after(func(op ops.GatedDeltaRule) {
		seqSlot := op.State.At(int(ints(op.Batch.SequenceSlots)[0]))
		copy(seqSlot.Host, altered(seqSlot, toBF16).Host)
	})},
	{"GatedDeltaRule forgets too fast", wideDelta, "GatedDeltaRule: Out", before(func(op *ops.GatedDeltaRule) {
		op.DecayLog = altered(op.DecayLog, func(_ int, v float64) float64 { return v + math.Log(1.01) })
	})},
	{"GatedDeltaRule does not keep its history", someDelta, "History", before(func(op *ops.GatedDeltaRule) { op.History = clone(op.History) })},

	{"Convolution rounds its bias", someMamba, "Convolution: ", before(func(op *ops.Convolution) { op.Bias = altered(op.Bias, toBF16) })},
	{"StateSpaceScan rounds its steps", someMamba, "StateSpaceScan: ", before(func(op *ops.StateSpaceScan) { op.Steps = altered(op.Steps, toBF16) })},
	{"StateSpaceScan skips too much", someMamba, "scan's Out", before(func(op *ops.StateSpaceScan) { op.Skip = times(op.Skip, 1.01) })},
	{"DeltaScan rounds its steps", someKDA, "DeltaScan: ", before(func(op *ops.DeltaScan) { op.Steps = altered(op.Steps, toBF16) })},
	{"GatedNorm takes each head alone", someMamba, "GatedNorm: ", before(func(op *ops.GatedNorm) { op.Run /= 3 })},
	{"Blend has other gates", gatedStreams, "Blend: ", before(func(op *ops.Blend) { op.Gates = times(op.Gates, 1.1) })},
	{"Inject ignores its logits", gatedStreams, "Inject: ", before(func(op *ops.Inject) { op.Logits = ops.Tensor{} })},
	{"NGramEmbed does not keep its history", "NGram/embed/max=40", "History", before(func(op *ops.NGramEmbed) { op.History = clone(op.History) })},
	{"NGramEmbed has another boundary", "NGram/embed/max=40", "Out bf16", before(func(op *ops.NGramEmbed) { op.Boundary++ })},
	{"NGramMatch takes another token's keys", "NGram/match_and_add/max=16", "NGramMatch: ", before(func(op *ops.NGramMatch) { op.Dealt.Stride = 0 })},
	{"NGramAdd rounds its values", "NGram/match_and_add/max=16", "NGramAdd: ", before(func(op *ops.NGramAdd) { op.Values = altered(op.Values, toBF16) })},
	{"AddNorm has another Eps", "AddNorm/hidden=72/max=32", "AddNorm: ", before(func(op *ops.AddNorm) { op.Eps *= 1.1 })},
	{"AddNorm leaves its input", "AddNorm/hidden=72/max=2", "In f32", before(func(op *ops.AddNorm) { op.In = clone(op.In) })},
	{"Attention does not normalise its values", valuesNormed, "Values", before(func(op *ops.Attention) { op.NormValues = false })},
	{"Linear has another cap", "Activation/Linear/store_f32_n=1003_k=72_cap/max=2", "Linear: ", before(func(op *ops.Linear) { op.Cap *= 1.001 })},
	{"Experts takes SiLU for GELU", "Activation/Experts/hidden=256_width=192_slots=4of4_top=2_sources=1_gelu/max=2", "Experts: ", before(func(op *ops.Experts) {
		op.Activation = ops.SiLU
	})},

	{"Route rounds its gains", "Routing/experts=128_top=8_gains/max=2", "Weights", before(func(op *ops.Route) { op.Gains = altered(op.Gains, toBF16) })},
	{"Route ignores its groups", someGroups, "IDs", before(func(op *ops.Route) { op.Groups = 0 })},
	{"Route halves its bias", someGroups, "IDs", before(func(op *ops.Route) { op.Bias = times(op.Bias, 0.5) })},
	{"Route rounds its logits", someGroups, "Weights", before(func(op *ops.Route) { op.Logits = altered(op.Logits, toBF16) })},
	{"Route does not count", someGroups, "Load", before(func(op *ops.Route) { op.Load = ops.Tensor{} })},

	{"GatedDeltaRule depends on the role", "GatedDelta/keys=2x16_values=4x16_taps=4_drafts", "differs from whole chunks", before(func(op *ops.GatedDeltaRule) {
		op.Eps *= float32(1 + min(1, live(op.Batch.Decodes)))
	})},
	{"MLA depends on Max", "MLA/heads=4_rank=32_rope=16_nope=16_value=16_interleaved", "max=8", before(func(op *ops.MLA) {
		if op.Batch.Tokens.Max == 8 {
			op.Scale *= 1.001
		}
	})},
}
