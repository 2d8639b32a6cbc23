package kvcache

import (
	"slices"

	"github.com/shunt/shunt/ops"
)

// stateManager keeps the recurrent layers, which have one state for each running sequence. A state sums up all tokens so far and
// cannot be cut back. So a prefix can be reused only where a snapshot was taken: a
// copy of the state at the end of a page. Snapshots lie in the entries that no running sequence has.
type stateManager struct {
	*kind
	spacing int // as in Capacity
	outputs int // the running sequences that have a snapshot in their output
	copies  []Copy
	coming  map[Key]bool // the snapshots that follow the step which is being planned
	stored  []stored     // those of them that its forward pass stores
}

// Snapshot has a forward pass store a sequence's state at a position within its chunk, in another entry. It is zero for none.
type Snapshot struct{ Position, Slot int32 }

// stored is a Snapshot whose entry is held until its step has been planned, so that nothing else in that step uses it.
type stored struct {
	key   Key
	entry int32
}

// Copy is of one entry of the State layers to another.
type Copy struct{ From, To int32 }

// stateHolding is a sequence's state, and where its snapshots are taken. All positions are at the ends of pages.
type stateHolding struct {
	slot  int32
	stops []int // the positions in its prompt from which another is likely to go on
	last  int   // the position of its last snapshot, or of the one that it began with
	// output is the position of the one snapshot that it keeps in its output, or 0. Nobody knows where an output ends
	// before it has, so that snapshot moves along with it.
	output int
	within Snapshot // that of the chunk which has been prepared, until it is published
}

const (
	// A long prompt gets snapshots at intervals, for prompts that part from it where none has yet. They are few, so that it does
	// not push out those of other conversations.
	leastInterval, intervalsInPrompt = 512, 4
	// promptTail is the end of a prompt that the next turn may lack, such as the tag that opens a reply's reasoning.
	promptTail = 8
)

func (m *stateManager) match(keys []Key, d Depth) hit {
	for i, key := range slices.Backward(keys) {
		if id, ok := m.locate(key, d); ok {
			return hit{first: i, pages: []int32{id}}
		} else if m.coming[key] {
			return hit{first: i + 1, early: true}
		}
	}
	return hit{}
}

func (m *stateManager) canAdmit(hit, int, int) bool { return m.pool.available() > 0 }

// admit need not clear the slot of a sequence without a hit: the layers do, for a chunk that starts at position 0.
func (m *stateManager) admit(s *Seq, h hit) {
	resumed := h.end() * ops.PageSize
	if stable := s.promptStop(s.StableTokens); stable > 0 && stable <= resumed {
		m.touch(s, stable) // a later turn comes back to it
	}
	if resumed > 0 {
		m.touch(s, resumed)
	}
	s.state = stateHolding{slot: m.pool.take(), stops: m.stops(s, resumed), last: resumed}
	switch {
	case resumed == 0:
	case h.pages[0] == absent: // once it has come, the device gets its snapshot back
		m.wanted = append(m.wanted, wanted{s.keys[h.first], s.state.slot})
		s.state.stops, s.state.last = append(s.state.stops, resumed), 0
	case h.pages[0] != s.state.slot: // the last entry that is left becomes the sequence's own
		m.copies = append(m.copies, Copy{h.pages[0], s.state.slot})
	}
}

// touch counts the snapshot at a position of a sequence as used, in every tier.
func (m *stateManager) touch(s *Seq, position int) {
	page := position/ops.PageSize - 1
	m.pool.touch(s.keys[page])
	m.offer(s.keys[page : page+1])
}

// stops chooses where a prompt gets snapshots. All but one end a chunk, and so cost a step: one that would save few tokens is left out.
func (m *stateManager) stops(s *Seq, resumed int) []int {
	stable, fork, end := s.promptStop(s.StableTokens), s.promptStop(s.fork), s.promptStop(s.PromptTokens-promptTail)
	if stable > resumed && end-stable < m.spacing {
		end = stable
	}
	stops := []int{stable, end}
	if fork-resumed >= m.spacing && fork < end {
		stops = append(stops, fork)
	}
	return stops
}

func (*stateManager) canAllocate(*Seq, int) bool { return true }

func (*stateManager) allocate(*Seq, int) {}

// nextStop returns the first stop after a position, or else the limit.
func (h *stateHolding) nextStop(position, limit int) int {
	for _, stop := range h.stops {
		if position < stop {
			limit = min(limit, stop)
		}
	}
	return limit
}

