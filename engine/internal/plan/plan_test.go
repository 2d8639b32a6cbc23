package plan_test

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/shunt/shunt/cuda"
	"github.com/shunt/shunt/engine/internal/plan"
	"github.com/shunt/shunt/engine/internal/runner"
	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/ep/balance"
	"github.com/shunt/shunt/models"
	"github.com/shunt/shunt/ops"
)

const shapes, tiny = "../../../scripts/shapes/", "../../../models/testdata/"

func planner(t *testing.T, dir string, s plan.Settings) plan.Planner {
	t.Helper()
	model, err := models.Open(dir, models.Precision{})
	if err != nil {
		t.Fatal(err)
	}
	s.MemoryUtilization, s.Timeout, s.Log = cmp.Or(s.MemoryUtilization, 0.92), 1, slog.New(slog.DiscardHandler)
	return plan.Planner{Settings: s, Model: model, DryRun: runner.DryRun}
}

func h100s(cards int) (sites []plan.Site) {
	for i := range cards {
		sites = append(sites, plan.Site{Info: ops.Info{Device: fmt.Sprint("cuda:", i), TotalMemory: 81079 << 20, FreeMemory: 80500 << 20, Scratch: cuda.Scratch()}})
	}
	return sites
}

func cacheTokens(p *plan.Plan) int { return p.Ranks[0].Pages * ops.PageSize }

func TestDefaultSlotsLeaveRoomForPages(t *testing.T) {
	for shape, want := range map[string]struct{ least, most int }{
		"qwen3-30b-a3b": {256, 256}, "gpt-oss-120b": {256, 256}, "qwen3.5-35b-a3b": {32, 128},
	} {
		p, err := planner(t, shapes+shape, plan.Settings{}).Plan(h100s(1))
		if err != nil {
			t.Fatalf("%s: %v", shape, err)
		}
		if p.SequenceSlots < want.least || p.SequenceSlots > want.most || cacheTokens(p) < 128<<10 {
			t.Errorf("%s: %d slots, and a cache of %d tokens", shape, p.SequenceSlots, cacheTokens(p))
		}
	}
	_, err := planner(t, shapes+"qwen3.5-35b-a3b", plan.Settings{MaxNumSeqs: 256}).Plan(h100s(1))
	for _, want := range []string{"Config.MaxNumSeqs", "Precision.Quantization", "Precision.Cache"} {
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("slots that were asked for and do not fit gave %v, want %q in it", err, want)
		}
	}
}

func TestBackEndKeepsItsScratch(t *testing.T) {
	const partialSums = 8192 * 32 * 128 * 4
	p := planner(t, shapes+"qwen3-30b-a3b-fp8", plan.Settings{MaxNumSeqs: 8192, MaxModelLen: 1024, MemoryUtilization: 1})
	_, usage, err := p.Explain(h100s(1))
	if err != nil {
		t.Fatal(err)
	}
	if u := usage[0]; u.Free-u.Fixed-u.Cache < 768<<20+2*partialSums {
		t.Errorf("too little is left of %+v", u)
	}
}

// The driver gives an allocation of more than 1 MiB whole pages of 2 MiB, which here would take up to half of the reserve.
func TestDriversRoundingLeavesTheReserve(t *testing.T) {
	for shape, cards := range map[string]int{"gpt-oss-120b": 1, "qwen3-30b-a3b-awq": 1, "qwen3-235b-a22b": 8} {
		p, sites := planner(t, shapes+shape, plan.Settings{MemoryUtilization: 1}), h100s(cards)
		var last *ops.Arena // it has the pages too
		p.DryRun = func(a *ops.Arena, p *plan.Plan, part *models.Model, link ep.Link) int {
			last = a
			return runner.DryRun(a, p, part, link)
		}
		for i := range sites {
			sites[i].Scratch = ops.Scratch{}
		}
		_, usage, err := p.Explain(sites)
		if err != nil {
			t.Fatal(err)
		}
		if u := usage[0]; last.Rounding < 64<<20 || u.Free-u.Fixed-u.Cache-last.Rounding < 768<<20 {
			t.Errorf("%s: rounding takes %d bytes of what is left of %+v", shape, last.Rounding, u)
		}
	}
}

func TestNetworkKeepsItsQueuesAndGraphs(t *testing.T) {
	left := func(domains []int) int64 {
		sites := h100s(16)
		for i := range sites {
			sites[i].Domains = domains
		}
		_, usage, err := planner(t, shapes+"qwen3-30b-a3b-fp8", plan.Settings{MemoryUtilization: 1, DomainSize: 8}).Explain(sites)
		if err != nil {
			t.Fatal(err)
		}
		return usage[0].Free - usage[0].Fixed - usage[0].Cache
	}
	const queues, graphs = 48 << 20, 96 << 20 // 48 layers have 32 rounds in all their programs
	if more := left([]int{8, 8}) - left([]int{16}); more < queues+graphs-2<<20 || more > queues+graphs+2<<20 {
		t.Errorf("two nodes leave %d bytes more, and need %d", more, queues+graphs)
	}
}

