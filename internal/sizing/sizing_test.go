package sizing

import (
	"cmp"
	"errors"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/shunt/shunt/engine"
	"github.com/shunt/shunt/models"
	"github.com/shunt/shunt/ops"
)

const shapes = "../../scripts/shapes/"

func h100s(cards int) Cluster {
	return Cluster{Card: Cards["h100"], Cards: cards, NodeSize: 8, Network: 50e9}
}

func size(t *testing.T, config engine.Config, cluster Cluster, load Load) *Report {
	t.Helper()
	r, err := Size(t.Context(), config, cluster, load)
	if err != nil {
		t.Fatal(err)
	}
	return r
}

func near(got, want, share float64) bool { return math.Abs(got-want) <= share*want }

// The figures are those of docs/performance.md.
func TestEstimatesAreNearTheMeasuredFigures(t *testing.T) {
	for _, c := range []struct {
		shape           string
		context         int
		decode, prefill []int
		measured        []float64
		within          float64
	}{
		{"qwen3-30b-a3b", 512, []int{1, 4, 16, 32, 128}, []int{512, 2048, 8192}, []float64{396, 658, 1127, 1704, 5458, 21000, 57600, 61000}, 0.1},
		{"qwen3-30b-a3b", 32768, []int{1, 4}, []int{32768}, []float64{251, 376, 31600}, 0.15},
		{"qwen3-30b-a3b-fp8", 512, []int{1, 128}, []int{8192}, []float64{558, 8885, 76200}, 0.15},
		{"qwen3-30b-a3b-awq", 512, []int{1, 32, 128}, nil, []float64{697, 4520, 12289}, 0.15},
		{"deepseek-v3-8-layers-fp8", 512, []int{128}, []int{8192, 32768, 65536}, []float64{6112, 68100, 35200, 21700}, 0.15},
		{"deepseek-v3.2-8-layers-fp8", 512, []int{32}, []int{8192, 65536}, []float64{2228, 60300, 33500}, 0.2},
		{"kimi-k2.5-6-layers", 512, []int{128}, []int{8192}, []float64{7336, 79100}, 0.15},
	} {
		r := size(t, engine.Config{Model: shapes + c.shape}, h100s(1), Load{Decode: c.decode, Prefill: c.prefill, PromptLen: c.context, OutputLen: 64})
		for i, want := range c.measured {
			if s := r.Steps[i]; !near(s.TokensPerSecond, want, c.within) {
				t.Errorf("%s, %s of %d x %d: %.0f tokens a second, and %.0f were measured", c.shape, s.Phase, s.Sequences, s.Context, s.TokensPerSecond, want)
			}
		}
	}

	portable := h100s(1)
	portable.Card.Hopper = false
	r := size(t, engine.Config{Model: shapes + "qwen3-30b-a3b"}, portable, Load{Decode: []int{}, Prefill: []int{8192}, PromptLen: 512, OutputLen: 64})
	if got := r.Steps[0].TokensPerSecond; !near(got, 39600, 0.1) {
		t.Errorf("the portable kernels prefill %.0f tokens a second", got)
	}
}

// Qwen3.5-35B-A3B's draft layer has 0.84 billion parameters, and two KV heads of 256 channels. Each rank also gives it a copy of the
// head in int8: 248,320 rows of 2,048 bytes, and a BF16 scale for every 32.
func TestPlanCountsADraftLayer(t *testing.T) {
	config, load := engine.Config{Model: shapes + "qwen3.5-35b-a3b"}, Load{Decode: []int{1}, PromptLen: 8, OutputLen: 8}
	without := size(t, config, h100s(2), load)
	config.DraftLayers = true
	with := size(t, config, h100s(2), load)
	added := with.Memory.Devices[0].Weights - without.Memory.Devices[0].Weights
	const whole = 1.69e9 + 248320*2048*(1+2.0/32)
	if !near(float64(with.DrafterBytes), whole, 0.01) || with.DrafterCacheBytes != 2048 || !near(float64(added), whole-0.805e9, 0.01) {
		t.Errorf("the drafter takes %d bytes, %d of them on one of two ranks, and %d for a token", with.DrafterBytes, added, with.DrafterCacheBytes)
	}
	if with.SparseLayers != 41 || with.Memory.Devices[0].CacheTokens >= without.Memory.Devices[0].CacheTokens || with.Steps[0].Seconds != without.Steps[0].Seconds {
		t.Errorf("with a drafter the plan is %+v, and without %+v", with, without)
	}
}

