package kvcache

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/shunt/shunt/models"
	"github.com/shunt/shunt/ops"
)

// twin is the naive counterpart of a Cache, and of the rank behind it. It names text by its tokens and not by a hash, searches
// by brute force, and stores at each position of each page the whole text up to there.
type twin struct {
	*testing.T
	cache   *Cache
	room    Capacity
	window  int
	state   bool
	running []*twinSeq

	paged, windowed twinPool
	states          map[int32]string
}

type twinPool struct {
	memory    map[[2]int32]string // by page and offset
	published map[int32]string    // the text up to each page's end
}

type twinSeq struct {
	Seq
	tokens      []int32
	computed    int
	published   int
	table       []int32 // as the rank knows it
	windowTable map[int]int32
}

func (s *twinSeq) text(n int) string { return s.Salt + string(s.tokens[:n]) }

func (p twinPool) has(text string) bool {
	for _, known := range p.published {
		if known == text {
			return true
		}
	}
	return false
}

func (p twinPool) publish(page int32, text string) {
	if !p.has(text) {
		p.published[page] = text
	}
}

// firstSeen returns the first position that the token at a position sees in a window.
func (w *twin) firstSeen(position int) int { return max(0, position+1-w.window) }

// match tries every length.
func (w *twin) match(s *twinSeq, most int) int {
	for pages := most / ops.PageSize; pages > 0; pages-- {
		found := !w.state || w.hasSnapshot(s.text(pages*ops.PageSize))
		for i := range pages {
			text := s.text((i + 1) * ops.PageSize)
			inWindow := w.window > 0 && (i+1)*ops.PageSize > w.firstSeen(pages*ops.PageSize)
			found = found && w.paged.has(text) && (!inWindow || w.windowed.has(text))
		}
		if found {
			return pages * ops.PageSize
		}
	}
	return 0
}

// hasSnapshot reports whether an entry that no sequence runs in holds the state after a text, and is offered as a snapshot.
func (w *twin) hasSnapshot(text string) bool {
	for slot, held := range w.states {
		if held == text && w.cache.state.pool.pages[slot].findable {
			return true
		}
	}
	return false
}

// copyStates does as a rank would before a forward pass.
func (w *twin) copyStates() {
	for _, c := range w.cache.EndStep() {
		w.states[c.To] = w.states[c.From]
	}
}

// held counts the distinct pages of the running sequences, and some more.
func (w *twin) held(more ...int32) int {
	pages := slices.Clone(more)
	for _, s := range w.running {
		pages = append(pages, s.paged.pages...)
	}
	slices.Sort(pages)
	return len(slices.Compact(pages))
}

// taken follows an allocation: the pages that it added have lost their old text.
func (w *twin) taken(s *twinSeq, from int) {
	for _, page := range s.paged.pages[from:] {
		delete(w.paged.published, page)
	}
}

func (w *twin) admit(s *twinSeq, spare int) (reused int) {
	w.advance()
	prefix := w.cache.Match(s.Keys(s.tokens[:len(s.tokens)-1]))
	if want := w.match(s, len(s.tokens)-1); prefix.Tokens() != want {
		w.Fatalf("%d tokens match, want %d", prefix.Tokens(), want)
	}
	fits := w.held(prefix.hits[0].pages...)+PagesFor(len(s.tokens)-prefix.Tokens())+spare <= w.room.Pages
	if got := w.cache.CanAdmit(&prefix, len(s.tokens), spare); got != (fits && len(w.running) < w.room.Sequences) {
		w.Fatalf("CanAdmit is %v, with %d running", got, len(w.running))
	} else if !got {
		return 0
	}
	w.cache.Admit(&s.Seq, &prefix, len(s.tokens))
	w.taken(s, prefix.pages)
	s.computed, s.published, s.windowTable = prefix.Tokens(), prefix.pages, map[int]int32{}
	for i, page := range s.window.pages {
		s.windowTable[s.window.first+i] = page
	}
	w.running = append(w.running, s)
	return prefix.Tokens()
}