func TestFP8ExpertsGetFP8Rows(t *testing.T) {
	for shape, want := range map[string]ep.Precision{"qwen3-30b-a3b": ep.BF16, "qwen3-30b-a3b-fp8": ep.FP8} {
		if p, err := planner(t, shapes+shape, plan.Settings{}).Plan(h100s(2)); err != nil {
			t.Error(err)
		} else if p.Exchange.Precision != want {
			t.Errorf("%s is dispatched as %v", shape, p.Exchange.Precision)
		}
	}
}

func TestOneGroupHoldsALongContext(t *testing.T) {
	const shape = shapes + "qwen3-235b-a22b"
	whole := planner(t, shape, plan.Settings{TensorParallelSize: 8, Rebalance: true})
	p, err := whole.Plan(h100s(8))
	if err != nil {
		t.Fatal(err)
	}
	if cacheTokens(p) < 150_000 || p.SequenceSlots != 256 || p.Context != whole.Model.MaxPositions {
		t.Errorf("%d slots, a cache of %d tokens and a context of %d", p.SequenceSlots, cacheTokens(p), p.Context)
	}

	const advice = "ranks 8 tp 2 would hold a context of 40960 tokens"
	names := plan.Names{"Backends": "ranks", "TensorParallelSize": "tp"}
	if _, err := planner(t, shape, plan.Settings{MaxModelLen: 40960, Names: names}).Plan(h100s(8)); err == nil || !strings.Contains(err.Error(), advice) {
		t.Errorf("got %v, want %q in it", err, advice)
	}
	if p, err := planner(t, shape, plan.Settings{MaxNumBatchedTokens: 256, Names: names}).Plan(h100s(8)); err != nil || p.Advice != advice {
		t.Errorf("a context that is cut gave %+v and %v", p, err)
	}
}

func TestPlanCountsTheWireOfGPUWorkers(t *testing.T) {
	settings := plan.Settings{MaxModelLen: 64, MaxNumBatchedTokens: 256, MaxNumSeqs: 2}
	// fixed is the need of two ranks that share a device, and whose transport has some domains.
	fixed := func(host bool, domainSize int, domains ...int) int64 {
		settings.DomainSize = domainSize
		s := plan.Site{Info: ops.Info{Host: host, TotalMemory: 1 << 32, FreeMemory: 1 << 32}, Domains: domains}
		_, usage, err := planner(t, tiny+"olmoe", settings).Explain([]plan.Site{s, s})
		if err != nil {
			t.Fatal(err)
		}
		return usage[0].Fixed
	}
	if gpu, cpu := fixed(false, 0, 2), fixed(true, 0, 2); gpu != cpu {
		t.Errorf("one domain has no wire, and needs %d bytes on a GPU and %d on the CPU", gpu, cpu)
	}
	model := planner(t, tiny+"olmoe", settings).Model
	outputs := int64(2 * 256 * model.TopK * model.Hidden * ops.BF16.Size())
	apart := fixed(false, 0, 1, 1)
	if wire := apart - fixed(true, 0, 1, 1); wire < outputs {
		t.Errorf("%d bytes are planned for the wires, and one combine sends %d", wire, outputs)
	}
	if divided := fixed(false, 1, 2); divided != apart {
		t.Errorf("a domain that the user divides needs %d bytes, and two domains %d", divided, apart)
	}
}

func cpus(ranks int, free int64) []plan.Site {
	return slices.Repeat([]plan.Site{{Info: ops.Info{Host: true, FreeMemory: free}}}, ranks)
}

func TestSurvivorsDoWithoutReplicasIfTheyMust(t *testing.T) {
	p := planner(t, tiny+"qwen3_moe", plan.Settings{MaxModelLen: 64, MaxNumSeqs: 2})
	frugal, usage, err := p.Explain(cpus(2, 1<<30))
	if err != nil {
		t.Fatal(err)
	}
	justEnough := cpus(2, usage[0].Fixed+usage[0].Cache)
	p.RedundantExperts, p.Rebalance = 11, true
	if _, err := p.Plan(justEnough); err == nil {
		t.Error("a first start has dropped what it was asked for")
	}
	if got, err := p.Replan(frugal, false, justEnough); err != nil || !reflect.DeepEqual(got.Experts, frugal.Experts) {
		t.Errorf("a recovery gave %+v and %v", got, err)
	}
}