// chunkEnd lets a chunk pass one stop, whose snapshot the forward pass stores.
func (m *stateManager) chunkEnd(s *Seq, start, end int) int {
	end = s.state.nextStop(s.state.nextStop(start, end), end)
	if aligned := pageStart(end); aligned > start && end < s.PromptTokens && m.due(s, aligned) {
		return aligned
	}
	return end
}

// due reports whether a sequence whose state is at a position should get a snapshot there.
func (m *stateManager) due(s *Seq, position int) bool {
	switch since := position - s.state.last; {
	case position%ops.PageSize != 0 || since <= 0:
		return false
	case slices.Contains(s.state.stops, position):
		return true
	case position < s.PromptTokens:
		return since >= max(leastInterval, s.PromptTokens/intervalsInPrompt)
	default:
		return since >= m.spacing || position == pageStart(s.MostTokens-1)
	}
}

// draftRoom keeps drafts short of the page's end where an output's snapshot is overdue, so that a plain step lands on it. That
// costs a step or two, and so is done less often than snapshots may be taken.
func (m *stateManager) draftRoom(s *Seq, tokens int) int {
	const leastSpacing = 256
	end := PagesFor(tokens) * ops.PageSize
	if end-s.state.last < max(m.spacing, leastSpacing) && end != pageStart(s.MostTokens-1) {
		end += ops.PageSize
	}
	return end - 1 - tokens
}

func (m *stateManager) prepare(s *Seq, end int, t *Tables) {
	t.StateSlot = s.state.slot
	if stop := s.state.nextStop(s.prepared, end); stop < end && m.pool.available() > 0 {
		t.Snapshot = Snapshot{int32(stop), m.pool.take()}
		s.state.last, s.state.within = stop, t.Snapshot
	}
}

func (m *stateManager) publish(s *Seq, _ int) {
	if key, ok := s.keyAt(int(s.state.within.Position)); ok {
		m.coming[key], m.stored = true, append(m.stored, stored{key, s.state.within.Slot})
		s.state.within = Snapshot{}
	}
	if key, ok := s.keyAt(s.prepared); ok && s.prepared < s.PromptTokens && m.due(s, s.prepared) {
		m.coming[key] = true
	}
}

// endStep offers the snapshots that the step stores. Only later steps can find them, and those run after it.
func (m *stateManager) endStep() (copies []Copy) {
	for _, s := range m.stored {
		delete(m.coming, s.key)
		m.pool.publish(s.entry, s.key)
		m.pool.release([]int32{s.entry})
		m.offer([]Key{s.key})
	}
	copies, m.copies, m.stored = m.copies, nil, nil
	return copies
}

// advance takes the snapshot that is due, if any. Its copy comes before the step that changes the state again.
func (m *stateManager) advance(s *Seq, position int) {
	if s.Drafts > 0 || !m.due(s, position) {
		return
	}
	key, known := s.keyAt(position)
	if !known {
		return
	}
	delete(m.coming, key)
	s.state.last = position
	if position <= s.PromptTokens { // an output's goes down only when it has stopped moving
		m.touch(s, position)
	}
	if m.pool.has(key) || m.pool.available() == 0 || position > s.PromptTokens && !m.moveOutputSnapshot(s, position) {
		return
	}
	entry := m.pool.take()
	m.copies = append(m.copies, Copy{s.state.slot, entry})
	m.pool.publish(entry, key)
	m.pool.release([]int32{entry})
}

// moveOutputSnapshot drops a sequence's last one, and reports whether it may take the next. A prompt's snapshot saves more, so
// where entries are scarce only some outputs get one.
func (m *stateManager) moveOutputSnapshot(s *Seq, position int) bool {
	const share = 4
	if last, ok := s.keyAt(s.state.output); ok {
		m.pool.forget(last)
	} else if m.outputs*share < m.pool.available() {
		m.outputs++
	} else {
		return false
	}
	s.state.output = position
	return true
}

// free needs no copy for a state that is at the end of a page: the entry itself becomes the snapshot.
func (m *stateManager) free(s *Seq, computed int) {
	last, hadOutput := s.keyAt(s.state.output)
	if hadOutput {
		m.outputs--
	}
	if key, ok := s.keyAt(computed); ok && s.Drafts == 0 {
		delete(m.coming, key)
		if hadOutput {
			m.pool.forget(last)
		}
		m.pool.publish(s.state.slot, key)
		m.touch(s, computed)
	} else if hadOutput {
		m.touch(s, s.state.output)
	}
	m.pool.release([]int32{s.state.slot})
}
