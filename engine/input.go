package engine

import "github.com/shunt/shunt/ops"

// block is a tensor with a copy on the host. Everything that a program reads from the host lies in one, so
// that it takes one transfer.
type block struct {
	device ops.Tensor // I32
	host   []int32
}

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
	c.used += c.used & 1 // an ops.Draw starts with 8 bytes
	f := field{c.device.Slice(c.used, c.used+n), c.host[c.used : c.used+n]}
	c.used += n
	return f
}

// forwardInput is an ops.Batch and its tokens.
type forwardInput struct {
	block
	counts                        field // tokens, decodes, chunks
	tokens, positions, cacheSlots field
	starts, pageStarts            field
	pages                         field // last, since its length varies
}

func forwardInputSize(l *layout) int { return 16 + 3*l.tokens + l.seats*(2+pagesFor(l.context)) }

func newForwardInput(b block, tokens, seats int) *forwardInput {
	c, sequences := carver{block: b}, min(tokens, seats)
	return &forwardInput{
		block: b, counts: c.next(3), tokens: c.next(tokens), positions: c.next(tokens), cacheSlots: c.next(tokens),
		starts: c.next(sequences + 1), pageStarts: c.next(sequences), pages: c.next(len(b.host) - c.used - c.used&1),
	}
}

// batch describes the input to a program that takes chunks, or only decodes.
func (in *forwardInput) batch(chunks bool) ops.Batch {
	count := func(i, most int) ops.Count { return ops.Count{Live: in.counts.Slice(i, i+1), Max: most} }
	b := ops.Batch{
		Tokens: count(0, in.tokens.Len()), Decodes: count(1, in.pageStarts.Len()), Chunks: count(2, 0),
		Positions: in.positions.Tensor, CacheSlots: in.cacheSlots.Tensor,
		Starts: in.starts.Tensor, PageStarts: in.pageStarts.Tensor, Pages: in.pages.Tensor,
	}
	if chunks {
		b.Chunks.Max = b.Decodes.Max
	}
	return b
}

// write sends a step, given the page table of each seat.
func (in *forwardInput) write(b ops.Backend, chunks []chunk, tables [][]int32) error {
	tokens, pages := 0, 0
	for i, c := range chunks {
		table := tables[c.seat]
		in.starts.values[i], in.pageStarts.values[i] = int32(tokens), int32(pages)
		pages += copy(in.pages.values[pages:], table[:pagesFor(c.start+len(c.tokens))])
		for j, token := range c.tokens {
			position := int32(c.start + j)
			in.tokens.values[tokens], in.positions.values[tokens] = token, position
			in.cacheSlots.values[tokens] = table[position/ops.PageSize]*ops.PageSize + position%ops.PageSize
			tokens++
		}
	}
	decodes := countDecodes(chunks)
	in.starts.values[len(chunks)] = int32(tokens)
	copy(in.counts.values, []int32{int32(tokens), int32(decodes), int32(len(chunks) - decodes)})
	return b.Write(in.device, ops.Bytes(in.host[:len(in.host)-in.pages.Len()+pages]))
}

func countDecodes(chunks []chunk) int {
	n := 0
	for n < len(chunks) && len(chunks[n].tokens) == 1 {
		n++
	}
	return n
}

// sampleInput is the rows of an ops.Sample.
type sampleInput struct {
	block
	count, picks, draws field
}

const drawWords = ops.DrawSize / 4

func sampleInputSize(l *layout) int { return 4 + l.logitRows()*(1+drawWords) }

func newSampleInput(b block, rows int) *sampleInput {
	c := carver{block: b}
	in := &sampleInput{count: c.next(1), picks: c.next(rows), draws: c.next(rows * drawWords)}
	in.block = block{b.device, b.host[:c.used]}
	return in
}

func (in *sampleInput) write(b ops.Backend, s sample) error {
	in.count.values[0] = int32(len(s.picks))
	copy(in.picks.values, s.picks)
	copy(ops.Bytes(in.draws.values), ops.Bytes(s.draws))
	return b.Write(in.device, ops.Bytes(in.host))
}
