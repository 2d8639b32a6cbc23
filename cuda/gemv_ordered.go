package cuda

import "github.com/shunt/shunt/ops"

// wholeCarveout is that of the deterministic kernels of a few tokens. Each takes about half of a multiprocessor's shared memory,
// so that the next can fill the other half meanwhile.
const wholeCarveout = 100

// ordersGEMV reports whether kernels/gemv_ordered.cuh gives the bits of the tiled GEMM of some weights.
func (t target) ordersGEMV(m ops.Matrix) bool { return t.wgmma && m.Format == ops.Unquantized }

// orderedGEMVBlock is newGEMVBlock for kernels/gemv_ordered.cuh. The figures were measured on an H100.
func (t target) orderedGEMVBlock(g gemm, blocks, slabs, inputRows int) gemvBlock {
	const leastWarps, warpChannels = 8, 512 // that load and normalise the input
	const residentWarps = 48                // at 40 registers a thread
	const panelBytes, otherBytes = streamColumns * panelRowBytes, 3 << 10
	const leastPanels, mostPanels = 4, 8 // of a stage: with fewer, it reads too little of a row at once
	panelsIn := func(room int) int {
		return (room - otherBytes - 2*gemvChannels(g.weight, inputRows)) / (slabs * panelBytes)
	}
	neighbours, splits := ceilDiv(blocks, t.multiprocessors), max(2, ceilDiv(max(leastWarps, g.k()/warpChannels), slabs))

	// A ring has at least two stages, and three or more where they are large enough.
	ring := min(max(panelsIn(t.pairedShared/neighbours), 2*leastPanels), panelsIn(2*t.pairedShared))
	panels := min(max(floorPow2(ring/3), leastPanels), mostPanels, floorPow2(ring/2))
	stages := min(ring/panels, ceilDiv(g.k(), panels*panelK))
	return gemvBlock{
		slabs: slabs, splits: splits, resident: min(2*neighbours, residentWarps/(slabs*splits)),
		stages: stages, panels: panels, shared: slabs * stages * panels * panelBytes, carveout: wholeCarveout,
	}
}