func TestPlanTravelsWholeAndIsNeverChanged(t *testing.T) {
	for family, settings := range map[string]plan.Settings{
		"gpt_oss": {RedundantExperts: 2, Rebalance: true, Drafts: true}, "qwen3_next": {CPUExperts: 1}, "llama": {TensorParallelSize: 2},
	} {
		planner := planner(t, tiny+family, settings)
		p, err := planner.Plan(cpus(2, 1<<30))
		if err != nil {
			t.Fatal(err)
		}
		text, err := json.Marshal(p)
		var sent plan.Plan
		if err := errors.Join(err, json.Unmarshal(text, &sent)); err != nil {
			t.Fatal(err)
		}
		load := balance.NewLoad(planner.Model.SparseLayers, planner.Model.Experts)
		for _, counts := range load {
			counts[0], counts[1] = 1e6, 1e6
		}
		placed, err := p.PlacedFor(load)
		if err != nil || !reflect.DeepEqual(&sent, p) || family == "gpt_oss" && reflect.DeepEqual(placed, p) {
			t.Errorf("%s: %+v arrived as %+v, and was placed as %+v (%v)", family, p, sent, placed, err)
		}
	}
}

// Ranks in the same place of equal domains share one dry run. Each such twin must really allocate the same.
func TestLaterNodesRepeatTheFirst(t *testing.T) {
	const nodeSize, whole = 4, 12
	sites := h100s(whole + 2)
	for i := range sites {
		sites[i].Domains, sites[i].Node = ep.DomainsOf(nodeSize, len(sites)), fmt.Sprint(i/nodeSize)
	}
	p := planner(t, shapes+"gpt-oss-120b", plan.Settings{TensorParallelSize: 2, RedundantExperts: 12})
	measured := map[int]bool{}
	p.DryRun = func(a *ops.Arena, planned *plan.Plan, part *models.Model, link ep.Link) int {
		before := a.Size
		wire := runner.DryRun(a, planned, part, link)
		measured[link.Rank] = true
		for link.Rank += nodeSize; link.Rank < whole; link.Rank += nodeSize {
			var twin ops.Arena
			link.Windows = slices.Concat(make([]ops.Tensor, nodeSize), link.Windows[:len(sites)-nodeSize])
			if twinWire := runner.DryRun(&twin, planned, part, link); twin.Size != a.Size-before || twinWire != wire {
				t.Errorf("rank %d takes %d and %d bytes, and its twin %d and %d", link.Rank, twin.Size, twinWire, a.Size-before, wire)
			}
		}
		return wire
	}
	if _, err := p.Plan(sites); err != nil || len(measured) != nodeSize+2 {
		t.Errorf("the ranks %v were measured: %v", measured, err)
	}
}

func TestRoundTokens(t *testing.T) {
	p := plan.Plan{GroupSize: 2, Exchange: ep.Config{RoundRows: 512}}
	if got := p.RoundTokens([]int{1025, 0, 3}); !slices.Equal(got, []int{1027, 1}) {
		t.Errorf("got %v", got)
	}
}

func gpuAndCPU(card, host int64) []plan.Site {
	return []plan.Site{
		{Info: ops.Info{Device: "cuda:0", TotalMemory: card, FreeMemory: card, Scratch: cuda.Scratch()}},
		{Info: ops.Info{Device: "cpu", Host: true, TotalMemory: host, FreeMemory: host}},
	}
}

const hostMemory = 128 << 30

func TestAutoFillsTheGPU(t *testing.T) {
	for _, c := range []struct {
		shape       string
		card        int64
		least, most int // expert slots on the GPU
		borrows     bool
		sequences   int
	}{
		{"qwen3-30b-a3b", 24 << 30, 32, 40, true, 0},
		{"qwen3-30b-a3b", 24 << 30, 32, 40, true, 1},
		{"qwen3-30b-a3b", 80 << 30, 128, 128, false, 0},
		{"gpt-oss-120b", 24 << 30, 24, 36, true, 0},
		{"qwen3.5-35b-a3b", 16 << 30, 16, 32, true, 0},
	} {
		p, err := planner(t, shapes+c.shape, plan.Settings{CPUExperts: plan.AutoExperts, MaxNumSeqs: c.sequences}).Plan(gpuAndCPU(c.card, hostMemory))
		if err != nil {
			t.Fatalf("%+v: %v", c, err)
		}
		if slots := p.Ranks[0].ExpertSlots + p.Exchange.Host.StayingSlots; slots < c.least || slots > c.most || (p.Exchange.Host.SpareSlots > 0) != c.borrows || p.Context < 16<<10 ||
			p.SequenceSlots < cmp.Or(c.sequences, 16) || p.MaxNumSeqs != p.SequenceSlots {
			t.Errorf("%+v: the ranks are %+v, with %d sequences in %d slots and a context of %d", c, p.Ranks, p.MaxNumSeqs, p.SequenceSlots, p.Context)
		}
	}
}

