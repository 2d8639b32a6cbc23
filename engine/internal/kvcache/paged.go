package kvcache

// pagedManager keeps the layers that attend to every earlier token. It is the one kind that can run out of memory.
type pagedManager struct{ *kind }

// blockTable lists a sequence's pages in order.
type blockTable struct {
	pages []int32
	sent  int // how many of them the rank knows
}

func (m *pagedManager) match(keys []Key, d Depth) hit { return hit{pages: m.find(keys, d)} }

func (m *pagedManager) canAdmit(h hit, tokens, spare int) bool {
	resident := h.resident()
	return PagesFor(tokens)-len(resident)+m.pool.unused(resident)+spare <= m.pool.available()
}

func (m *pagedManager) admit(s *Seq, h hit) {
	m.obtain(s, h)
	s.paged.pages = h.pages
}

func (m *pagedManager) canAllocate(s *Seq, tokens int) bool {
	return PagesFor(tokens)-len(s.paged.pages) <= m.pool.available()
}

func (m *pagedManager) allocate(s *Seq, tokens int) {
	for len(s.paged.pages) < PagesFor(tokens) {
		s.paged.pages = append(s.paged.pages, m.pool.take())
	}
}

func (*pagedManager) chunkEnd(_ *Seq, _, end int) int { return end }

func (*pagedManager) prepare(s *Seq, _ int, t *Tables) {
	table := &s.paged
	t.KeepPages, t.NewPages = int32(table.sent), table.pages[table.sent:]
	table.sent = len(table.pages)
}

func (m *pagedManager) publish(s *Seq, first int) {
	for i := first; i < s.published; i++ {
		m.pool.publish(s.paged.pages[i], s.keys[i])
	}
	m.offer(s.keys[first:s.published])
}

func (*pagedManager) advance(*Seq, int) {}

func (m *pagedManager) free(s *Seq, _ int) {
	m.offer(s.keys[:s.published])
	m.pool.release(s.paged.pages)
}
