package reference

import (
	"math"
	"slices"
	"testing"

	"github.com/shunt/shunt/ops"
)

var (
	nan = math.NaN()
	ln2 = math.Ln2
	ln3 = math.Log(3)
)

func view[T any](dtype ops.DType, data []T, shape ...int) ops.Tensor {
	return ops.Tensor{DType: dtype, Shape: shape, Host: ops.Bytes(data)}
}

func filled(dtype ops.DType, values []float64, shape ...int) ops.Tensor {
	t := ops.Tensor{DType: dtype, Shape: shape}
	t.Host = make([]byte, t.Size())
	store(t, values)
	return t
}

func bf16(values []float64, shape ...int) ops.Tensor { return filled(ops.BF16, values, shape...) }
func f32(values []float64, shape ...int) ops.Tensor  { return filled(ops.F32, values, shape...) }
func i32(values ...int32) ops.Tensor                 { return view(ops.I32, values, len(values)) }
func count(n int32) ops.Count                        { return ops.Count{Live: i32(n), Max: int(n)} }

func run(t *testing.T, op ops.Op) {
	t.Helper()
	if err := ops.Run(New(), op); err != nil {
		t.Fatal(err)
	}
}

func expect(t *testing.T, got ops.Tensor, want ...float64) {
	t.Helper()
	near := func(a, b float64) bool { return math.Abs(a-b) <= 1e-6*math.Abs(b) }
	if values := load(got).data; !slices.EqualFunc(values, want, near) {
		t.Errorf("got %v, want %v", values, want)
	}
}

func expectInts(t *testing.T, got ops.Tensor, want ...int32) {
	t.Helper()
	if !slices.Equal(ints(got), want) {
		t.Errorf("got %v, want %v", ints(got), want)
	}
}

func TestStoreRoundsOnce(t *testing.T) {
	expect(t, bf16([]float64{1 + 0x1p-8, 1 + 0x1p-8 + 0x1p-40, 1 + 0x3p-8}, 3), 1, 1+0x1p-7, 1+0x1p-6)
}

func TestEmbed(t *testing.T) {
	out := f32([]float64{9, 9, 9, 9, 9, 9}, 3, 2)
	run(t, ops.Embed{
		Rows: count(2), Tokens: i32(0, ^1, 0), Last: i32(0, 2),
		Table: bf16([]float64{1, 2, 3, 4, 5, 6}, 3, 2), Scale: 10, Out: out,
	})
	expect(t, out, 10, 20, 50, 60, 9, 9)
}

func TestNorm(t *testing.T) {
	out := f32(nil, 1, 2)
	run(t, ops.Norm{
		Rows: count(1), In: f32([]float64{nan, nan, 1, -7}, 2, 2), Pick: i32(1),
		Weight: f32([]float64{3, 6}, 2), Eps: 11, Out: out,
	})
	expect(t, out, 0.5, -7) // the root of 25 + 11 is 6
}

func TestLinear(t *testing.T) {
	op := ops.Linear{
		Rows: count(1), In: bf16([]float64{1, 2}, 1, 2), Weight: ops.Matrix{Tensor: bf16([]float64{3, -1, 0, 2}, 2, 2)},
		Bias: f32([]float64{0, 1}, 2), Scale: 2, Out: f32(nil, 1, 2),
	}
	run(t, op)
	expect(t, op.Out, 2, 10)

	op.Mode = ops.Accumulate
	run(t, op)
	expect(t, op.Out, 4, 20)

	op.Mode, op.Out = ops.SwiGLU, f32(nil, 1, 1)
	run(t, op)
	expect(t, op.Out, 2/(1+math.Exp(-2))*10)
}

