package cuda

import (
	"maps"

	"github.com/shunt/shunt/ops"
)

// replayLayers is the layers of one launch, whose arguments must fit in 4 KiB.
const replayLayers = 16

// takesDeltaDraft reports whether an operation goes to gated_delta_draft, which adds in another order than a chunk's kernel.
func (t target) takesDeltaDraft(op ops.GatedDeltaRule) bool {
	return op.Batch.Verifies() && op.AllDrafts != op.StateOnly && !t.deterministic
}

// gatedDeltaDraft plans the verifying of a layer, or its replay with those of the layers that follow. It returns how many it took.
func (p *planner) gatedDeltaDraft(op ops.GatedDeltaRule, rest []ops.Op) int {
	shape, sequences := p.gatedDeltaShape(op), op.Batch.Chunks.Max
	add := func(most, layers int, args any) {
		k := newKernel("gated_delta_draft", shape, constants{"kLayers": most, "kReplay": op.StateOnly, "kMostTokens": ops.MaxDraft + 1})
		p.add(launch{kernel: k, blocks: layers * op.State.Dim(1), blockRows: sequences, threads: 2 * op.State.Dim(2), args: []any{args}})
	}
	if op.AllDrafts {
		add(1, 1, newGatedDeltaArgs(op))
		return 1
	}

	args, layers := [replayLayers]gatedDeltaArgs{newGatedDeltaArgs(op)}, 1
	for ; layers < replayLayers; layers++ {
		next, ok := first[ops.GatedDeltaRule](rest[layers-1:])
		if !ok || !next.StateOnly || !p.takesDeltaDraft(next) || !sameRows(next.Batch.Chunks, op.Batch.Chunks) || !maps.Equal(p.gatedDeltaShape(next), shape) {
			break
		}
		args[layers] = newGatedDeltaArgs(next)
	}
	add(replayLayers, layers, args)
	p.add(launch{
		kernel: newKernel("gated_delta_draft_history", shape, constants{"kLayers": replayLayers}),
		blocks: layers, blockRows: sequences, threads: 512, args: []any{args},
	})
	return layers
}
