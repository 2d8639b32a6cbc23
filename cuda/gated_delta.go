package cuda

import "github.com/shunt/shunt/ops"

// gatedDeltaArgs is GatedDelta in kernels/gated_delta.cuh.
type gatedDeltaArgs struct {
	stateBatchArgs
	in, rates, conv, decayLog, decayBias, norm uint64
	history, state, scratch, out               uint64
	eps                                        float32
	prompts                                    uint64
}

const deltaPreparedBytes = 288 // of Prepared in kernels/gated_delta_tile.cuh

func newGatedDeltaArgs(op ops.GatedDeltaRule) gatedDeltaArgs {
	b := op.Batch
	return gatedDeltaArgs{
		newStateBatchArgs(b),
		op.In.Addr, op.Rates.Addr, op.Conv.Addr, op.DecayLog.Addr, op.DecayBias.Addr, op.Norm.Addr,
		op.History.Addr, op.State.Addr, op.Scratch.Addr, op.Out.Addr, op.Eps, b.Prompts.Live.Addr,
	}
}

// gatedDeltaShape returns the constants of kernels/gated_delta.cuh.
func (t target) gatedDeltaShape(op ops.GatedDeltaRule) constants {
	return constants{
		"kKeyHeads": op.KeyHeads, "kValueHeads": op.State.Dim(1), "kKeyDim": op.State.Dim(2), "kValueDim": op.State.Dim(3),
		"kTaps": op.Conv.Dim(0), "kDecodesToo": t.deterministic, "kLongChunk": 0, "kSigmoidGate": op.SigmoidGate,
	}
}

// gatedDelta plans the gated delta rule: the convolution, then one kernel for decodes and up to four for chunks.
func (p *planner) gatedDelta(op ops.GatedDeltaRule) {
	b, heads, valueDim := op.Batch, op.State.Dim(1), op.State.Dim(3)
	args, shape := []any{newGatedDeltaArgs(op)}, p.gatedDeltaShape(op)
	chunked := p.takesDeltaTiles(op)
	if chunked {
		shape["kLongChunk"] = ops.DeltaTile
	}

	p.convolution(op.Convolution())

	// The kernels add in different orders, so deterministic decodes take the one for chunks.
	chunks := b.Chunks.Max
	if p.deterministic {
		chunks = mostSequences(b)
	} else if b.Decodes.Max > 0 {
		p.add(launch{kernel: newKernel("gated_delta_decode", shape), blocks: heads, blockRows: b.Decodes.Max, threads: 2 * op.State.Dim(2), args: args})
	}
	if chunks == 0 {
		return
	}
	const warps, long = 8, 128
	p.gatedDeltaScan(chunks*heads, valueDim, !chunked && !b.Verifies() && b.Tokens.Max >= long, shape, args)
	if chunked {
		p.gatedDeltaTiles(b, heads, shape, args)
	}
	if op.StateOnly {
		return
	}
	p.add(launch{kernel: newKernel("gated_delta_norm", shape, constants{"kWarps": warps}), blocks: b.Tokens.Max, threads: 32 * warps, args: args})
}

// gatedDeltaScan plans the form that goes token after token, for some heads of all sequences. Chunks that may be long get
// blocks that fill a multiprocessor: the card would put small ones side by side, at half the speed, while others stand idle.
func (p *planner) gatedDeltaScan(heads, valueDim int, long bool, shape constants, args []any) {
	const columns, teamThreads, teamBytes = 32, 128, 31 << 10
	teams, resident := 1, 4
	switch {
	case long && p.wgmma:
		teams, resident = 4, 1
	case long:
		teams, resident = 3, 1 // as many as the smallest card has shared memory for
	}
	k := newKernel("gated_delta_scan", shape, constants{"kTeams": teams, "kResident": resident})
	k.shared = teams * teamBytes
	p.add(launch{kernel: k, blocks: min(heads*ceilDiv(valueDim, columns), resident*p.multiprocessors), threads: teams * teamThreads, args: args})
}

// takesDeltaTiles says whether a program has the chunked form. Chunks of a tile or more take it, or in a deterministic one all
// Prompts and nothing else.
func (p *planner) takesDeltaTiles(op ops.GatedDeltaRule) bool {
	heads, keyDim, channels := op.State.Dim(1), op.State.Dim(2), op.Conv.Dim(1)
	fits := ops.DeltaHasPromptForm(keyDim) && heads*deltaPreparedBytes <= channels*ops.BF16.Size()
	return fits && p.wgmma && p.wantsPromptForm(op.Batch, ops.DeltaTile)
}

// gatedDeltaTiles plans the chunked form.
func (p *planner) gatedDeltaTiles(b ops.Batch, heads int, shape constants, args []any) {
	const warps, stages, stageBytes = 4, 6, 28 << 10
	p.add(launch{
		kernel: newKernel("gated_delta_prepare", shape, constants{"kWarps": warps}),
		blocks: b.Tokens.Max/ops.DeltaTile + 2*b.Chunks.Max, blockRows: ceilDiv(heads, warps), threads: 32 * warps, args: args,
	})
	k := newKernel("gated_delta_wgmma", shape)
	k.shared = stages*stageBytes + panelAlignment
	p.add(launch{kernel: k, blocks: p.multiprocessors, threads: 2 * warpgroup, args: args})
}