func TestAttention(t *testing.T) {
	// One key is cached at position 0 of page 1. The new token, at position 1, turns by a right angle:
	// its queries become (0, 1) and (-1, 0), and its key (0, 1).
	cache := func(first ...float64) ops.Tensor {
		c := bf16(slices.Repeat([]float64{nan}, 4*ops.PageSize), 2, 1, ops.PageSize, 2)
		store(c.At(1), first)
		return c
	}
	op := ops.Attention{
		Batch: ops.Batch{
			Tokens: count(1), Decodes: count(1), Chunks: count(0), Positions: i32(1),
			SlotMapping: i32(ops.PageSize + 1), Starts: i32(0, 1), BlockTableStarts: i32(1), BlockTables: i32(0, 1),
		},
		QKV: bf16([]float64{1, 0, 0, 1, 1, 0, 0, 8}, 1, 8), Heads: 2,
		RoPE: f32([]float64{1, 0, 0, 1}, 2, 2), Scale: float32(ln3),
		Keys: cache(-2, 0), Values: cache(4, 0), Out: f32(nil, 1, 4),
	}
	run(t, op)
	expect(t, op.Out, 1, 6, 3.6, 0.8) // odds of 1:3 and 9:1
	expect(t, op.Keys.At(1).At(0).At(1), 0, 1)
	expect(t, op.Values.At(1).At(0).At(1), 0, 8)
}

func TestAttentionIsCausal(t *testing.T) {
	op := ops.Attention{
		Batch: ops.Batch{
			Tokens: count(2), Decodes: count(0), Chunks: count(1), Positions: i32(0, 1),
			SlotMapping: i32(0, 1), Starts: i32(0, 2), BlockTableStarts: i32(0), BlockTables: i32(0),
		},
		QKV: bf16([]float64{0, 0, 1, 1, 2, 4, 0, 0, 1, 1, 6, 0}, 2, 6), Heads: 1,
		RoPE: f32([]float64{1, 0, 1, 0}, 2, 2), Scale: 1,
		Keys: bf16(nil, 1, 1, ops.PageSize, 2), Values: bf16(nil, 1, 1, ops.PageSize, 2), Out: f32(nil, 2, 2),
	}
	run(t, op)
	expect(t, op.Out, 2, 4, 4, 2)
}

func TestHeadNorms(t *testing.T) {
	op := ops.Attention{Batch: ops.Batch{Positions: i32(0)}, RoPE: f32([]float64{1, 0}, 1, 2), Keys: bf16(nil, 1, 1, 1, 2)}
	for _, c := range []struct{ weight, want []float64 }{
		{[]float64{1, 2}, []float64{1, 2, 1, -2}},
		{[]float64{5, 5, 5, 10}, []float64{1, 1, 7, -14}},
	} {
		got := normalizeAndRotate(op, matrix{4, []float64{1, 1, 7, -7}}, f32(c.weight, len(c.weight)))
		if !slices.Equal(got.data, c.want) {
			t.Errorf("weight %v: got %v, want %v", c.weight, got.data, c.want)
		}
	}
}

func TestRoute(t *testing.T) {
	op := ops.Route{
		Rows: count(2), Logits: f32([]float64{0, ln2, nan, 0, 2000, 2000, 2000, 2000}, 2, 4),
		IDs: view(ops.I32, make([]int32, 4), 2, 2), Weights: f32(nil, 2, 2),
	}
	run(t, op)
	expectInts(t, op.IDs, 1, 0, 0, 1)
	expect(t, op.Weights, 0.5, 0.25, 0.25, 0.25)

	op.Normalize = true
	run(t, op)
	expect(t, op.Weights, 2.0/3, 1.0/3, 0.5, 0.5)
}

func TestExperts(t *testing.T) {
	op := ops.Experts{
		Counts: i32(1), In: bf16([]float64{1, 2}, 1, 1, 2),
		Slots:  view(ops.I32, []int32{ops.NoExpert, 1}, 1, 1, 2),
		GateUp: ops.Matrix{Tensor: bf16([]float64{nan, nan, nan, nan, 1, 0, 0, 1}, 2, 2, 2)},
		Down:   ops.Matrix{Tensor: bf16([]float64{nan, nan, 1, -2}, 2, 2, 1)},
		Out:    []ops.Tensor{f32([]float64{9, 9, 9, 9}, 1, 2, 2)}, Touched: i32(math.MaxInt32),
	}
	run(t, op)
	expect(t, op.Out[0], 9, 9, 187.0/128, -187.0/64) // silu(1) * 2 is 187.15 / 128
	expectInts(t, op.Touched, math.MinInt32)
}

