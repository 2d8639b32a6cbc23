package models

import "testing"

func TestFP8GEMMsCountAtTwiceTheRate(t *testing.T) {
	bf16 := must(Open("testdata/gpt_oss", Precision{}))
	if got, want := bf16.SharedFLOPs(), 2*float64(bf16.Parameters().Shared); got != want {
		t.Errorf("in BF16 the shared weights take %g FLOPs, want %g", got, want)
	}
	fp8 := must(Open("testdata/gpt_oss", Precision{Quantization: "fp8"}))
	a := fp8.layers[0][0].(*preNorm).block.(*attention)
	projections := float64(fp8.Layers) * float64(a.qkv.weight.values()+a.out.weight.values())
	if got, want := fp8.SharedFLOPs(), bf16.SharedFLOPs()-projections; got != want {
		t.Errorf("with attention's projections in FP8 they take %g FLOPs, want %g", got, want)
	}
}

func TestLeastAttentionFLOPs(t *testing.T) {
	const short, long, layers, heads, indexer = 8192.0, 65536, 8, 128, 64 * 128
	m := must(Open("../scripts/shapes/deepseek-v3.2-8-layers-fp8", Precision{}))
	if got, want := m.LeastAttentionFLOPs(short), layers*short*short*(heads*(192+128)+indexer); got != want {
		t.Errorf("a short prompt takes %g FLOPs, want the %g of dense attention and the indexer", got, want)
	}
	if got, want := m.LeastAttentionFLOPs(long), m.AttentionFLOPs(long); got != want {
		t.Errorf("a long prompt takes %g FLOPs, want the %g of the absorbed form", got, want)
	}
}
