package kvcache

import "github.com/shunt/shunt/ops"

// windowManager keeps the layers with a sliding window. A sequence takes pages only as steps reach them, and gives them up
// as its window moves on, so the pool never runs out: see Spec.Entries.
type windowManager struct {
	Spec
	*kind
}

// match needs only the pages that the token after a prefix sees.
func (m *windowManager) match(keys []Key, d Depth) hit {
	longest, run := 0, 0 // run counts the pages found in a row
	for i, key := range keys {
		if _, ok := m.locate(key, d); ok {
			run++
		} else {
			run = 0
		}
		if end := i + 1; end-run <= m.FirstPage(end*ops.PageSize) {
			longest = end
		}
	}
	first := m.FirstPage(longest * ops.PageSize)
	return hit{first: first, pages: m.find(keys[first:longest], d)}
}

func (*windowManager) canAdmit(hit, int, int) bool { return true }

func (m *windowManager) admit(s *Seq, h hit) {
	m.obtain(s, h)
	s.window = h
}

func (*windowManager) canAllocate(*Seq, int) bool { return true }

func (*windowManager) allocate(*Seq, int) {}

func (*windowManager) chunkEnd(_ *Seq, _, end int) int { return end }

func (m *windowManager) prepare(s *Seq, end int, t *Tables) {
	for s.window.end() < PagesFor(end) {
		s.window.pages = append(s.window.pages, m.pool.take())
	}
	t.WindowPages = s.window.pages
}

func (m *windowManager) publish(s *Seq, first int) {
	for i := max(first, s.window.first); i < s.published; i++ {
		m.pool.publish(s.window.pages[i-s.window.first], s.keys[i])
		if m.likelyWanted(s, i) {
			m.offer(s.keys[i : i+1])
		}
	}
}

// advance slides the window. The pool holds far less than has gone through it, so it keeps longest the pages that are likely to be wanted.
func (m *windowManager) advance(s *Seq, position int) {
	w := &s.window
	for len(w.pages) > 0 && w.first < m.FirstPage(position) {
		if m.likelyWanted(s, w.first) {
			m.pool.release(w.pages[:1])
		} else {
			m.pool.discard(w.pages[0])
		}
		w.first, w.pages = w.first+1, w.pages[1:]
	}
}

// likelyWanted reports whether a page comes just before a place from which another prompt is likely to go on.
func (m *windowManager) likelyWanted(s *Seq, page int) bool {
	return m.neededToResume(page, s.fork) || m.neededToResume(page, s.StableTokens) || m.neededToResume(page, s.PromptTokens-1)
}

// neededToResume reports whether a page is in the window of a sequence that resumes at the start of a position's page.
func (m *windowManager) neededToResume(page, position int) bool {
	end := position / ops.PageSize
	return m.FirstPage(end*ops.PageSize) <= page && page < end
}

func (m *windowManager) free(s *Seq, _ int) {
	for _, end := range []int{s.StableTokens / ops.PageSize, s.fork / ops.PageSize, s.published} {
		if end <= s.published {
			m.offer(s.keys[m.FirstPage(end*ops.PageSize):end])
		}
	}
	m.pool.release(s.window.pages)
}
