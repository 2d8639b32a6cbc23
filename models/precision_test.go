package models

import (
	"math"
	"path/filepath"
	"strings"
	"testing"

	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/internal/backendtest"
	"github.com/shunt/shunt/ops"
	"github.com/shunt/shunt/weights"
)

// A matrix that is widened gives the right logits too, so only this shows that it is not.
func TestWeightsStayPacked(t *testing.T) {
	for name, want := range map[string]string{ // the last layer's queries, output, router, gate and up, and down; the head
		"kimi_k2":                "fp8 bf16 bf16 fp8 fp8 bf16", // its output has 144 inputs
		"kimi_k25":               "bf16 bf16 bf16 int4 int4 bf16",
		"gpt_oss-mxfp4":          "bf16 bf16 bf16 mxfp4 mxfp4 bf16",
		"qwen3_next-fp8":         "fp8 fp8 bf16 fp8 fp8 bf16",
		"glm4_moe-fp8-channels":  "fp8 fp8 bf16 fp8 fp8 bf16",
		"olmoe-int4-zero-points": "bf16 int4 bf16 int4 int4 bf16",
		"qwen3_moe-awq":          "int4 int4 bf16 int4 int4 bf16",
		"qwen2_moe-gptq":         "int4 int4 bf16 int4 int4 bf16",
		"gpt_oss as fp8":         "fp8 fp8 bf16 fp8 fp8 bf16",
		"gpt_oss as int4":        "int4 int4 bf16 int4 int4 int8",
		"granitemoe as int8":     "int8 int8 bf16 int8 bf16 int8", // its experts are too narrow
	} {
		folder, conversion, _ := strings.Cut(name, " as ")
		m := must(Open(filepath.Join("testdata", folder), Precision{Quantization: conversion}))
		var linears []linear
		switch a := m.layers[m.Layers-1][0].(*preNorm).block.(type) {
		case *attention:
			linears = []linear{a.qkv, a.out}
		case *mla:
			linears = []linear{a.query, a.out}
		}
		b := m.moes[m.SparseLayers-1]
		var got []string
		for _, l := range append(linears, b.router, b.gateUp, b.down, linear{weight: m.head}) {
			got = append(got, l.weight.packing.Format.String())
		}
		weightOnly := name == "glm4_moe-fp8-channels"
		if strings.Join(got, " ") != want || m.FP8Experts != (got[3] == "fp8" && !weightOnly) {
			t.Errorf("%s is held as %v, with FP8Experts %t; want %s", name, got, m.FP8Experts, want)
		}
	}
}

// relativeError returns the root mean square of the difference between two host matrices, over that of the second.
func relativeError(got, want ops.Matrix) float64 {
	var difference, size float64
	g, w := make([]float32, want.K()), make([]float32, want.K())
	for row := range want.Rows() {
		got.Row(g, row)
		want.Row(w, row)
		for i := range w {
			difference, size = difference+float64((g[i]-w[i])*(g[i]-w[i])), size+float64(w[i]*w[i])
		}
	}
	return math.Sqrt(difference / size)
}

// The bounds are a tenth above what rounding does to normal weights.
func TestConversionKeepsEachWeight(t *testing.T) {
	bounds := map[ops.Format]float64{ops.QuantFP8: 0.03, ops.QuantInt8: 0.006, ops.QuantInt4: 0.096}
	for _, name := range []string{"granitemoe", "gpt_oss", "qwen3_next", "deepseek_v3"} {
		dir := filepath.Join("testdata", name)
		checkpoint, plain := must(weights.Open(dir)), must(Open(dir, Precision{}))
		defer checkpoint.Close()
		for _, conversion := range []string{"fp8", "int8", "int4"} {
			m := must(Open(dir, Precision{Quantization: conversion}))
			if m.Parameters() != plain.Parameters() || m.Bytes().Shared >= plain.Bytes().Shared {
				t.Errorf("%s as %s has %+v in %+v bytes, from %+v in %+v", name, conversion, m.Parameters(), m.Bytes(), plain.Parameters(), plain.Bytes())
			}
			for _, w := range m.needs.weights {
				if w.packing.Format == ops.Unquantized {
					continue
				}
				twin := *w
				twin.packing = weights.Packing{}
				got, want := w.allocate(weights.Host), twin.allocate(weights.Host)
				must(0, m.newLoader(checkpoint).load(nil, w, got, 1))
				must(0, m.newLoader(checkpoint).load(nil, &twin, want, 1))
				if e := relativeError(got, want); !(e <= bounds[got.Format]) {
					t.Errorf("%s of %s as %s is off by %.4f", w.parts[0].Module, name, conversion, e)
				}
			}
		}
	}
}