// advance begins a step.
func (w *twin) advance() {
	for _, s := range w.running {
		w.cache.Advance(&s.Seq, s.computed)
		for i := range s.windowTable {
			if i < w.firstSeen(s.computed)/ops.PageSize {
				delete(s.windowTable, i)
			}
		}
		if got, want := len(s.window.pages), len(s.windowTable); got != want {
			w.Fatalf("a sequence holds %d windowed pages, and has had tokens or drafts in %d that it still sees", got, want)
		}
	}
	w.copyStates()
}

// step computes a sequence's next n tokens and a draft, and keeps so many tokens of that. It reports whether there was room.
func (w *twin) step(s *twinSeq, n int, draft []int32, accepted int) bool {
	end, had := s.computed+n+len(draft), len(s.paged.pages)
	if got, want := w.cache.CanAllocate(&s.Seq, end), w.held()+max(0, PagesFor(end)-had) <= w.room.Pages; got != want {
		w.Fatalf("CanAllocate is %v", got)
	} else if !got {
		return false
	}
	w.cache.Allocate(&s.Seq, end)
	w.taken(s, had)
	w.advance()
	var tables Tables
	w.cache.Prepare(&s.Seq, end, &tables)
	known := len(s.tokens)
	s.tokens = append(s.tokens, draft...)
	w.compute(s, tables, s.computed+n+accepted, end)

	s.tokens, s.computed = s.tokens[:known+accepted], s.computed+n+accepted
	w.cache.Publish(&s.Seq, s.tokens[:s.computed])
	for ; s.published < s.computed/ops.PageSize; s.published++ {
		text := s.text((s.published + 1) * ops.PageSize)
		w.paged.publish(s.table[s.published], text)
		if w.window > 0 {
			w.windowed.publish(s.windowTable[s.published], text)
		}
	}
	w.copyStates()
	return true
}

// compute does as a rank would with the tables, and checks all that the tokens read. Wrong drafts begin at the position sure.
func (w *twin) compute(s *twinSeq, t Tables, sure, end int) {
	s.table = append(s.table[:t.KeepPages], t.NewPages...)
	w.attend("paged", w.paged, s, 0, end, func(page int) int32 { return s.table[page] })
	if w.window > 0 {
		first := w.firstSeen(s.computed)
		for i, page := range t.WindowPages {
			if _, had := s.windowTable[first/ops.PageSize+i]; !had {
				delete(w.windowed.published, page)
			}
			s.windowTable[first/ops.PageSize+i] = page
		}
		w.attend("windowed", w.windowed, s, first, end, func(page int) int32 { return s.windowTable[page] })
	}
	if w.state {
		if s.computed > 0 && w.states[t.StateSlot] != s.text(s.computed) {
			w.Fatalf("slot %d has another sequence's state", t.StateSlot)
		}
		w.states[t.StateSlot] = s.text(sure)
		if t.Snapshot.Position > 0 {
			w.states[t.Snapshot.Slot] = s.text(int(t.Snapshot.Position))
		}
	}
}

func (w *twin) attend(kind string, p twinPool, s *twinSeq, first, end int, table func(int) int32) {
	for position := first; position < end; position++ {
		at := [2]int32{table(position / ops.PageSize), int32(position % ops.PageSize)}
		if position >= s.computed {
			p.memory[at] = s.text(position + 1)
		} else if p.memory[at] != s.text(position+1) {
			w.Fatalf("the %s layers hold another text at position %d", kind, position)
		}
	}
}

func (w *twin) free(i int) {
	w.cache.Free(&w.running[i].Seq, w.running[i].computed)
	w.running = slices.Delete(w.running, i, i+1)
}

func newTwin(t *testing.T, random *rand.Rand, windowed, state bool) *twin {
	w := &twin{T: t, state: state, states: map[int32]string{}}
	w.room = Capacity{Pages: 4 + random.IntN(24), Sequences: 1 + random.IntN(4), StepTokens: 8 + random.IntN(60), Lookahead: ops.MaxDraft}
	w.room.Context, w.room.Snapshots, w.room.SnapshotSpacing = w.room.Pages*ops.PageSize, random.IntN(12), ops.PageSize
	w.paged, w.windowed = twinPool{map[[2]int32]string{}, map[int32]string{}}, twinPool{map[[2]int32]string{}, map[int32]string{}}
	var layers []models.CacheSpec
	if state {
		layers = append(layers, models.CacheSpec{Kind: models.State})
	}
	if windowed {
		w.window = 1 + random.IntN(50)
		layers = append(layers, models.CacheSpec{Kind: models.Window, Window: w.window})
	}
	specs, err := Specs(layers)
	if err != nil {
		t.Fatal(err)
	}
	w.cache = New(specs, w.room, nil)
	return w
}

