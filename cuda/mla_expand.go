package cuda

import (
	"maps"

	"github.com/shunt/shunt/ops"
)

// The expanded form of MLA, as kernels/mla_expand.cuh describes it.
const (
	expandedKeys = ops.ContextTile // in a tile
	expandedDim  = 128             // the channels of a NoPE key, and of a value
	headPanels   = 2 * expandedDim / panelK
)

var expandedTiling = attentionTiling{rows: 128, keys: expandedKeys, stages: 2, heldDim: expandedDim}

// expansion is the part of an ops.MLA that takes the expanded form.
type expansion struct {
	op     ops.MLA
	plan   uint64    // the address of an Expansion
	masks  pickMasks // if the operation has Picks
	passes int       // 0 if the program has no expanded form
}

// expands reports whether a program's chunks may take the expanded form. The two forms round differently, so in a deterministic
// one all Prompts take it, and nothing else.
func (t target) expands(op ops.MLA) bool {
	const leastTokens = 129 // a shorter chunk would save less than the further launches cost
	fits := ops.MLAHasPromptForm(op.KeyUp.Dim(1), op.KeyUp.Dim(2), op.RoPE.Dim(1), op.ValueUp.Dim(1))
	return t.wgmma && fits && (!op.Picks.Present() || t.masksPicks(op.Sparse())) && t.wantsPromptForm(op.Batch, leastTokens)
}

// planExpansion plans the choice of chunks to expand. It returns the rest of the step too, for the absorbed form.
func (p *planner) planExpansion(op ops.MLA, shape constants) (expansion, ops.Batch) {
	if !p.expands(op) {
		return expansion{}, op.Batch
	}
	// Every pass costs two launches, needed or not. There are enough for two of the longest contexts, within a limit.
	const planInts = 7
	heads, room := op.KeyUp.Dim(0), op.Scratch.Size()/(expandedKeys*panelRowBytes)
	longest := ceilDiv(min(op.RoPE.Dim(0), op.Cache.Dim(0)*ops.PageSize), expandedKeys)
	var masks pickMasks
	picked := 0
	if op.Picks.Present() {
		const maskedPerPicked = 6 // a chunk that ends later than so many times the top-k is faster absorbed
		picked = pickedKeys(op.Sparse())
		masks = p.maskPicks(op.Sparse(), maskedPerPicked*picked)
		longest = min(longest, max(ceilDiv(int(masks.context), expandedKeys), 1))
	}
	tiles, prompts := min(op.Batch.Chunks.Max, 2)*longest, uint64(0)
	if p.deterministic {
		tiles, prompts = op.Batch.PromptContexts/expandedKeys, op.Batch.Prompts.Live.Addr
	}
	fitting := max((room/tiles-1)/headPanels, 1)
	e := expansion{op, p.scratch("mla expansion", 4*(planInts+op.Batch.Chunks.Max)), masks, min(ceilDiv(heads, fitting), ops.ExpansionPasses)}
	p.add(launch{
		kernel: newKernel("mla_expand_plan", shape, constants{"kTileRows": expandedTiling.rows, "kMultiprocessors": p.multiprocessors, "kPicked": picked}),
		blocks: 1, threads: 32, args: []any{newBatchArgs(op.Batch), int32(room), int32(e.passes), masks.context, e.plan, prompts}, exclusive: true,
	})
	rest := op.Batch
	rest.Tokens.Live.Addr, rest.Chunks.Live.Addr = e.plan, e.plan+4
	return e, rest
}

// attendExpanded plans the passes. They overwrite the operation's Scratch.
func (p *planner) attendExpanded(e expansion, shape constants, args mlaArgs) {
	const stages = 14
	op := e.op
	expand := newKernel("mla_expand", shape, constants{"kStages": stages})
	expand.shared = stages*expandedDim*panelRowBytes + panelAlignment
	shape = maps.Clone(shape)
	shape["kKVHeads"] = shape["kHeads"]
	if shape["kMasked"] = op.Picks.Present(); op.Picks.Present() {
		maps.Copy(shape, maskShape(op.Sparse()))
	}
	for pass := range int32(e.passes) {
		p.add(launch{
			kernel: expand, blocks: p.multiprocessors, threads: 3 * warpgroup,
			args: []any{args, e.plan, pass, mapMatrix(op.KeyUp, panelK), mapMatrix(op.ValueUp, expandedDim)},
		})
		attend := expandedTiling.launch(newKernel("mla_expand_attention", shape, expandedTiling.shape()), expandedDim+panelK, expandedDim)
		attend.blocks, attend.args = p.multiprocessors, []any{args, e.plan, pass, op.Out, e.masks, p.ticketCounter()}
		p.add(attend)
	}
}