func TestRanksHoldEachExpertOnce(t *testing.T) {
	config := engine.Config{Model: shapes + "qwen3-30b-a3b"}
	model, err := models.Open(config.Model, models.Precision{})
	if err != nil {
		t.Fatal(err)
	}
	const cards = 12 // a node and a half, which do not divide the experts
	r := size(t, config, h100s(cards), Load{PromptLen: 1, OutputLen: 1})
	if held := slices.Sorted(slices.Values(slices.Concat(r.Placement...))); len(held) != model.Experts || len(slices.Compact(held)) != model.Experts {
		t.Errorf("the placement is %v", r.Placement)
	}
	var weights int64
	for rank, d := range r.Memory.Devices {
		weights += d.Weights
		if d.Windows <= int64(r.Memory.Exchange.WindowSize()) || d.Weights+d.Windows >= d.Fixed || d.Fixed+d.Cache > d.Free {
			t.Errorf("rank %d: %+v", rank, d)
		}
	}
	bytes := model.Bytes()
	experts := bytes.Expert * int64(model.Experts*model.SparseLayers)
	if want := experts + cards*(bytes.Total-experts); weights != want {
		t.Errorf("the ranks hold %d bytes of weights, want %d", weights, want)
	}
	var text strings.Builder
	if err := r.Print(&text); err != nil || !strings.Contains(text.String(), "\n8-11 ") || !strings.Contains(text.String(), "10 of 128") {
		t.Errorf("%v:\n%s", err, &text)
	}
}

// Whatever the group's size, the exchange keeps to its budget, and keeps three rounds in flight.
func TestExchangeMemoryAcrossNodes(t *testing.T) {
	config := engine.Config{Model: shapes + "deepseek-v3-8-layers-fp8", DomainSize: 8, MaxNumSeqs: 256}
	card := ops.Info{TotalMemory: 80 << 30, FreeMemory: 80 << 30}
	for cards, roundTokens := range map[int]int{12: 1024, 32: 512, 64: 512} { // at least
		p, err := engine.PlanCluster(config, card, cards)
		if err != nil {
			t.Fatal(err)
		}
		most := slices.MaxFunc(p.Devices, func(a, b engine.DevicePlan) int { return cmp.Compare(a.Windows, b.Windows) }).Windows
		if x := p.Exchange; most > 3<<29 || x.RoundTokens() < roundTokens || x.RoundBuffers < 3 {
			t.Errorf("%d cards take %d bytes for %d rows and %d rounds of %d", cards, most, x.LowLatencyRows, x.RoundBuffers, x.RoundTokens())
		}
	}
}

func TestFewestCards(t *testing.T) {
	load := Load{PromptLen: 512, OutputLen: 512}
	for _, c := range []struct {
		config           engine.Config
		cards, groupSize int
	}{
		{engine.Config{Model: shapes + "gpt-oss-120b"}, 1, 1},
		{engine.Config{Model: shapes + "qwen3-235b-a22b"}, 8, 2},
		{engine.Config{Model: shapes + "qwen3-235b-a22b", TensorParallelSize: 1}, 16, 1},
		{engine.Config{Model: shapes + "qwen3-235b-a22b", Precision: models.Precision{Quantization: "fp8"}}, 4, 1},
	} {
		r := size(t, c.config, h100s(0), load)
		if r.Cluster.Cards != c.cards || r.GroupSize != c.groupSize || r.Memory.Context < 32<<10 {
			t.Errorf("%+v: %d cards in groups of %d, and a context of %d", c.config, r.Cluster.Cards, r.GroupSize, r.Memory.Context)
		}
	}
}

func TestRefusals(t *testing.T) {
	qwen := engine.Config{Model: shapes + "qwen3-30b-a3b"}
	small := h100s(0)
	small.Card.Memory = 64 << 20
	for says, c := range map[string]struct {
		cluster Cluster
		load    Load
	}{
		"--max-num-seqs can be raised": {h100s(1), Load{Decode: []int{257}, PromptLen: 8, OutputLen: 8}},
		"no more sequences of 16384":   {h100s(1), Load{Decode: []int{32}, PromptLen: 8192, OutputLen: 8192}},
		"the context would be 40960":   {h100s(1), Load{PromptLen: 40960, OutputLen: 1}},
		"a prompt of 50000 tokens":     {h100s(1), Load{Prefill: []int{50000}, PromptLen: 1, OutputLen: 1}},
		"Config.RedundantExperts 8":    {h100s(136), Load{PromptLen: 1, OutputLen: 1}},
		"no group of up to 128 cards":  {small, Load{PromptLen: 1, OutputLen: 1}},
	} {
		if _, err := Size(t.Context(), qwen, c.cluster, c.load); err == nil || !strings.Contains(err.Error(), says) {
			t.Errorf("got %v, want %q", err, says)
		}
	}
	if _, err := Size(t.Context(), engine.Config{Model: shapes + "deepseek-v3"}, h100s(2), Load{}); !errors.Is(err, engine.ErrNoRoom) {
		t.Errorf("DeepSeek-V3 on two cards: %v", err)
	}
}