// play runs random traffic, whose prompts begin with parts of earlier texts. It returns the tokens found in the cache.
func (w *twin) play(random *rand.Rand) (reused int) {
	tokens := func(n int) (text []int32) {
		for range n {
			text = append(text, 'a'+random.Int32N(3))
		}
		return text
	}
	texts := [][]int32{nil}
	for range 300 {
		if len(w.running) == 0 || random.IntN(5) == 0 {
			earlier := texts[random.IntN(len(texts))]
			prompt := slices.Concat(earlier[:random.IntN(len(earlier)+1)], tokens(1+random.IntN(40)))
			prompt = prompt[:min(len(prompt), w.room.Context)]
			reused += w.admit(&twinSeq{Seq: Seq{Salt: fmt.Sprint(random.IntN(8) / 7), PromptTokens: len(prompt)}, tokens: prompt}, random.IntN(3))
			continue
		}
		i := random.IntN(len(w.running))
		s := w.running[i]
		if s.computed == len(s.tokens) {
			s.tokens = append(s.tokens, tokens(1)...)
		}
		n := w.cache.ChunkEnd(&s.Seq, s.computed, min(len(s.tokens), s.computed+w.room.StepTokens)) - s.computed
		var draft []int32
		if s.computed+n == len(s.tokens) {
			draft = tokens(random.IntN(1 + min(15, w.room.StepTokens-n)))
		}
		if !w.step(s, n, draft, random.IntN(len(draft)+1)) || random.IntN(6) == 0 {
			texts = append(texts, s.tokens)
			w.free(i)
		}
		if held, _ := w.cache.Usage(); held != w.held() {
			w.Fatalf("%d pages are held, want %d", held, w.held())
		}
	}
	return reused
}

func (w *twin) wantAllReturned() {
	for len(w.running) > 0 {
		w.free(0)
	}
	for _, m := range w.cache.managers {
		var got, want int
		switch m := m.(type) {
		case *pagedManager:
			got, want = m.pool.available(), w.room.Pages
		case *windowManager:
			got, want = m.pool.available(), m.Entries(w.room)
		case *stateManager:
			got, want = m.pool.available(), w.room.Sequences+w.room.Snapshots
		}
		if got != want {
			w.Fatalf("%T has %d of its %d entries back", m, got, want)
		}
	}
}

func TestManagersAgainstNaiveTwin(t *testing.T) {
	for name, kinds := range map[string]struct{ window, state bool }{
		"paged": {}, "window": {window: true}, "state": {state: true}, "all": {true, true},
	} {
		t.Run(name, func(t *testing.T) {
			reused := 0
			for seed := range uint64(40) {
				t.Log("seed", seed)
				random := rand.New(rand.NewPCG(seed, 0))
				w := newTwin(t, random, kinds.window, kinds.state)
				reused += w.play(random)
				w.wantAllReturned()
			}
			if reused < 1000 {
				t.Errorf("the traffic was too easy: %d tokens were reused", reused)
			}
		})
	}
}

func TestSpecs(t *testing.T) {
	short, long := models.CacheSpec{Kind: models.Window, Window: 8}, models.CacheSpec{Kind: models.Window, Window: 9}
	got, err := Specs([]models.CacheSpec{{Kind: models.State}, short, short})
	if want := []Spec{{Kind: models.Paged}, {models.Window, 8}, {Kind: models.State}}; err != nil || !slices.Equal(got, want) {
		t.Errorf("got %v and %v, want %v", got, err, want)
	}
	if _, err := Specs([]models.CacheSpec{short, long}); err == nil {
		t.Error("two sizes of window would share a block table")
	}
}
