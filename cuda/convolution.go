package cuda

import "github.com/shunt/shunt/ops"

func (p *planner) convolution(op ops.Convolution) {
	const threads = 128
	b, channels := op.Batch, op.Weight.Dim(1)
	run, runs := 1, b.Decodes.Max
	if b.Chunks.Max > 0 {
		run = max(8, op.History.Dim(1)) // no fewer tokens than a history holds
		runs = b.Tokens.Max/run + mostSequences(b)
	}
	p.add(launch{
		kernel: newKernel("convolution", constants{
			"kChannels": channels, "kInWidth": op.In.Dim(1), "kTaps": op.Weight.Dim(0), "kDilation": op.Dilation(),
			"kBias": op.Bias.Present(), "kThreads": threads, "kRun": run,
		}),
		blocks: runs, blockRows: ceilDiv(channels, 8*threads), threads: threads,
		args: []any{newStateBatchArgs(b), op.In, op.Weight, op.Bias, op.History, op.Out},
	})
}
