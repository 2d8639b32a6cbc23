package engine

import (
	"maps"
	"slices"

	"github.com/shunt/shunt/ops"
)

// A step reaches a rank as two messages, so that the forward pass can be queued before the tokens of the
// step before it are known. Neither shares memory that the leader will change.

// forward asks a rank to run tokens through the model.
type forward struct {
	groupTokens int     // the most that any rank has in this step
	chunks      []chunk // those of one token first
	order       order
}

// chunk is a run of one sequence's tokens.
type chunk struct {
	seat   int32
	start  int     // the first token's position
	tokens []int32 // as in ops.Embed
	drafts int     // as in ops.Batch

	// The seat's page table is cut to keepPages, and newPages are added.
	keepPages int
	newPages  []int32
	// windowPages is the windowed layers' table, from the first page that the first token sees.
	windowPages []int32
}

// sample asks a rank to draw or score after some tokens of its last forward pass.
type sample struct {
	picks []int32 // for each row, the token's index in the pass
	draws []ops.Draw
	seats []seating
	masks []seatMask

	traces []span // the tokens whose routing is wanted
	meter  bool   // a reading is wanted
}

// seating is the state of a sequence that has yet to draw in its seat.
type seating struct {
	seat           int32
	bias           map[int32]float32
	prompt, output []int32 // empty without penalties
}

type seatMask struct {
	seat  int32
	words []uint32
}

// result answers a sample.
type result struct {
	drawn   []Token // one for each row; its ID may be ops.Broken
	touched int     // as in StepInfo

	routing []int16 // of the traces: [tokens, sparse layers, topK]
	reading *reading
	staging staging
}

func (f *forward) code(c *codec) {
	number(c, &f.groupTokens)
	each(c, &f.chunks, func(c *codec, k *chunk) {
		number(c, &k.seat)
		number(c, &k.start)
		each(c, &k.tokens, number)
		number(c, &k.drafts)
		number(c, &k.keepPages)
		each(c, &k.newPages, number)
		each(c, &k.windowPages, number)
	})
	boolean(c, &f.order.commit)
	optional(c, &f.order.stage, (*move).code)
}

func (s *sample) code(c *codec) {
	each(c, &s.picks, number)
	array(c, &s.draws)
	each(c, &s.seats, func(c *codec, s *seating) {
		number(c, &s.seat)
		each(c, &s.prompt, number)
		each(c, &s.output, number)
		codeBias(c, &s.bias)
	})
	each(c, &s.masks, func(c *codec, m *seatMask) {
		number(c, &m.seat)
		array(c, &m.words)
	})
	each(c, &s.traces, func(c *codec, s *span) {
		number(c, &s.first)
		number(c, &s.count)
	})
	boolean(c, &s.meter)
}

func codeBias(c *codec, bias *map[int32]float32) {
	type entry struct {
		id    int32
		value float32
	}
	var entries []entry
	for _, id := range slices.Sorted(maps.Keys(*bias)) {
		entries = append(entries, entry{id, (*bias)[id]})
	}
	if array(c, &entries); c.reading && len(entries) > 0 {
		*bias = map[int32]float32{}
		for _, e := range entries {
			(*bias)[e.id] = e.value
		}
	}
}

func (r *result) code(c *codec) {
	number(c, &r.touched)
	array(c, &r.routing)
	optional(c, &r.reading, (*reading).code)
	number(c, &r.staging.serial)
	array(c, &r.staging.failure)
	each(c, &r.drawn, func(c *codec, t *Token) {
		number(c, &t.ID)
		float(c, &t.Logprob)
		array(c, &t.Top)
	})
}
