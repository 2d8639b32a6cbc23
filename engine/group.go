package engine

import "github.com/shunt/shunt/ops"

// group is the sequences whose attention runs on one rank.
type group struct {
	rank    int
	span    int // as in layout
	pool    *pool
	seats   []int32     // the free ones
	running []*sequence // by precedence

	window     window
	windowPool *pool
	recurrent  bool

	lastDrawn []int32 // for each seat, what stands for its last draw in ops.Embed
}

func newGroup(l *layout, rank int) *group {
	g := &group{
		rank: rank, span: l.span, pool: newPool(l.pages[rank*l.teamSize()]),
		window: window(l.model.Window), windowPool: newPool(l.windowPages()), recurrent: l.model.Recurrent,
	}
	for seat := range int32(l.seats) {
		g.seats, g.lastDrawn = append(g.seats, int32(l.seats)-1-seat), append(g.lastDrawn, ^seat)
	}
	return g
}

// seat gives a sequence a seat and the pages of all its tokens.
func (g *group) seat(seq *sequence, cached prefix) {
	last, n := len(g.seats)-1, len(cached.pages)
	seq.residence = residence{group: g, seat: g.seats[last], pages: cached.pages, recent: cached.recent, computed: n * ops.PageSize, published: n}
	g.seats, g.running = g.seats[:last], insert(g.running, seq)
	g.inherit(seq, cached.pages)
	g.pool.share(cached.pages)
	g.windowPool.share(cached.recent.pages)
	for len(seq.pages) < pagesFor(len(seq.tokens)) {
		seq.pages = append(seq.pages, g.pool.take())
	}
}

// grow gives each running sequence the page that its next token needs, at the cost of those of least precedence.
func (g *group) grow() (preempted []*sequence) {
	for i := 0; i < len(g.running); {
		switch seq := g.running[i]; {
		case len(seq.pages) >= pagesFor(seq.computed+seq.backlog()):
			i++
		case g.pool.available() > 0:
			seq.pages = append(seq.pages, g.pool.take())
		default:
			victim := g.running[len(g.running)-1]
			g.evict(victim)
			preempted = append(preempted, victim)
		}
	}
	return preempted
}

func (g *group) evict(seq *sequence) {
	seq.publish(seq.computed)
	g.pool.release(seq.pages)
	g.windowPool.release(seq.recent.pages)
	g.seats, g.running = append(g.seats, seq.seat), without(g.running, seq)
	seq.residence = residence{}
}
