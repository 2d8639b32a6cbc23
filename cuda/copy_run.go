package cuda

import "github.com/shunt/shunt/ops"

// copyRun is exclusive where its rows may be those of a batch's description.
func (p *planner) copyRun(op ops.CopyRun) {
	const threads = 256
	var rowWords []int32
	most := 0
	for _, in := range op.In {
		words := in.At(0).Size() / 4
		rowWords, most = append(rowWords, int32(words)), max(most, op.Rows.Max*words)
	}
	p.add(launch{
		kernel: newKernel("copy_run", constants{"kTensors": len(op.In)}),
		blocks: min(ceilDiv(most, threads), 16*p.multiprocessors), blockRows: len(op.In), threads: threads,
		args: []any{op.Rows.Live, op.From, op.To, op.In, op.Out, rowWords}, exclusive: op.From.Present() || op.To.Present(),
	})
}
