package ep

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/shunt/shunt/ops"
)

// TeamConfig divides a group into teams, which the engine calls attention groups: runs of ranks in one domain that split
// attention and the dense layers, and so work on the same tokens. With a Size below 2 there are none.
type TeamConfig struct {
	Size int
	Rows int // the most tokens of a team
	// Hidden, unless 0, is the channels of a team's tokens, where those are not the ones that Config.Hidden has for experts.
	Hidden int
	// JoinRows and JoinWidth bound one rank's part of a Join.
	JoinRows, JoinWidth int
}

// MaxTeamSize is the most ranks in a team.
const MaxTeamSize = 128

func (c Config) checkTeams() error {
	t, domains := c.Teams, Refine(c.Domains, []int{c.Placement.Ranks()})
	switch {
	case t.Size < 0 || t.Size > MaxTeamSize:
		return fmt.Errorf("a team has %d ranks, and may have up to %d", t.Size, MaxTeamSize)
	case t.Size < 2:
	case slices.ContainsFunc(domains, func(size int) bool { return size%t.Size != 0 }):
		return fmt.Errorf("teams of %d ranks do not divide domains of %v", t.Size, domains)
	case t.Hidden < 0 || t.Hidden > maxHidden || t.Hidden%8 != 0:
		return fmt.Errorf("a team's hidden size is %d, and must be a multiple of 8, up to %d", t.Hidden, maxHidden)
	case t.Rows < 1 || t.Rows > maxChoices || min(t.JoinRows, t.JoinWidth) < 0 || max(t.JoinRows, t.JoinWidth) > maxChoices:
		return fmt.Errorf("a team has %d rows and joins %d of %d, and each may be up to %d", t.Rows, t.JoinRows, t.JoinWidth, maxChoices)
	}
	return nil
}

// The kinds of barrier. Each has its own flags, and its own part of a window, which the owner writes before it signals and
// the team reads afterwards.
const (
	reducing = iota
	gathering
	norming
	joining
	barrierKinds
)

// board is the end of a window, which is its team's.
type board struct {
	flags ops.Tensor // U64 [barrierKinds, size]
	parts [barrierKinds]ops.Tensor
}

// layBoard also returns the size of the whole window.
func (c Config) layBoard(memory ops.Tensor) (board, int) {
	t, w := c.Teams, carver{memory: memory}
	_, w.used = c.layout(memory)
	if t.Size < 2 {
		return board{}, w.used
	}
	b := board{w.next(ops.U64, barrierKinds, t.Size), [...]ops.Tensor{
		reducing:  w.next(ops.F32, t.Rows, cmp.Or(t.Hidden, c.Hidden)),
		gathering: w.next(ops.BF16, ops.Share(t.Rows, 0, t.Size), cmp.Or(t.Hidden, c.Hidden)),
		norming:   w.next(ops.F32, t.Rows, 2),
		joining:   w.next(ops.F32, t.JoinRows*t.JoinWidth),
	}}
	return b, w.used
}

// Team is one rank's side of its team. Each token has an owner, as ops.Share says, which keeps its residual stream and
// dispatches it. The others see it only between a Gather and the next Reduce.
//
// The methods return operations. All of a team's ranks run the same ones in the same order, with the same counts, and never
// one method's twice in a row: that is what keeps a writer from a reader. Begin counts as a Gather and then a Reduce.
type Team struct {
	// Partial is F32 [Rows, hidden]: this rank's part of a sum, for all tokens. Own is BF16 [share, hidden]: the tokens that
	// it owns. Both lie in its window. Each may be written once the next barrier after its last use is over.
	Partial, Own ops.Tensor

	rank, size, joinRows int
	barriers             [barrierKinds]barrier
	dealt                ops.Tensor
}

type barrier struct {
	signal ops.Signal
	await  ops.Await
	parts  []ops.Tensor // of each rank
}

// NewTeam allocates a rank's own state, for a link whose Config.Teams.Size is 2 or more. Its errors go to the arena.
func NewTeam(a *ops.Arena, link Link) *Team {
	c := link.Config
	size := c.Teams.Size
	t := &Team{rank: link.Rank % size, size: size, joinRows: c.Teams.JoinRows, dealt: a.New(ops.I32, 1)}
	peers, timeout := Domain{First: link.Rank - t.rank, Size: size}.Ranks(), c.Timeout
	if size < c.Placement.Ranks() {
		timeout /= 2 // as at a gateway: other teams wait for this one, and cannot know which of its ranks is late
	}
	var boards []board
	for _, peer := range peers {
		window := link.Windows[peer]
		if !window.Present() {
			window, a.Err = unmapped, cmp.Or(a.Err, fmt.Errorf("rank %d cannot address the window of rank %d, which is of its team", link.Rank, peer))
		}
		peerBoard, _ := c.layBoard(window)
		boards = append(boards, peerBoard)
	}
	own := boards[t.rank]
	for kind := range t.barriers {
		b, round := &t.barriers[kind], a.New(ops.I32, 1)
		b.signal = ops.Signal{Round: round, Rank: link.Rank}
		b.await = ops.Await{
			Phase: ops.PhaseReduction, Round: round, Flags: own.flags.At(kind), Peers: peers, Watch: own.flags,
			Timeout: timeout, Counts: a.New(ops.I32, size),
		}
		for _, peerBoard := range boards {
			b.signal.Flags, b.parts = append(b.signal.Flags, entry(peerBoard.flags.At(kind), t.rank)), append(b.parts, peerBoard.parts[kind])
		}
	}
	t.Partial, t.Own = own.parts[reducing], own.parts[gathering]
	return t
}