// The twin draws tokens' choices, and follows each row. All ranks are alike, so what rank 0's tokens cause anywhere is what
// one rank sends.
func TestRowsAgreeWithATwin(t *testing.T) {
	const cards, nodeSize, experts, topK, tokens = 32, 8, 256, 8, 20_000
	e := estimator{&Report{Cluster: h100s(cards)}, &models.Model{Shape: models.Shape{Experts: experts, TopK: topK}}}
	var out, back, forwarded Traffic
	count := func(t *Traffic, from, to int) {
		if from/nodeSize != to/nodeSize {
			t.RDMA += 1.0 / tokens
		} else if from != to {
			t.NVLink += 1.0 / tokens
		}
	}
	random := rand.New(rand.NewPCG(1, 2))
	for range tokens {
		ranks, gateways := map[int]bool{}, map[int]bool{}
		for _, expert := range random.Perm(experts)[:topK] {
			rank := expert / (experts / cards)
			ranks[rank], gateways[rank-rank%nodeSize] = true, true
			count(&back, rank, 0)
		}
		for rank := range ranks {
			count(&out, 0, rank)
			count(&forwarded, rank-rank%nodeSize, rank)
		}
		for gateway := range gateways {
			count(&forwarded, 0, gateway)
		}
	}
	gotOut, gotBack := e.lowLatencyRows()
	for name, pair := range map[string][2]Traffic{"dispatch": {gotOut, out}, "combine": {gotBack, back}, "throughput": {e.throughputRows(), forwarded}} {
		if got, want := pair[0], pair[1]; !near(got.NVLink, want.NVLink, 0.02) || !near(got.RDMA, want.RDMA, 0.02) {
			t.Errorf("%s: a token takes %+v rows, and the twin's %+v", name, got, want)
		}
	}
}

func TestAReportSaysWhatIsEstimated(t *testing.T) {
	for name, card := range Cards {
		var text strings.Builder
		cluster := Cluster{Card: card, Cards: 1, NodeSize: 8, Network: 50e9}
		err := size(t, engine.Config{Model: "../../models/testdata/qwen3_moe-modelopt-nvfp4"}, cluster, Load{PromptLen: 8, OutputLen: 8}).Print(&text)
		if err != nil || strings.Contains(text.String(), "data sheet") != (name != "h100") {
			t.Errorf("%s: %v\n%s", name, err, &text)
		}
	}
}

// By the measured figures, a card ends 5,458/64 requests a second, and reads 61,000/512 of their prompts.
func TestSplitIsNearTheMeasuredRates(t *testing.T) {
	r := size(t, engine.Config{Model: shapes + "qwen3-30b-a3b", MaxNumSeqs: 128}, h100s(1), Load{PromptLen: 512, OutputLen: 64, Split: true})
	const requests, tokenBytes = 5458.0 / 64, 48 * 2 * 4 * 128 * 2
	if !near(r.Split.PrefillPerDecode, requests*512/61000, 0.25) || !near(r.Split.BytesPerSecond, requests*512*tokenBytes, 0.25) {
		t.Errorf("%+v", r.Split)
	}
}

func TestOverlapIsCountedWhereItGains(t *testing.T) {
	steps := func(cards int, overlap engine.Overlap) []Step {
		config := engine.Config{Model: shapes + "qwen3-30b-a3b", Overlap: overlap}
		return size(t, config, h100s(cards), Load{Decode: []int{1, 32 * cards}, PromptLen: 8, OutputLen: 8}).Steps
	}
	off, auto, on := steps(16, engine.OverlapOff), steps(16, engine.OverlapAuto), steps(16, engine.OverlapOn)
	if one := on[0]; one.Hidden != 0 || one.Seconds != off[0].Seconds {
		t.Errorf("one sequence: %+v", one)
	}
	if few := auto[1]; few.Hidden != 0 || on[1].Hidden == 0 || on[1].Seconds <= few.Seconds { // they read the weights twice
		t.Errorf("a few decodes: %+v, and forced %+v", few, on[1])
	}
	prompt, whole := auto[2], off[2]
	if saved := whole.Seconds - prompt.Seconds; saved <= 0 || saved > whole.Parts["RDMA"] || !near(prompt.Traffic.RDMA, whole.Traffic.RDMA, 1e-9) {
		t.Errorf("a prompt: %+v, and whole %+v", prompt, whole)
	}
	if node := steps(8, engine.OverlapOn)[2]; node.Hidden != 0 {
		t.Errorf("within a node: %+v", node)
	}
}

// The figures are those of docs/performance.md, for 24 layers within 12 GiB.
func TestEstimatesWithAHostAreNearTheMeasuredFigures(t *testing.T) {
	config := engine.Config{Model: shapes + "qwen3-30b-a3b", Overrides: `{"num_hidden_layers": 24}`, MemoryUtilization: 0.1421}
	cluster, load := h100s(1), Load{Decode: []int{1}, Prefill: []int{8192}, PromptLen: 512, OutputLen: 64}
	if _, err := Size(t.Context(), config, cluster, load); !errors.Is(err, engine.ErrNoRoom) {
		t.Errorf("without the host's help, got %v", err)
	}
	cluster.HostHelps = true
	r := size(t, config, cluster, load)
	for i, want := range []float64{75, 16262} {
		if s := r.Steps[i]; !near(s.TokensPerSecond, want, 0.25) {
			t.Errorf("%s of %d x %d: %.0f tokens a second, and %.0f were measured", s.Phase, s.Sequences, s.Context, s.TokensPerSecond, want)
		}
	}
	var text strings.Builder
	if err := r.Print(&text); err != nil || !strings.Contains(text.String(), "34 of 128") || !strings.Contains(text.String(), "CPU holds 102 of") {
		t.Errorf("%v:\n%s", err, &text)
	}
}
