package cuda

import "github.com/shunt/shunt/ops"

// draftThreads is the size of a block in the kernels of speculative decoding.
const draftThreads = 256

// verificationArgs is Verification in kernels/draft.cuh.
type verificationArgs struct {
	batchArgs
	tokenIDs, firstRows, params, seen uint64
}

func newVerification(v ops.Verification) (verificationArgs, constants) {
	return verificationArgs{newBatchArgs(v.Batch), v.Tokens.Addr, v.FirstRows.Addr, v.Params.Addr, v.Seen.Addr},
		constants{"kStride": v.Seen.Dim(1), "kParamsSize": ops.SamplingParamsSize, "kSampledSize": ops.SampledSize}
}

// resolve is exclusive, since kernels read positions and slot mappings before they wait.
func (p *planner) resolve(op ops.Resolve) {
	p.add(launch{
		kernel: newKernel("draft_resolve", constants{"kPageSize": ops.PageSize}),
		blocks: ceilDiv(op.Batch.Tokens.Max, draftThreads), threads: draftThreads, exclusive: true,
		args: []any{newBatchArgs(op.Batch), newBatchArgs(op.WindowBatch), op.Tokens, op.Last, op.Moves, op.Accepted},
	})
}

func (p *planner) fork(op ops.Fork) {
	const parts = 16 // of a row
	args, shape := newVerification(op.Verification)
	p.add(launch{kernel: newKernel("draft_fork", shape), blocks: op.Rows.Max, blockRows: parts, threads: draftThreads, args: []any{args, op.Bias}})
}

// accept is exclusive, since recurrences read the batch's drafts before they wait.
func (p *planner) accept(op ops.Accept) {
	args, shape := newVerification(op.Verification)
	p.add(launch{
		kernel: newKernel("draft_accept", shape), blocks: ceilDiv(op.Batch.Chunks.Max, draftThreads), threads: draftThreads, exclusive: true,
		args: []any{args, op.Sampled, op.Last, op.Accepted, op.Next, op.Batch.Drafts},
	})
}

// propose is exclusive, since kernels may read the rows that are picked before they wait.
func (p *planner) propose(op ops.Propose) {
	p.add(launch{
		kernel: newKernel("draft_propose", constants{"kParamsSize": ops.SamplingParamsSize}),
		blocks: ceilDiv(op.Rows.Max, draftThreads), threads: draftThreads, exclusive: true,
		args: []any{op.Rows.Live, op.Moves, op.Accepted, op.Positions, op.Pick, op.Params},
	})
}
