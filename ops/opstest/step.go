package opstest

import (
	"fmt"

	"github.com/shunt/shunt/ops"
)

// sequence is one sequence's part in a step.
type sequence struct {
	cached, tokens  int // the positions already in the cache, and those that the step brings
	pages           []int32
	seqSlot, drafts int

	snapshotPosition, snapshotSlot int
}

func (s sequence) slot(position int) int {
	return int(s.pages[position/ops.PageSize])*ops.PageSize + position%ops.PageSize
}

// step lists sequences, of which the first are decodes.
type step struct {
	decodes   int
	sequences []sequence
}

func (s step) tokens() (n int) {
	for _, q := range s.sequences {
		n += q.tokens
	}
	return n
}

func (s step) String() string {
	text := fmt.Sprintf("%d decodes, %d chunks (cached+new:", s.decodes, len(s.sequences)-s.decodes)
	for i, q := range s.sequences {
		if i < 3 || i >= s.decodes && i < s.decodes+4 {
			text += fmt.Sprintf(" %d+%d", q.cached, q.tokens) + when(q.drafts > 0, fmt.Sprint("-", q.drafts)) +
				when(q.snapshotPosition > 0, fmt.Sprint("@", q.snapshotPosition))
		} else if i == 3 || i == s.decodes+4 {
			text += " …"
		}
	}
	return text + ")"
}

// batch returns one with no block tables.
func (r *rig) batch(tokens ops.Count, rows int, decodeOnly bool) ops.Batch {
	chunks := tokens.Max
	if decodeOnly {
		chunks = 0
	}
	return ops.Batch{
		Tokens: tokens, Decodes: r.count(tokens.Max), Chunks: r.count(chunks),
		Positions: r.alloc("Positions", ops.I32, rows), Starts: r.alloc("Starts", ops.I32, rows+1),
	}
}

func (r *rig) pagedBatch(tokens ops.Count, rows int, decodeOnly bool) ops.Batch {
	b := r.batch(tokens, rows, decodeOnly)
	b.SlotMapping, b.BlockTableStarts = r.alloc("SlotMapping", ops.I32, rows), r.alloc("BlockTableStarts", ops.I32, rows)
	b.BlockTables = r.alloc("BlockTables", ops.I32, cachePages(tokens.Max)+rows)
	return b
}

func cachePages(tokens int) int {
	return (cacheTokens + tokens*(shortContext+ops.PageSize)) / ops.PageSize
}

// oldestSeen returns the first position that a token attends to.
func oldestSeen(position, window int) int {
	if window == 0 {
		return 0
	}
	return max(0, position+1-window)
}

// freedPages returns how many pages lie wholly before a token's window.
func freedPages(position, window int) int { return oldestSeen(position, window) / ops.PageSize }

// placePages fills the cache with NaN, and gives each sequence shuffled pages.
func (r *rig) placePages(op ops.Attention, sequences []sequence) {
	poison(op.Keys, op.Values)
	free := r.Perm(op.Keys.Dim(0) - 1)
	for i := range sequences {
		s := &sequences[i]
		s.pages = make([]int32, (s.cached+s.tokens+ops.PageSize-1)/ops.PageSize)
		for j := range s.pages {
			s.pages[j], free = int32(free[0]+min(free[0], 1)), free[1:]
		}
	}
}

// cacheRow returns one head's key or value in a cache slot.
func cacheRow(cache ops.Tensor, slot, head int) ops.Tensor {
	dim := cache.Dim(3)
	at := (slot/ops.PageSize*cache.Dim(1)+head)*ops.PageSize + slot%ops.PageSize
	return cache.View(at*dim*cache.DType.Size(), cache.DType, dim)
}

// fillHistory writes a sequence's cached positions with noise from a seed.
func fillHistory(op ops.Attention, s sequence, seed uint64) {
	var n uint64
	for position := freedPages(s.cached, op.Window) * ops.PageSize; position < s.cached; position++ {
		for h := range op.KVHeads() {
			for _, cache := range []ops.Tensor{op.Keys, op.Values} {
				fill(cacheRow(cache, s.slot(position), h), func(int) float64 { n++; return float64(ops.Noise(seed, n)) })
			}
		}
	}
}

// describe writes a step into a batch. Of the pages before a window, every second sequence has no entries, and the
// others have the spare page's.
func describe(b ops.Batch, s step, window int) {
	blank(b.Positions, b.SlotMapping, b.Starts, b.BlockTableStarts, b.BlockTables, b.SequenceSlots, b.Drafts, b.TokenTableStarts)
	blank(b.SnapshotPositions, b.SnapshotSlots)
	put := func(t ops.Tensor, i, v int) {
		if t.Present() {
			ints(t)[i] = int32(v)
		}
	}
	token, page := 0, 0
	for i, q := range s.sequences {
		put(b.Starts, i, token)
		put(b.SequenceSlots, i, q.seqSlot)
		put(b.Drafts, i, q.drafts)
		put(b.SnapshotPositions, i, q.snapshotPosition)
		put(b.SnapshotSlots, i, q.snapshotSlot)
		for j := range q.tokens {
			put(b.Positions, token+j, q.cached+j)
		}
		if b.BlockTables.Present() {
			freed := freedPages(q.cached, window)
			page += freed * (i % 2)
			put(b.BlockTableStarts, i, page-freed)
			for j := range q.tokens {
				put(b.TokenTableStarts, token+j, page-freed)
			}
			page += copy(ints(b.BlockTables)[page:], q.pages[freed:]) + i%2
			for j := range q.tokens {
				put(b.SlotMapping, token+j, q.slot(q.cached+j))
			}
		}
		token += q.tokens
	}
	ints(b.Starts)[len(s.sequences)] = int32(token)
	setLive(b.Tokens, token)
	setLive(b.Decodes, s.decodes)
	setLive(b.Chunks, len(s.sequences)-s.decodes)
}

// plan returns a step of some tokens: decodes, then chunks. The first sequence's context has the given
// length, the next ones' end around the edges of pages and blocks, and the others' are short.
func (r *rig) plan(tokens, decodes, context int) step {
	s := step{decodes: decodes}
	edges := []int{511, 0, 256, 15, 16, 127, 64}
	for left := tokens; left > 0; {
		q, i := sequence{cached: r.IntN(shortContext), tokens: 1}, len(s.sequences)
		if chunk := i - decodes; chunk >= 0 && chunk != 1 { // the second chunk has one token
			q.tokens = left - r.IntN(left/2+1)
		}
		if i == 0 {
			q.tokens = min(q.tokens, max(1, 60_000/context)) // bounds the reference's work
			q.cached = max(0, context-q.tokens)
		} else if i <= len(edges) && q.tokens < 64 {
			q.cached = edges[i-1]
		}
		s.sequences = append(s.sequences, q)
		left -= q.tokens
	}
	return s
}

// stage puts a step and its sequences' histories in place.
func (r *rig) stage(op ops.Attention, s step) {
	r.placePages(op, s.sequences)
	for _, q := range s.sequences {
		fillHistory(op, q, r.Uint64())
	}
	describe(op.Batch, s, op.Window)
	blank(op.Out)
}
