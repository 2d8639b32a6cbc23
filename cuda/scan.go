package cuda

import "github.com/shunt/shunt/ops"

// scanArgs is Scan in kernels/scan.cuh.
type scanArgs struct {
	stateBatchArgs
	in, steps, state, out uint64
}

const (
	scanWarps = 4 // of a block
	// The chunked form takes tiles of so many tokens, and blocks of so many columns of a state. See kernels/scan_tiles.cuh.
	scanTile, scanTileColumns = 16, 64
)

// scanPlan is what the kernels of one scan have in common.
type scanPlan struct {
	batch   ops.Batch
	shape   constants
	args    scanArgs
	columns int  // of all heads
	tiled   bool // long chunks take the chunked form
}

// newScan leaves the chunked form out of deterministic programs, since its sums depend on where a tile begins.
func (p *planner) newScan(b ops.Batch, in, steps, state, out ops.Tensor) scanPlan {
	const longChunk = 2 * scanTile
	s := scanPlan{
		batch: b, args: scanArgs{newStateBatchArgs(b), in.Addr, steps.Addr, state.Addr, out.Addr}, columns: out.Dim(1),
		shape: constants{"kHeads": state.Dim(1), "kKeyDim": state.Dim(2), "kValueDim": state.Dim(3), "kWarps": scanWarps, "kLongChunk": 0},
		tiled: state.Dim(3)%scanTileColumns == 0 && !p.deterministic && b.Chunks.Max > 0 && !b.Verifies() && b.Tokens.Max >= longChunk,
	}
	if s.tiled {
		s.shape["kLongChunk"] = longChunk
	}
	return s
}

// spreadNext precedes the kernel that takes long chunks. With a programmatic dependent launch, its few blocks would crowd onto
// the first multiprocessors to come free.
func (p *planner) spreadNext(b ops.Batch) {
	const long = 128
	if b.Chunks.Max > 0 && b.Tokens.Max >= long && len(p.launches) > 0 {
		p.launches[len(p.launches)-1].exclusive = true
	}
}

// scanTokens plans a kernel that is built on kernels/scan.cuh.
func (p *planner) scanTokens(s scanPlan, k kernel, args ...any) {
	const warpColumns = 16
	if !s.tiled {
		p.spreadNext(s.batch)
	}
	p.add(launch{
		kernel: k, blocks: ceilDiv(s.columns, scanWarps*warpColumns), blockRows: mostSequences(s.batch), threads: 32 * scanWarps,
		args: append([]any{s.args}, args...),
	})
}

// scanTiles plans one that is built on kernels/scan_tiles.cuh.
func (p *planner) scanTiles(s scanPlan, k kernel, warps, sharedBytes int, args ...any) {
	const mostRows = 16 // they fill the card, and more would mostly find no chunk
	p.spreadNext(s.batch)
	k.shared = sharedBytes
	p.add(launch{
		kernel: k, blocks: s.columns / scanTileColumns, blockRows: min(s.batch.Chunks.Max, mostRows), threads: 32 * warps,
		args: append([]any{s.args}, args...),
	})
}

func (p *planner) stateSpaceScan(op ops.StateSpaceScan) {
	const sharedBytes = 39 << 10
	s := p.newScan(op.Batch, op.In, op.Steps, op.State, op.Out)
	s.shape["kGroups"] = op.Groups
	p.scanTokens(s, newKernel("scan_state_space", s.shape), op.DecayLog, op.Skip)
	if s.tiled {
		p.scanTiles(s, newKernel("scan_state_space_tiles", s.shape, constants{"kSharedBytes": sharedBytes}), scanWarps, sharedBytes, op.DecayLog, op.Skip)
	}
}

func (p *planner) deltaScan(op ops.DeltaScan) {
	const sharedBytes = 84 << 10
	b, s := op.Batch, p.newScan(op.Batch, op.In, op.Steps, op.State, op.Out)
	p.add(launch{
		kernel: newKernel("scan_decay", constants{"kHeads": op.State.Dim(1), "kKeyDim": op.State.Dim(2), "kFloor": op.DecayFloor != 0}),
		blocks: b.Tokens.Max, threads: rowThreads(op.Steps.Dim(1)), args: []any{b.Tokens.Live, op.DecayLog, op.DecayFloor, op.Steps},
	})
	p.scanTokens(s, newKernel("scan_delta", s.shape), op.Rates)
	if !s.tiled {
		return
	}
	p.add(launch{
		kernel: newKernel("scan_delta_prepare", s.shape), blocks: b.Tokens.Max/scanTile + 2*b.Chunks.Max, blockRows: ceilDiv(op.State.Dim(1), scanWarps),
		threads: 32 * scanWarps, args: []any{s.args, op.Rates},
	})
	own := constants{"kSharedBytes": sharedBytes, "kWgmma": p.wgmma && op.State.Dim(2) == 2*panelK}
	p.scanTiles(s, newKernel("scan_delta_tiles", s.shape, own), 2*scanWarps, sharedBytes)
}

func (p *planner) gatedNorm(op ops.GatedNorm) {
	const warps = 4
	width, gatesWidth := op.In.Dim(1), 0
	if op.Gates.Present() {
		gatesWidth = op.Gates.Dim(1)
	}
	p.add(launch{
		kernel: newKernel("scan_norm", constants{
			"kWidth": width, "kRun": op.Run, "kWeights": op.Weight.Len(), "kGatesWidth": gatesWidth, "kGateFirst": op.GateFirst, "kWarps": warps,
		}),
		blocks: ceilDiv(op.Rows.Max*(width/op.Run), warps), threads: 32 * warps,
		args: []any{op.Rows.Live, op.In, op.Gates, op.Weight, op.Eps, op.Out},
	})
}
