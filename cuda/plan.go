package cuda

import (
	"fmt"
	"math"
	"math/bits"
	"slices"

	"github.com/shunt/shunt/ops"
)

// launch is one run of a kernel.
type launch struct {
	kernel
	blocks, blockRows int // the grid; blockRows is 0 if it has one axis
	clusterRows       int // the blocks of a column that form a cluster, if more than one
	threads           int
	// args are tensors, lists of tensors, tensor maps, and values laid out as their C++ twins.
	args []any
	// exclusive denies the next kernel a programmatic dependent launch, so that it starts only when this one has ended.
	// Either this one writes counts or weights, which kernels read before they wait (see pdlWait in kernels/base.cuh), or
	// the next one's blocks would crowd onto the multiprocessors that this one leaves first.
	exclusive bool
	// writesKV says that it stores to the cache of an ops.Attention, which the next kernel then may not read early.
	writesKV bool
	// foreign queues an extension: a transport's work, which has no kernel of ours.
	foreign func(*Backend, launch) error
	// needsGraph says that foreign may be called only once.
	needsGraph bool
}

// planner turns operations into launches. It calls no driver but to allocate scratch memory, and without a back
// end in its arena not even that, so every choice can be made and compiled on a host with no GPU.
type planner struct {
	target
	arena     ops.Arena
	scratches map[string]ops.Tensor
	health    healthArgs
	launches  []launch
	// cast is the rows that were last cast for a Linear, with the address of their count, while that cast is good.
	cast struct {
		castOf
		count uint64
	}
}

func (p *planner) plan(list []ops.Op) ([]launch, error) {
	for len(list) > 0 {
		taken, err := p.planNext(list)
		if err != nil {
			return nil, err
		}
		list = list[taken:]
	}
	for _, l := range p.launches {
		if l.blockRows > math.MaxUint16 {
			return nil, fmt.Errorf("%s needs %d rows of blocks, and a GPU launches at most %d: run fewer sequences at once", l.name, l.blockRows, math.MaxUint16)
		}
	}
	return p.launches, p.arena.Err
}

// planNext plans the first operation, with those after it that fuse, and returns how many it took.
func (p *planner) planNext(list []ops.Op) (int, error) {
	var next ops.Op
	if len(list) > 1 {
		next = list[1]
	}
	if !keepsCast(list[0], p.cast.in) {
		p.cast.castOf = castOf{}
	}
	switch op := list[0].(type) {
	case ops.Embed:
		p.embed(op)
	case ops.Random:
		p.random(op)
	case ops.Linear:
		p.linear(op)
	case ops.Attention:
		p.attention(op)
	case ops.NormRoPE:
		p.normRoPE(op)
	case ops.Indexer:
		p.indexer(op)
	case ops.SparseAttention:
		p.sparseAttention(op)
	case ops.Compress:
		p.compress(op)
	case ops.HyperConnection:
		p.hyperConnection(op, list[1:])
	case ops.MLA:
		p.mla(op)
	case ops.GatedDeltaRule:
		if p.takesDeltaDraft(op) {
			return p.gatedDeltaDraft(op, list[1:]), nil
		}
		p.gatedDelta(op)
	case ops.Convolution:
		p.convolution(op)
	case ops.StateSpaceScan:
		p.stateSpaceScan(op)
	case ops.DeltaScan:
		p.deltaScan(op)
	case ops.GatedNorm:
		p.gatedNorm(op)
	case ops.SoftplusGate:
		p.softplusGate(op)
	case ops.Blend:
		return p.blend(op, next), nil
	case ops.Inject:
		return p.inject(op, next), nil
	case ops.NGramEmbed:
		p.nGramEmbed(op)
	case ops.NGramMatch:
		p.nGramMatch(op)
	case ops.NGramAdd:
		p.nGramAdd(op)
	case ops.CopyRows:
		p.copyRows(op)
	case ops.SpreadLogits:
		p.spreadLogits(op)
	case ops.AddNorm:
		p.addNorm(op)
	case ops.Repack:
		p.repack(op)
	case ops.Borrow:
		p.borrowPick(op)
	case ops.Transfer:
		p.borrowCopy(op)
	case ops.TransferPanels:
		p.borrowPanels(op)
	case ops.CopyRun:
		p.copyRun(op)
	case ops.CountSaturated:
		p.countSaturated(op)
	case ops.Sample:
		p.sample(op)
	case ops.Resolve:
		p.resolve(op)
	case ops.Fork:
		p.fork(op)
	case ops.Accept:
		p.accept(op)
	case ops.Propose:
		p.propose(op)
	case ops.DispatchSend:
		return len(list) - len(p.dispatchSend(op, list[1:])), nil
	case ops.FillRound:
		p.fillRound(op)
	case ops.AgreeRounds:
		p.agreeRounds(op)
	case ops.Forward:
		p.forward(op)
	case ops.CombineSend:
		p.combineSend(op)
	case ops.Sort:
		p.sort(op)
	case ops.Pack:
		p.pack(op)
	case ops.Layout:
		p.layout(op)
	case ops.Reduce:
		p.reduceScatter(op)
	case ops.Gather:
		p.allGather(op)
	case ops.Join:
		p.concat(op)
	case ops.Squares:
		p.squares(op)
	case ops.Rescale:
		p.rescale(op)
	case ops.Norm:
		if linear, ok := next.(ops.Linear); ok && p.gemvNormalises(op, linear) {
			p.gemv(&op, p.linearGEMM(linear))
			return 2, nil
		}
		p.residual(barrier{}, nil, &op, list[1:])
	case ops.Combine:
		if norm, ok := next.(ops.Norm); ok && normFollows(op, norm) {
			p.residual(barrier{}, &op, &norm, list[2:])
			return 2, nil
		}
		p.residual(barrier{}, &op, nil, nil)
	case ops.Route:
		if experts, ok := next.(ops.Experts); ok && expertsFollow(op, experts) {
			if p.expertsTakeGEMV(experts) {
				return len(list) - len(p.expertGEMVs(op, experts, list[2:])), nil
			}
			p.experts(barrier{}, &op, experts)
			return 2, nil
		}
		p.route(op)
	case ops.Experts:
		p.experts(barrier{}, nil, op)
	case ops.Signal, ops.Await:
		return len(list) - len(p.afterBarrier(barrierAt(list))), nil
	case extension:
		p.extend(op)
	default:
		return 0, fmt.Errorf("the CUDA back end has no kernel for %T", op)
	}
	return 1, nil
}

// add appends a launch, unless its grid is empty.
func (p *planner) add(l launch) {
	if l.blocks > 0 {
		p.launches = append(p.launches, l)
	}
}

func distinctKernels(launches []launch) []kernel {
	var kernels []kernel
	for _, l := range launches {
		if l.foreign == nil && !slices.Contains(kernels, l.kernel) {
			kernels = append(kernels, l.kernel)
		}
	}
	return kernels
}

func ceilDiv(a, b int) int { return (a + b - 1) / b }

func ceilPow2(n int) int { return 1 << bits.Len(uint(max(n, 1)-1)) }

func floorPow2(n int) int { return 1 << (bits.Len(uint(max(n, 1))) - 1) }

// first returns the operation with which a list begins, if it has some type.
func first[T ops.Op](list []ops.Op) (op T, ok bool) {
	if len(list) > 0 {
		op, ok = list[0].(T)
	}
	return op, ok
}

// sameRows reports whether two operations count their rows alike.
func sameRows(a, b ops.Count) bool { return a.Live.Addr == b.Live.Addr && a.Max == b.Max }
