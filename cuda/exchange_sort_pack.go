package cuda

import "github.com/shunt/shunt/ops"

// sortPack is a sort and the packs that follow it, of so few tokens that one launch does them and their wait.
type sortPack struct {
	sort         ops.Sort
	rows, scales ops.Pack // the latter only with FP8
}

// A launch that waits keeps to a few multiprocessors, since a peer on the same card needs the others.
const waitingBlocks, blockWarps = 4, 32

// sortPackAt returns the sortPack with which a list begins, if that follows a wait, and the rest of the list.
func sortPackAt(wait *ops.Await, list []ops.Op) (s sortPack, rest []ops.Op, ok bool) {
	const mostTokens = 32
	s.sort, ok = first[ops.Sort](list)
	if !ok || wait == nil || s.sort.Counts.Addr != wait.Counts.Addr {
		return s, list, false
	}
	nextPack := func() (ops.Pack, bool) {
		pack, ok := first[ops.Pack](rest)
		return pack, ok && pack.Positions.Addr == s.sort.Positions.Addr && pack.Counts.Addr == s.sort.Counts.Addr && pack.MaxRows == s.sort.MaxRows
	}
	rest = list[1:]
	if s.rows, ok = nextPack(); !ok || s.tokens() < 1 || s.tokens() > mostTokens || s.warps() > waitingBlocks*blockWarps {
		return s, list, false
	}
	rest = rest[1:]
	if scales, ok := nextPack(); ok && scales.Out.DType == ops.F32 {
		s.scales, rest = scales, rest[1:]
	}
	return s, rest, true
}

func (s sortPack) tokens() int { return s.sort.Counts.Len() * s.sort.MaxRows }

func (s sortPack) warps() int {
	size, unit := rowUnits(s.rows.Out)
	return s.tokens() * ceilDiv(size/unit, segmentUnits)
}

type sortPackArgs struct {
	slots, sizes, starts, positions, origins, rows, scales uint64
	alignment                                              int32
}

// sortPack writes counts, which only a combine's kernels are known not to read early.
func (p *planner) sortPack(wait *ops.Await, s sortPack, rest []ops.Op) {
	_, signals := first[ops.Signal](rest)
	_, sends := first[ops.CombineSend](rest)
	size, unit := rowUnits(s.rows.Out)
	sources, scales := make([]ops.Inbox, len(s.rows.In)), 0
	for i, rows := range s.rows.In {
		if sources[i].Rows = rows; s.scales.Out.Present() {
			sources[i].Scales, scales = s.scales.In[i], s.scales.Out.Dim(1)
		}
	}
	b, op := barrier{await: wait}, s.sort
	barrierShape, barrierArgs := p.barrierArgs(b)
	blocks := min(s.warps(), waitingBlocks)
	p.add(launch{
		kernel: newKernel("exchange_sort_pack", barrierShape, constants{
			"kSources": len(sources), "kCapacity": op.Slots.Dim(1), "kTopK": op.Slots.Dim(2), "kSlots": op.Sizes.Len(), "kRows": op.MaxRows,
			"kRowBytes": size, "kUnitBytes": unit, "kScales": scales,
		}),
		blocks: blocks, threads: 32 * max(ceilDiv(s.warps(), blocks), ceilDiv(b.threads(), 32)),
		args: []any{
			sortPackArgs{op.Slots.Addr, op.Sizes.Addr, op.Starts.Addr, op.Positions.Addr, op.Origins.Addr, s.rows.Out.Addr, s.scales.Out.Addr, int32(op.Alignment)},
			inboxesOf(sources), barrierArgs,
		},
		exclusive: !signals && !sends,
	})
}