func TestCombine(t *testing.T) {
	out := f32([]float64{100, 200}, 1, 2)
	run(t, ops.Combine{
		Rows: count(1), In: bf16([]float64{4, 8, nan, nan, 2, -2}, 1, 3, 2),
		IDs: view(ops.I32, []int32{5, ops.NoExpert, 0}, 1, 3), Weights: f32([]float64{0.25, nan, 0.5}, 1, 3),
		Scale: 3, Out: out,
	})
	expect(t, out, 106, 203)
}

func TestCutoff(t *testing.T) {
	logits := []float64{0, 3 * ln2, ln2, 2 * ln2, 0} // odds of 1:8:2:4:1
	for _, c := range []struct {
		params ops.SamplingParams
		want   float64
	}{
		{ops.SamplingParams{TopP: 1}, 0},
		{ops.SamplingParams{TopP: 1, MinP: 0.2}, ln2},
		{ops.SamplingParams{TopP: 1, TopK: 2}, 2 * ln2},
		{ops.SamplingParams{TopP: 0.6}, 2 * ln2},
		{ops.SamplingParams{TopP: 0.6, TopK: 2}, 3 * ln2},
		{ops.SamplingParams{TopP: 0.9, TopK: 4}, 0}, // both last tokens stay, so three hold only 14/16
		{ops.SamplingParams{TopP: 0.001, MinP: 1}, 3 * ln2},
	} {
		if got := cutoff(c.params, logits); got != c.want {
			t.Errorf("%+v: got %v, want %v", c.params, got, c.want)
		}
	}
}

func TestSample(t *testing.T) {
	params := []ops.SamplingParams{
		{SequenceSlot: 0, Forced: -1, Top: -1, Biased: true, Penalized: true, Repetition: 2, Presence: 0.25, Frequency: 0.5},
		{SequenceSlot: 1, Forced: 0, Top: 2},
		{SequenceSlot: 2, Forced: -1},
	}
	sampled := make([]ops.Sampled, 3)
	op := ops.Sample{
		Rows: count(3), Logits: f32([]float64{4, 1, 0, 0, ln2, 0, 1, nan, 1}, 3, 3),
		Params: view(ops.U8, params, 3, ops.SamplingParamsSize), Bias: f32([]float64{0, 1, 0.875}, 3, 3),
		Seen: view(ops.I32, []int32{4, 1, 0, 0, 0, 0, 0, 0, 0}, 3, 3), Last: i32(7, 7, 7),
		Out: view(ops.U8, sampled, 3, ops.SampledSize),
	}
	run(t, op) // the first row becomes 0.75, 1, 0.875
	scored := ops.Sampled{Logprob: float32(-2 * ln2)}
	scored.TopTokens[0], scored.TopLogprobs[0], scored.TopLogprobs[1] = 1, float32(-ln2), float32(-2*ln2)
	if want := []ops.Sampled{{Token: 1}, scored, {Token: ops.Broken}}; !slices.Equal(sampled, want) {
		t.Errorf("got %v, want %v", sampled, want)
	}
	expectInts(t, op.Last, 1, 7, 0)
	expectInts(t, op.Seen.At(0), 4, 3, 0)
}

func TestSampleMasks(t *testing.T) {
	const vocab = 34
	logits := make([]float64, 3*vocab)
	logits[0], logits[2*vocab+5] = 9, 9
	params := []ops.SamplingParams{{SequenceSlot: 1, Forced: -1, Top: 1, Masked: true}, {SequenceSlot: 0, Forced: -1, Masked: true}, {SequenceSlot: 2, Forced: -1}}
	sampled := make([]ops.Sampled, 3)
	op := ops.Sample{
		Rows: count(3), Logits: f32(logits, 3, vocab), Params: view(ops.U8, params, 3, ops.SamplingParamsSize), Last: i32(7, 7, 7),
		Masks: view(ops.I32, []int32{0, 1 << 2, 0, 1 << 1, 0, 0}, 3, 2), // sequence slot 0 allows only a token past the vocabulary
		Out:   view(ops.U8, sampled, 3, ops.SampledSize),
	}
	run(t, op)
	expectInts(t, op.Last, 0, 33, 5)
	if sampled[0].TopTokens[0] != 0 || sampled[1].Token != ops.Broken {
		t.Errorf("got %v, want logprobs from before the mask, then a broken row", sampled[:2])
	}
}