func TestExpertsStayOnlyWhereTheHostHasMemoryToSpare(t *testing.T) {
	slots := func(host int64) (fixed, staying int) {
		p, err := planner(t, shapes+"qwen3-30b-a3b", plan.Settings{CPUExperts: plan.AutoExperts}).Plan(gpuAndCPU(24<<30, host))
		if err != nil {
			t.Fatal(err)
		}
		return p.Ranks[0].ExpertSlots, p.Exchange.Host.StayingSlots
	}
	fixed, staying := slots(hostMemory)
	if all, none := slots(48 << 30); none != 0 || staying != all/4 || fixed+staying != all {
		t.Errorf("the GPU has %d fixed and %d staying slots beside a large host, and %d and %d beside a small one", fixed, staying, all, none)
	}
}

func TestSmallGPUIsToldOfCPUExperts(t *testing.T) {
	for want, c := range map[string]struct {
		sites   []plan.Site
		experts int
	}{
		"Config.CPUExperts auto":     {gpuAndCPU(24<<30, hostMemory)[:1], 0},
		"a higher Config.CPUExperts": {gpuAndCPU(24<<30, hostMemory), 8},
		"on cuda:0 and its host":     {gpuAndCPU(24<<30, 16<<30), plan.AutoExperts},
		"does not fit on cuda:0 ():": {gpuAndCPU(4<<30, hostMemory), plan.AutoExperts},
	} {
		_, err := planner(t, shapes+"qwen3-30b-a3b", plan.Settings{CPUExperts: c.experts}).Plan(c.sites)
		if !errors.Is(err, plan.ErrNoRoom) || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestPlanPutsEachPartOnItsDevice(t *testing.T) {
	p, usage, err := planner(t, shapes+"qwen3-30b-a3b", plan.Settings{CPUExperts: 100}).Explain(gpuAndCPU(24<<30, hostMemory))
	if err != nil {
		t.Fatal(err)
	}
	const experts, embedding = 100 * 48 * 3 * 2048 * 768 * 2, 151936 * 2048 * 2
	if cpu := usage[1]; cpu.Weights != experts+embedding || cpu.Windows < 2*int64(p.Exchange.WindowSize()) {
		t.Errorf("the CPU has %+v", cpu)
	}
	for _, u := range usage {
		if rest := u.Fixed - u.Weights - u.Windows; rest < 0 || rest > 3<<28 {
			t.Errorf("%+v leaves %d bytes for buffers", u, rest)
		}
	}
}

func TestNGramsAreCountedOnceOnANode(t *testing.T) {
	p := planner(t, shapes+"qwen4-exp-16-layers", plan.Settings{MaxModelLen: 1024})
	table := p.Model.Bytes().Host
	for free, want := range map[int64]error{table: nil, table - 1: plan.ErrNoRoom} {
		gpus := h100s(4)
		gpus[3].FreeHostMemory, gpus[3].Node = free, "far"
		if _, err := p.Plan(gpus); !errors.Is(err, want) || err != nil && !strings.Contains(err.Error(), "memory of far") {
			t.Errorf("a table of %d bytes in %d gave %v, want %v", table, free, err, want)
		}
	}
	cpu := plan.Site{Info: ops.Info{Device: "cpu", Host: true, FreeMemory: 1 << 40}}
	_, usage, err := p.Explain([]plan.Site{cpu, cpu, cpu})
	if err != nil {
		t.Fatal(err)
	}
	if besides := usage[0].Fixed - usage[0].Weights; besides < table || besides >= 2*table {
		t.Errorf("three ranks take %d bytes besides their own weights, and the table %d", besides, table)
	}
}

func TestATileOfAPromptFitsBesideTheDecodes(t *testing.T) {
	sites := h100s(1)
	sites[0].PromptForms = true
	for asked, want := range map[int]int{8: 7 + ops.DeltaTile, 40: 15 + ops.DeltaTile, 64: 64} {
		p, err := planner(t, shapes+"qwen3.5-35b-a3b", plan.Settings{MaxNumBatchedTokens: asked, MaxNumSeqs: 16}).Plan(sites)
		if err != nil {
			t.Fatal(err)
		} else if p.StepTokens != want {
			t.Errorf("steps of %d tokens became %d, want %d", asked, p.StepTokens, want)
		}
	}
}
