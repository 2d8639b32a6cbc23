package runner

import (
	"github.com/shunt/shunt/engine/internal/kvcache"
	"github.com/shunt/shunt/engine/internal/plan"
	"github.com/shunt/shunt/engine/internal/protocol"
	"github.com/shunt/shunt/models"
	"github.com/shunt/shunt/ops"
)

// block is a tensor with a copy in host memory. Everything that a program reads from the host lies in one, so
// that it takes one transfer.
type block struct {
	device ops.Tensor // I32
	host   []int32
}

func newBlock(t ops.Tensor) block { return block{t, make([]int32, t.Len())} }

// field is a part of a block.
type field struct {
	ops.Tensor
	values []int32
}

// carver divides a block into fields. Each program has its own division, no larger than it needs.
type carver struct {
	block
	used int
}

func (c *carver) next(n int) field {
	c.used += c.used & 1 // fields are aligned to 8 bytes, as an ops.SamplingParams needs
	f := field{c.device.Slice(c.used, c.used+n), c.host[c.used : c.used+n]}
	c.used += n
	return f
}

// rest returns all that is left as one field.
func (c *carver) rest() field { return c.next(len(c.host) - c.used - c.used&1) }

// forwardInput is an ops.Batch and its tokens. The fields for a kind of cache that the model lacks are absent.
type forwardInput struct {
	block
	counts                    field // tokens, decodes, chunks, prompts
	tokens, positions, starts field

	verifies bool  // all sequences are short chunks, as ops.Batch says
	moves    field // as in ops.Resolve, if the model drafts

	promptContexts int // as in ops.Batch

	stateSlots, drafts               field // for State layers
	snapshotPositions, snapshotSlots field // for those too, unless the batch verifies

	window   kvcache.Spec
	windowed paging // for Window layers
	paged    paging // its block tables come last, since their length varies most and only what is used is sent
}

// paging is the part of an ops.Batch that tells of one pool's pages.
type paging struct {
	slotMapping field // for each token, its place in the pool: page * ops.PageSize + offset
	tableStarts field // for each sequence, where its page number 0 is, or would be, in blockTables
	tokenStarts field // the same for each token, if the batch verifies drafts
	blockTables field // of all sequences, one after another
}

func forwardInputSize(p *plan.Plan) int {
	size := 32 + 6*p.StepTokens + p.SequenceSlots*(8+kvcache.PagesFor(p.Context))
	if window, ok := kvcache.Find(p.Caches, models.Window); ok {
		size += window.Entries(p.CacheCapacity(0))
	}
	return size
}

// newForwardInput divides a block for a program that takes so many tokens.
func newForwardInput(b block, p *plan.Plan, tokens int, verifies bool) *forwardInput {
	c, sequences := carver{block: b}, min(tokens, p.SequenceSlots)
	in := &forwardInput{block: b, counts: c.next(4), tokens: c.next(tokens), positions: c.next(tokens), starts: c.next(sequences + 1)}
	in.verifies, in.promptContexts = verifies, p.PromptContexts()
	if p.DraftTokens > 0 {
		in.moves = c.next(sequences)
	}
	nextPaging := func() paging {
		tables := paging{slotMapping: c.next(tokens), tableStarts: c.next(sequences)}
		if verifies {
			tables.tokenStarts = c.next(tokens)
		}
		return tables
	}
	if _, ok := kvcache.Find(p.Caches, models.State); ok {
		in.stateSlots = c.next(sequences)
		if verifies {
			in.drafts = c.next(sequences)
		} else {
			in.snapshotPositions, in.snapshotSlots = c.next(sequences), c.next(sequences)
		}
	}
	if window, ok := kvcache.Find(p.Caches, models.Window); ok {
		room := p.CacheCapacity(0)
		room.Sequences, room.StepTokens = sequences, tokens
		in.window, in.windowed = window, nextPaging()
		in.windowed.blockTables = c.next(window.Entries(room))
	}
	in.paged = nextPaging()
	in.paged.blockTables = c.rest()
	return in
}

// decodes returns how many of the sequences that were last written decode.
func (in *forwardInput) decodes() int { return int(in.counts.values[1]) }