func TestFP8CacheIsHalfTheSize(t *testing.T) {
	for _, name := range []string{"qwen3-fp8-cache", "deepseek_v2-fp8-cache"} {
		dir := filepath.Join("testdata", name)
		plain, m := must(Open(dir, Precision{})), must(Open(dir, Precision{Cache: "fp8"}))
		if m.CacheBytes() == 0 || 2*m.CacheBytes() != plain.CacheBytes() || 2*m.EntryBytes(Window) != plain.EntryBytes(Window) {
			t.Errorf("%s takes %d and %d bytes for a token, which is not half", name, m.CacheBytes(), m.EntryBytes(Window)/ops.PageSize)
		}
	}
}

func TestCacheSizesAreThoseAllocated(t *testing.T) {
	for _, name := range []string{"gpt_oss", "deepseek_v3", "qwen3_next", "deepseek_v4", "minimax_m3_vl", "mixtral-gptq-zero-points"} {
		m := must(Open(filepath.Join("testdata", name), Precision{Cache: "fp8"}))
		size := func(c ShardConfig) int64 {
			var plan ops.Arena
			c.Exchanges = everyLayer(m, ep.Alone(&plan, m.Experts, 0, m.TopK, m.ExpertHidden))
			NewShard(&plan, m, c)
			return plan.Size
		}
		got := size(ShardConfig{Pages: 1, WindowPages: 1000, SequenceSlots: 1_000_000}) - size(ShardConfig{})
		if want := ops.PageSize*m.CacheBytes() + 1000*m.EntryBytes(Window) + 1_000_000*m.StateBytes(); got != want || got == 0 {
			t.Errorf("%s allocates %d bytes of cache, and states %d", name, got, want)
		}
	}
}

func TestRandomWeightsOfEachFormat(t *testing.T) {
	b := backendtest.CPU(t)
	for _, p := range []weights.Packing{
		must(weights.Conversion("fp8")), must(weights.Conversion("int8")), must(weights.Conversion("int4")),
		{Format: ops.QuantMXFP4, Band: 1, Group: 32, Scales: ops.U8}, {Format: ops.QuantMXFP8, Band: 1, Group: 32, Scales: ops.U8},
		{Format: ops.QuantNVFP4, Band: 1, Group: ops.NVFP4Group, Scales: ops.U8},
		{Format: ops.QuantInt4, Band: 1, Group: 128, Scales: ops.BF16, Zeros: true},
	} {
		const n = 256
		m, row := p.New((&ops.Arena{Backend: b}).New, n, n), make([]float32, n)
		for _, fill := range randomFills(m, 1, 0, defaultDeviation) {
			must(0, ops.Run(b, fill))
		}
		must(ops.Download[byte](b, m.Scales)) // waits
		var sum, squares float64
		for i := range n {
			m.Row(row, i)
			for _, x := range row {
				sum, squares = sum+float64(x), squares+float64(x*x)
			}
		}
		if mean, deviation := sum/n/n, math.Sqrt(squares)/n; !(math.Abs(mean) < 3e-4 && deviation > 0.019 && deviation < 0.024) {
			t.Errorf("%+v has a mean of %g and a deviation of %g", p, mean, deviation)
		}
	}
}