// Half returns the same team with only the lower or the upper rows of Own, so that each half of a step keeps its tokens there while
// the other runs. The calls of both count as those of one team.
func (t *Team) Half(index int) *Team {
	half, rows := *t, t.Own.Dim(0)/2
	owns := slices.Clone(t.barriers[gathering].parts)
	for rank, own := range owns {
		owns[rank] = own.Slice(index*rows, (index+1)*rows)
	}
	half.barriers[gathering].parts, half.Own = owns, owns[t.rank]
	return &half
}

// signalAndWait passes a barrier with the team. The count that it returns is the given one, or zero once a wait has failed.
func (t *Team) signalAndWait(kind int, rows ops.Count) ([]ops.Op, ops.Count, []ops.Tensor) {
	b := t.barriers[kind]
	b.signal.Counts = rows.Live
	return []ops.Op{b.signal, b.await}, ops.Count{Live: entry(b.await.Counts, t.rank), Max: rows.Max}, b.parts
}

// Begin deals new tokens to their owners. It is a Reduce of what an operation writes to Partial, whose sums replace out.
func (t *Team) Begin(rows ops.Count, write ops.Op, out ops.Tensor) []ops.Op {
	free, _, _ := t.signalAndWait(gathering, rows)
	list, arrived, parts := t.signalAndWait(reducing, rows)
	return slices.Concat(free, []ops.Op{write}, list, []ops.Op{ops.Reduce{Rows: arrived, Parts: parts, Rank: t.rank, Out: out, ShareSize: t.dealt}})
}

// Owned counts this rank's share of the tokens of the last Begin, which were no more than most. Its Max is the same on all ranks.
func (t *Team) Owned(most int) ops.Count {
	return ops.Count{Live: t.dealt, Max: ops.Share(most, 0, t.size)}
}

// Reduce is a reduce-scatter: it adds up every rank's Partial, and adds the sums of this rank's tokens to out, which is F32 [share, hidden].
func (t *Team) Reduce(rows ops.Count, out ops.Tensor) []ops.Op {
	list, arrived, parts := t.signalAndWait(reducing, rows)
	return append(list, ops.Reduce{Rows: arrived, Parts: parts, Rank: t.rank, Out: out})
}

// Gather is an all-gather: it copies tokens from every rank's Own, as ops.Gather does.
func (t *Team) Gather(rows ops.Count, pick, out ops.Tensor) []ops.Op {
	list, arrived, parts := t.signalAndWait(gathering, rows)
	return append(list, ops.Gather{Rows: arrived, Parts: parts, Pick: pick, Out: out})
}

// Release takes the place of a Reduce that has nothing to add up. After it, Own may be written again.
func (t *Team) Release(rows ops.Count) []ops.Op {
	list, _, _ := t.signalAndWait(reducing, rows)
	return list
}

// Normalize runs the two halves of a norm over the heads of all ranks. It supplies what passes between them, and the second's Rows.
func (t *Team) Normalize(first ops.Squares, second ops.Rescale) []ops.Op {
	list, arrived, parts := t.signalAndWait(norming, first.Rows)
	first.Out, second.Rows, second.Parts = parts[t.rank], arrived, parts
	return slices.Concat([]ops.Op{first}, list, []ops.Op{second})
}

// Join runs a GEMM whose outputs are divided among the ranks, by the given widths, and fills its F32 Out with all of them.
func (t *Team) Join(gemm ops.Linear, widths []int) []ops.Op {
	list, arrived, parts := t.signalAndWait(joining, gemm.Rows)
	join := ops.Join{Rows: arrived, Out: gemm.Out}
	for rank, part := range parts {
		join.Parts = append(join.Parts, part.View(0, ops.F32, t.joinRows, widths[rank]))
	}
	gemm.Out = join.Parts[t.rank]
	return slices.Concat([]ops.Op{gemm}, list, []ops.Op{join})
}
