package cuda

import (
	"fmt"

	"github.com/shunt/shunt/ops"
)

// LeastCapability is the compute capability, as 10 * major + minor, of the oldest cards that the kernels run on.
const LeastCapability = 80

// leastSharedMemory is the most that a block may have on consumer cards. All kernels but Hopper's own keep within it.
const leastSharedMemory = 99 << 10

// pairedSharedMemory returns the most that a block may have for two to fit a multiprocessor, where each takes 1 KB more.
func pairedSharedMemory(capability int) int {
	whole := 100 << 10
	switch {
	case capability == 80 || capability == 87:
		whole = 164 << 10
	case capability >= 90 && capability < 120:
		whole = 228 << 10
	}
	return whole/2 - 1<<10
}

// architecture is a generation of cards.
type architecture struct {
	capability int    // of its first cards
	suffix     string // of NVRTC's target: "a" allows instructions that later generations lack
	pdl        bool   // it has programmatic dependent launch
	kernels    kernelSet
}

// architectures is sorted by capability. A card belongs to the last that it reaches.
var architectures = []architecture{
	{capability: LeastCapability, kernels: portableKernels},          // Ampere and Ada
	{capability: 90, suffix: "a", pdl: true, kernels: hopperKernels}, // Hopper
	{capability: 100, pdl: true, kernels: portableKernels},           // Blackwell, which has no wgmma
}

// kernelSet holds the launchers that differ between architectures, and what the choice of tiles must know of their kernels.
type kernelSet struct {
	tiledGEMM        func(*planner, gemm)
	tiledFP8GEMM     func(*planner, gemm)
	tiledQuantGEMM   func(*planner, gemm)
	prefillAttention func(*planner, ops.Attention, constants, attentionArgs) (l launch, rotatesQueries bool)

	wideHeadRows int // of attention with heads of 512: as many as shared memory holds beside two tiles of keys

	largestCluster int // of blocks that read each other's shared memory
	carveout       int // for amongFewRows

	leastTileRows int // of a tiled GEMM
	widestTile    int // its most columns, when it has mostTileRows

	wgmma bool // it has the kernels that need wgmma or TMA, which take the usual shapes
}

var (
	// portableKernels need only mma.sync and cp.async.
	portableKernels = kernelSet{
		tiledGEMM: (*planner).gemmMMA, tiledFP8GEMM: (*planner).fp8GEMMMMA,
		tiledQuantGEMM: (*planner).quantGEMMMMA, prefillAttention: (*planner).attentionMMA,
		wideHeadRows: 32, largestCluster: 1, leastTileRows: 64, widestTile: 128,
	}
	hopperKernels = kernelSet{
		tiledGEMM: (*planner).gemmWGMMA, tiledFP8GEMM: (*planner).fp8GEMMWGMMA,
		tiledQuantGEMM: (*planner).quantGEMMWGMMA, prefillAttention: (*planner).attentionWGMMA,
		wideHeadRows: 128, largestCluster: 8, carveout: 44, leastTileRows: 8, widestTile: 256, wgmma: true,
	}
)

// target is what decides the choice of kernels, besides the operations.
type target struct {
	kernelSet
	sm              string // NVRTC's name for the card, such as "sm_90a"
	multiprocessors int
	pairedShared    int  // as pairedSharedMemory
	pdl             bool // a kernel may start while the one before it runs
	deterministic   bool
	portable        bool // kernels use only the instructions of sm_80
}

// newTarget takes a capability from LeastCapability on, and a driver's version such as 12030 for CUDA 12.3.
func newTarget(capability, multiprocessors, driverVersion int, o Options) target {
	const pdlInGraphs = 12030
	var a architecture
	for _, next := range architectures {
		if next.capability <= capability {
			a = next
		}
	}
	if o.Portable {
		a.kernels = portableKernels
	}
	return target{
		kernelSet: a.kernels, sm: fmt.Sprintf("sm_%d%s", capability, a.suffix), multiprocessors: multiprocessors,
		pdl: a.pdl && driverVersion >= pdlInGraphs, deterministic: o.Deterministic, portable: o.Portable,
		pairedShared: pairedSharedMemory(capability),
	}
}

// amongFewRows returns a kernel of those that follow each other in a step of one token, or of a few with quantised weights. They
// overlap better if all ask for the same carveout. Kernels that overlap also keep the first one's, so none that runs beside
// gemm_stream may ask: that has more weights on their way than the smaller L1 cache holds.
func (t target) amongFewRows(k kernel) kernel {
	k.carveout = t.carveout
	return k
}
