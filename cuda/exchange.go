package cuda

import (
	"cmp"
	"math"

	"github.com/shunt/shunt/ops"
)

// segmentUnits is how many units of a row a warp moves at once. See kernels/segments.cuh.
const segmentUnits = 128

// segmentLaunch returns the launch of a kernel whose warps share out the segments of some rows. A budget, unless 0, is the most
// multiprocessors that it may take: it then has no more blocks than that, each large enough to fill one.
func (p *planner) segmentLaunch(k kernel, rows, units, budget int, args ...any) launch {
	warps, most := 4, 16*p.multiprocessors
	if budget > 0 {
		warps, most = 24, budget
	}
	blocks := ceilDiv(max(rows, 1)*ceilDiv(units, segmentUnits), warps)
	return launch{kernel: k, blocks: min(blocks, most), threads: 32 * warps, args: args}
}

type healthArgs struct{ device, mailbox uint64 }

type inboxArgs struct{ rows, scales, ids, weights uint64 }

func inboxOf(b ops.Inbox) inboxArgs {
	return inboxArgs{b.Rows.Addr, b.Scales.Addr, b.IDs.Addr, b.Weights.Addr}
}

// inboxesOf lays out an array of inboxArgs.
func inboxesOf(inboxes []ops.Inbox) (all []ops.Tensor) {
	for _, b := range inboxes {
		all = append(all, b.Rows, b.Scales, b.IDs, b.Weights)
	}
	return all
}

type dispatchSendArgs struct {
	in                                               inboxArgs
	live, places, sent, firsts, factors, load, tally uint64
	first, positions                                 uint64
	skip, most, rank                                 int32
}

// dispatchSend plans a send, with the barrier after it if that can join it. It returns the rest of the list.
func (p *planner) dispatchSend(op ops.DispatchSend, list []ops.Op) []ops.Op {
	in, hidden := op.In, op.In.Rows.Dim(1)
	l := p.segmentLaunch(kernel{}, op.Rows.Max, hidden/8, op.Multiprocessors)
	const fewSegments = 8
	if op.Rows.Max*ceilDiv(hidden/8, segmentUnits) <= fewSegments { // one block can signal without counting others
		l.blocks, l.threads = 1, 32*fewSegments
	}
	closing, rest := closingBarrier(op, l.threads, list)
	barrierShape, barrierArgs := p.barrierArgs(closing)
	l.kernel = newKernel("exchange_dispatch_send", barrierShape, constants{
		"kTargets": len(op.To), "kHidden": hidden, "kTopK": in.IDs.Dim(1), "kIds": op.Places.Dim(0), "kCopies": op.Places.Dim(1),
		"kToFP8": op.To[0].Scales.Present(), "kPowerOfTwo": op.PowerOfTwo, "kPortable": p.portable, "kCompact": op.Positions.Present(),
	})
	args := dispatchSendArgs{
		inboxOf(in),
		op.Rows.Live.Addr, op.Places.Addr, op.Sent.Addr, op.Firsts.Addr, op.Factors.Addr, op.Load.Addr, op.Tally.Addr,
		op.First.Addr, op.Positions.Addr,
		int32(op.Skip), int32(op.Rows.Max), int32(op.Rank),
	}
	l.args, l.exclusive = []any{args, inboxesOf(op.To), p.health, barrierArgs, p.scratch("finished blocks", 4)}, closing.await != nil
	p.add(l)
	return rest
}

func (p *planner) forward(op ops.Forward) {
	size, unit, scales := 0, 16, 0
	if op.In.Rows.Present() {
		size, unit = rowUnits(op.In.Rows)
	}
	if op.In.Scales.Present() {
		scales = op.In.Scales.Dim(2)
	}
	k := newKernel("exchange_forward", constants{
		"kOrigins": len(op.Origins), "kMembers": len(op.To), "kCapacity": op.In.IDs.Dim(1), "kTopK": op.In.IDs.Dim(2), "kSlots": op.Slots,
		"kRowBytes": size, "kUnitBytes": unit, "kScales": scales,
	})
	p.add(p.segmentLaunch(k, len(op.Origins)*op.MaxRows, max(size/unit, 1), op.Multiprocessors,
		op.Counts, inboxOf(op.In), int32s(op.Origins), inboxesOf(op.To), op.Tally))
}

// rowUnits returns the bytes of a tensor's rows, and of the widest access that divides them.
func rowUnits(t ops.Tensor) (size, unit int) {
	size = t.Dim(-1) * t.DType.Size()
	return size, min(size&-size, 16)
}

func int32s(values []int) (narrow []int32) {
	for _, v := range values {
		narrow = append(narrow, int32(v))
	}
	return narrow
}

func (p *planner) combineSend(op ops.CombineSend) {
	hidden := op.In.Dim(-1)
	k := newKernel("exchange_combine_send", constants{
		"kSources": len(op.Out), "kCapacity": op.Choices.Dim(1), "kTopK": op.Choices.Dim(2), "kHidden": hidden,
		"kIndexed": op.Indexed, "kSum": op.Sum, "kLoneSent": op.LoneSent,
	})
	var parts []int32
	for _, out := range op.Out {
		parts = append(parts, int32(out.Dim(1)))
	}
	p.add(p.segmentLaunch(k, len(op.Out)*op.MaxRows, hidden/8, op.Multiprocessors, op.Counts, op.In, op.Choices, op.Weights, op.Out, parts))
}

func (p *planner) pack(op ops.Pack) {
	size, unit := rowUnits(op.Out)
	k := newKernel("exchange_pack", constants{
		"kSources": len(op.In), "kCapacity": op.Positions.Dim(1), "kTopK": op.Positions.Dim(2), "kRowBytes": size, "kUnitBytes": unit,
	})
	p.add(p.segmentLaunch(k, op.Counts.Len()*op.MaxRows, size/unit, op.Multiprocessors, op.Counts, op.Positions, op.In, op.Out))
}

func (p *planner) sort(op ops.Sort) {
	p.add(launch{
		kernel: newKernel("exchange_sort", constants{
			"kSources": op.Counts.Len(), "kCapacity": op.Slots.Dim(1), "kTopK": op.Slots.Dim(2), "kSlots": op.Sizes.Len(),
		}),
		blocks: min(op.Sizes.Len(), cmp.Or(op.Multiprocessors, math.MaxInt)), threads: min(32*ceilDiv(op.Counts.Len()*op.MaxRows, 32), 1024),
		args: []any{op.Counts, op.Slots, int32(op.Alignment), op.Sizes, op.Starts, op.Positions, op.Origins},
	})
}

func (p *planner) layout(op ops.Layout) {
	p.add(launch{
		kernel: newKernel("exchange_layout", constants{
			"kTopK": op.IDs.Dim(1), "kIds": op.Places.Dim(0), "kCopies": op.Places.Dim(1), "kRanks": op.PerRank.Len(), "kDomains": op.PerDomain.Len(),
		}),
		blocks: 1, threads: min(32*max(op.Rows.Max, 1), 1024),
		args: []any{op.Rows.Live, op.IDs, int32(op.Rank), op.Places, op.Domains, op.PerExpert, op.PerRank, op.PerDomain},
	})
}