// batch describes the input to a program that takes chunks, or only decodes.
func (in *forwardInput) batch(p paging, chunks bool) ops.Batch {
	count := func(i, most int) ops.Count { return ops.Count{Live: in.counts.Slice(i, i+1), Max: most} }
	b := ops.Batch{
		Tokens: count(0, in.tokens.Len()), Decodes: count(1, in.starts.Len()-1), Chunks: count(2, 0),
		Positions: in.positions.Tensor, Starts: in.starts.Tensor, SequenceSlots: in.stateSlots.Tensor, Drafts: in.drafts.Tensor,
		SlotMapping: p.slotMapping.Tensor, BlockTableStarts: p.tableStarts.Tensor, TokenTableStarts: p.tokenStarts.Tensor,
		BlockTables: p.blockTables.Tensor,
	}
	if chunks {
		b.Chunks.Max, b.SnapshotPositions, b.SnapshotSlots = b.Decodes.Max, in.snapshotPositions.Tensor, in.snapshotSlots.Tensor
	}
	if in.verifies {
		b.Decodes.Max = 0
	} else if in.promptContexts > 0 {
		b.Prompts, b.PromptContexts = count(3, b.Chunks.Max), in.promptContexts
	}
	return b
}

// write sends a step, given how many of its chunks are prompts, and the Paged layers' block table of each sequence slot.
func (in *forwardInput) write(b ops.Backend, chunks []protocol.Chunk, prompts int, blockTables [][]int32) error {
	var tokens, pages, windowPages int
	for i := range chunks {
		c := &chunks[i]
		in.starts.values[i] = int32(tokens)
		if in.stateSlots.values != nil {
			in.stateSlots.values[i] = c.StateSlot
		}
		if in.snapshotSlots.values != nil {
			in.snapshotPositions.values[i], in.snapshotSlots.values[i] = c.Snapshot.Position, c.Snapshot.Slot
		}
		if in.drafts.values != nil {
			in.drafts.values[i] = int32(len(c.Tokens)) // until ops.Accept knows better
		}
		if in.moves.values != nil {
			in.moves.values[i] = ops.NoMove
		}
		if c.Slack > 0 {
			in.moves.values[i] = c.Slot
		}
		pages += in.paged.add(c, i, tokens, pages, 0, blockTables[c.Slot])
		if in.window.Window > 0 {
			windowPages += in.windowed.add(c, i, tokens, windowPages, in.window.FirstPage(c.Start), c.WindowPages)
		}
		for j, token := range c.Tokens {
			in.tokens.values[tokens], in.positions.values[tokens] = token, int32(c.Start+j)
			tokens++
		}
	}
	decodes := countDecodes(chunks[:len(chunks)-prompts])
	if in.verifies {
		decodes = 0
	}
	in.starts.values[len(chunks)] = int32(tokens)
	copy(in.counts.values, []int32{int32(tokens), int32(decodes), int32(len(chunks) - decodes), int32(prompts)})
	return b.Write(in.device, ops.Bytes(in.host[:len(in.host)-in.paged.blockTables.Len()+pages]))
}

// add puts a chunk after so many sequences, tokens and pages, and returns the pages that it added. The chunk's block table
// begins with its sequence's page number first.
func (p *paging) add(c *protocol.Chunk, sequences, tokens, pages, first int, table []int32) int {
	p.tableStarts.values[sequences] = int32(pages - first)
	for j := range c.Tokens {
		position := c.Start + j
		p.slotMapping.values[tokens+j] = table[position/ops.PageSize-first]*ops.PageSize + int32(position%ops.PageSize)
		if p.tokenStarts.values != nil {
			p.tokenStarts.values[tokens+j] = int32(pages - first)
		}
	}
	return copy(p.blockTables.values[pages:], table[:kvcache.PagesFor(c.Start+c.Slack+len(c.Tokens))-first])
}

func countDecodes(chunks []protocol.Chunk) int {
	n := 0
	for n < len(chunks) && len(chunks[n].Tokens) == 1 {
		n++
	}
	return n
}

// sampleInput is the rows of an ops.Sample.
type sampleInput struct {
	block
	count, rows, params field
}

const paramWords = ops.SamplingParamsSize / 4

func sampleInputSize(p *plan.Plan) int {
	return max(4+p.LogitRows()*(1+paramWords), proposalInputSize(p))
}

func newSampleInput(b block, rows int) *sampleInput {
	c := carver{block: b}
	in := &sampleInput{count: c.next(1), rows: c.next(rows), params: c.next(rows * paramWords)}
	in.block = block{b.device, b.host[:c.used]}
	return in
}

func (in *sampleInput) write(b ops.Backend, s protocol.Sample) error {
	in.count.values[0] = int32(len(s.Rows))
	copy(in.rows.values, s.Rows)
	copy(ops.Bytes(in.params.values), ops.Bytes(s.Params))
	return b.Write(in.device, ops.Bytes(in.host))
}
