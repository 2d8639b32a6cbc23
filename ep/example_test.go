package ep_test

import (
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/shunt/shunt/cpu"
	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/ep/peer"
	"github.com/shunt/shunt/ops"
)

// Two ranks hold two experts each, and each sends one token to experts 1 and 2. Here an expert returns what it is given.
// For GPUs, only the back ends change. The function must panics on an error.
func Example() {
	const hidden, topK = 8, 2
	config := ep.Config{Placement: must(ep.Spread(4, 2)), Hidden: hidden, TopK: topK, LowLatencyRows: 16, Timeout: time.Minute}
	members := []ep.Member{{Backend: cpu.New(cpu.Options{}), Config: config}, {Backend: cpu.New(cpu.Options{}), Config: config}}
	links := must(peer.Connect(members))

	var programs []ops.Program
	var sizes, outs []ops.Tensor
	for rank, m := range members {
		b := m.Backend
		defer b.Close()
		arena := &ops.Arena{Backend: b}
		h := must(ep.NewExchange(arena, links[rank]).LowLatency(0, ep.Tokens{
			Rows:    ops.Count{Live: must(ops.Upload(b, ops.I32, []int32{1}, 1)), Max: 1},
			Hidden:  must(ops.Upload(b, ops.BF16, slices.Repeat([]ops.BFloat16{ops.ToBF16(float32(10 + rank))}, hidden), 1, hidden)),
			IDs:     must(ops.Upload(b, ops.I32, []int32{1, 2}, 1, topK)),
			Weights: must(ops.Upload(b, ops.F32, []float32{0.5, 1.5}, 1, topK)),
		}))
		groups, out := h.NewGroups(arena, 1), arena.New(ops.F32, 1, hidden)
		programs = append(programs, must(b.Record(slices.Concat(
			h.SendDispatch(), h.ReceiveDispatch(), h.Sort(groups), h.Pack(groups),
			// A grouped GEMM over groups.Rows would come here.
			h.SendGrouped(groups, groups.Rows), h.ReceiveCombine(ep.Sum{Scale: 1, Out: out}),
		)...)))
		sizes, outs = append(sizes, groups.Sizes), append(outs, out)
	}

	var ranks sync.WaitGroup
	for _, p := range programs {
		ranks.Go(func() { must(0, p.Run()) })
	}
	ranks.Wait()
	for rank, m := range members {
		fmt.Printf("rank %d: its experts got %v tokens, and its own came back as %v\n",
			rank, must(ops.Download[int32](m.Backend, sizes[rank])), must(ops.Download[float32](m.Backend, outs[rank]))[0])
	}
	// Output:
	// rank 0: its experts got [0 2] tokens, and its own came back as 20
	// rank 1: its experts got [2 0] tokens, and its own came back as 22
}
