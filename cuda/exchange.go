package cuda

import "github.com/shunt/shunt/ops"

func (p *planner) scatter(op ops.Scatter) {
	hidden := op.In.Dim(1)
	p.add(launch{
		kernel: newKernel("scatter", constants{
			"kRanks": len(op.ToRows), "kHidden": hidden, "kTopK": op.IDs.Dim(1), "kExperts": op.Places.Dim(0),
		}),
		blocks: op.Rows.Max, threads: rowThreads(hidden),
		args: []any{op.Rows.Live, op.In, op.IDs, op.Places, op.ToRows, op.ToSlots},
	})
}

type signalArgs struct{ round, counts uint64 }

type awaitArgs struct {
	round, flags, counts uint64
	nanoseconds          int64
	phase                int32
}

// meet plans a signal, an await, or both.
func (p *planner) meet(s *ops.Signal, a *ops.Await) {
	var flags []ops.Tensor
	var signal signalArgs
	var await awaitArgs
	if a != nil {
		flags = make([]ops.Tensor, a.Flags.Len())
		await = awaitArgs{a.Round.Addr, a.Flags.Addr, a.Counts.Addr, a.Timeout.Nanoseconds(), int32(a.Phase)}
	}
	if s != nil {
		flags, signal = s.Flags, signalArgs{s.Round.Addr, s.Counts.Addr}
	}
	p.add(launch{
		kernel: newKernel("meet", constants{
			"kRanks": len(flags), "kSignal": s != nil, "kAwait": a != nil, "kOneCount": s != nil && s.Counts.Len() == 1,
		}),
		blocks: 1, threads: len(flags), args: []any{signal, flags, await, p.health, p.mailbox}, exclusive: true,
	})
}
