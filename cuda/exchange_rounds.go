package cuda

import "github.com/shunt/shunt/ops"

type fillRoundArgs struct {
	live, ids, weights, places, after                    uint64
	span, counts, signalled, positions, returns, factors uint64
	rank, skip, mostTokens, quota, countRounds           int32
}

func (p *planner) fillRound(op ops.FillRound) {
	const tileTokens = 512 // as in kernels/exchange_rounds_fill.cu
	args := fillRoundArgs{
		op.Rows.Live.Addr, op.IDs.Addr, op.Weights.Addr, op.Places.Addr, op.After.Addr,
		op.Span.Addr, op.Counts.Addr, op.Signalled.Addr, op.Positions.Addr, op.Returns.Addr, op.Factors.Addr,
		int32(op.Rank), int32(op.Skip), int32(op.MostTokens), int32(op.Quota), 0,
	}
	if op.CountRounds {
		args.countRounds = 1
	}
	p.add(launch{
		kernel: newKernel("exchange_rounds_fill", constants{
			"kTopK": op.IDs.Dim(1), "kIds": op.Places.Dim(0), "kCopies": op.Places.Dim(1),
			"kInboxes": op.Counts.Len() - 1, "kCapacity": op.Capacity, "kSum": op.Sum,
		}),
		blocks: 1, threads: tileTokens, args: []any{args}, exclusive: true,
	})
}

func (p *planner) agreeRounds(op ops.AgreeRounds) {
	p.add(launch{
		kernel: newKernel("exchange_rounds_agree", constants{"kCounts": op.Counts.Len()}),
		blocks: 1, threads: 32, args: []any{op.Counts, op.Passed, op.Most}, exclusive: true,
	})
}
