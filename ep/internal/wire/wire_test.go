package wire

import (
	"os"
	"strings"
	"testing"
	"unsafe"

	"github.com/shunt/shunt/cpu"
	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/ep/conformance"
	"github.com/shunt/shunt/ep/internal/headertest"
	"github.com/shunt/shunt/internal/ranktest"
	"github.com/shunt/shunt/ops"
)

func TestSlabKernelsCompile(t *testing.T) {
	if os.Getenv("SHUNT_NVRTC_LIBRARY") == "" {
		t.Skip("SHUNT_NVRTC_LIBRARY names no compiler")
	}
	headertest.Compile(t, slabSource, map[string]uintptr{
		"sizeof(Message)": unsafe.Sizeof(message{}), "sizeof(Slabs)": unsafe.Sizeof(slabArgs{}), "sizeof(Slab)": slabHeader,
		"kMostSegments": ep.MostSegments, "kBlockWarps": blockWarps,
	})
}

func TestWireSizeBoundsBothWires(t *testing.T) {
	for _, c := range conformance.Cases() {
		ranks := c.Config.Placement.Ranks()
		for _, size := range []int{1, 2, 3} {
			config := c.Config
			config.Domains = ep.DomainsOf(size, ranks)
			for rank := range ranks {
				d := config.DomainOf(rank)
				traffic, err := Survey(config, rank, d)
				if err != nil {
					t.Fatal(err)
				}
				bound := ep.NewExchange(&ops.Arena{}, surveyLink(config, rank, d)).WireSize()
				out, in := slabRoom(traffic.Batches)
				if need := max(out+in, NewOutbox(config, traffic).End-config.WindowSize()-traffic.Staging); need > bound || bound > 2*need+ranks<<13 {
					t.Errorf("%s in domains of %d: rank %d needs %d bytes, and the bound is %d", c.Name, size, rank, need, bound)
				}
			}
		}
	}
}

func TestSettingUpFailsOnAllRanks(t *testing.T) {
	ranktest.Run(t, ranktest.Options{Ranks: 3}, func(t *testing.T, g ep.Group) {
		b := cpu.New(cpu.Options{Threads: 1})
		defer b.Close()
		e, err := NewEnd(t.Context(), b, g)
		if err == nil || !strings.Contains(err.Error(), "rank 0: looking for a GPU: it computes on cpu") {
			t.Errorf("without a GPU: %v", err)
		}
		hosts, err := e.Hosts(t.Context(), "abb"[g.Rank:][:1])
		if err != nil {
			t.Fatal(err)
		}
		if err := e.Agree(t.Context(), conformance.StressConfig(1, 2), hosts); err != nil {
			t.Error(err)
		}
		if err := e.Agree(t.Context(), conformance.StressConfig(2, 1), hosts); err == nil || !strings.Contains(err.Error(), "ranks 0 and 1") {
			t.Errorf("with a domain across hosts: %v", err)
		}
	})
}
