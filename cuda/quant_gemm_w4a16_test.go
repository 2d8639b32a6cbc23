package cuda

import (
	"testing"

	"github.com/shunt/shunt/ops"
)

// fourBitCases take the wide tilings on a card with few multiprocessors, and give each block several tiles.
var fourBitCases = []string{
	"Quantised/int4/Experts/hidden=256_width=128_slots=4of4_top=2_sources=1_group=128_f16_zeros/max=8",
	"Quantised/int4/Experts/hidden=256_width=128_slots=4of4_top=2_sources=1_group=128_f16_zeros/max=33",
	"Quantised/int4/Experts/hidden=256_width=128_slots=4of4_top=2_sources=1_group=128_f16_zeros/max=300",
	"Quantised/int4/Experts/hidden=1280_width=128_slots=3of3_top=1_sources=1_group=128_f16_zeros/max=16",
	"Quantised/int4/Experts/hidden=192_width=64_slots=4of12_top=3_sources=3_group=64_bf16_zeros_biases_limit/max=17",
	"Quantised/int4/Experts/hidden=192_width=64_slots=4of12_top=3_sources=3_group=64_bf16_zeros_biases_limit/max=130",
	"Quantised/int4/Experts/hidden=32_width=1440_slots=3of3_top=1_sources=1_group=32_bf16/max=16",
	"Quantised/mxfp4/Experts/hidden=2880_width=32_slots=3of3_top=2_sources=1_biases_limit/max=16",
	"Quantised/mxfp4/Experts/hidden=352_width=96_slots=4of4_top=3_sources=1_biases_limit/max=300",
	"Quantised/int4/Linear/swiglu_bf16_n=256_k=256_group=128_f16/max=33",
	"Quantised/int4/Linear/accumulate_f32_n=136_k=384_group=128_bf16_zeros_gate/max=300",
	"Quantised/mxfp4/Linear/swiglu_bf16_n=144_k=352/max=300",
}

func TestFourBitsOnOneMultiprocessor(t *testing.T) { runOnSmallCard(t, 1, fourBitCases...) }

func TestEveryW4A16TilingHasRoomForTheLargestScales(t *testing.T) {
	m := ops.Matrix{
		Tensor: ops.Tensor{DType: ops.U8, Shape: []int{256, 4096}}, Format: ops.QuantInt4, Group: 32,
		Scales: ops.Tensor{DType: ops.F16, Shape: []int{256, 256}}, Zeros: ops.Tensor{DType: ops.U8, Shape: []int{256, 256}},
	}
	for _, s := range w4a16Tilings {
		if stages, _ := s.weightRing(m, 1); stages < 2 {
			t.Errorf("%+v has room for %d stages of weights, and needs 2", s, stages)
		}
	}
}
