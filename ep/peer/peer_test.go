package peer_test

import (
	"strings"
	"testing"

	"github.com/shunt/shunt/cuda"
	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/ep/conformance"
	"github.com/shunt/shunt/ep/peer"
	"github.com/shunt/shunt/internal/backendtest"
	"github.com/shunt/shunt/internal/ranktest"
)

func TestSharedMemory(t *testing.T) {
	ranktest.Conformance(t, ranktest.Options{Ranks: 8}, ranktest.Suite{Backend: backendtest.CPU, Open: peer.Open})
}

func TestCUDAIPC(t *testing.T) {
	ranktest.Conformance(t, ranktest.Options{Ranks: 4}, ranktest.Suite{Backend: backendtest.GPU(t, cuda.Options{}), Open: peer.Open})
}

// Processes take turns on a card, so a long stress test needs the fewest.
func TestCUDAIPCPair(t *testing.T) {
	ranktest.Conformance(t, ranktest.Options{Ranks: 2}, ranktest.Suite{Backend: backendtest.GPU(t, cuda.Options{}), Open: peer.Open, Select: ranktest.Named()})
}

func TestAllRanksNameADisagreement(t *testing.T) {
	ranktest.Run(t, ranktest.Options{Ranks: 2}, func(t *testing.T, g ep.Group) {
		transport, err := peer.Open(t.Context(), backendtest.CPU(t), g)
		if err != nil {
			t.Fatal(err)
		}
		defer transport.Close()
		c := conformance.StressConfig(2)
		c.TopK += g.Rank
		if _, err := transport.Connect(t.Context(), c); err == nil || !strings.Contains(err.Error(), "TopK: rank 0 has 4, and rank 1 has 5") {
			t.Errorf("got %v", err)
		}
	})
}
