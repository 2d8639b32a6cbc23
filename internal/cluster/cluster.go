// Package cluster starts a worker process for each rank, on one node or several, and connects each to the leader.
//
//	node 0:  Lead   ── socket ── Attach (a worker)
//	          │ TLS, a connection for each rank
//	node 1:  Follow ── socket ── Attach (a worker)
//
// It carries messages that it does not read, the gathers of an ep.Group, and what the workers print. It notices a worker
// that ends or falls silent, and no worker outlives the process that started it. After a failure all workers are
// killed, the other nodes join again, and the leader musters a new group of those that have.
package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"slices"
	"time"
)

// Config describes this node's part of a cluster.
type Config struct {
	// Ranks is the number on this node.
	Ranks int
	// Command returns the worker of this node's i-th rank. It must call Attach.
	Command func(i int) *exec.Cmd
	// Output receives each line that a worker prints, from any goroutine. The leader's gets those of all nodes.
	Output func(rank int, line string)
	// Patience is how long the other side of a connection may be silent. Neither loading nor computing makes it so.
	Patience time.Duration

	Nodes Nodes
	// Token is the secret that all nodes share.
	Token string
	// Facts must be the same on all nodes. A key names its value for people.
	Facts map[string]string
	Log   *slog.Logger
}

// Seat is a worker's place in its cluster.
type Seat struct {
	Rank, Ranks int
	// Local counts among the ranks of its node.
	Local int
	// Address is the IP address at which other nodes reach it. On one node it is empty.
	Address string
	// Patience is that of the leader's Config.
	Patience time.Duration
	// Barred holds the transports whose trial has ended a worker.
	Barred []string
}

// Leader is node 0. One goroutine uses it.
type Leader struct {
	config  Config
	lobby   *lobby
	workers []*Worker // of the last muster
	barred  []string
}

// Lead listens for the other nodes, if there are any, until Close.
func Lead(c Config) (*Leader, error) {
	lobby, err := openLobby(c)
	return &Leader{config: c, lobby: lobby}, err
}

// Muster starts a worker in each place that is wanted, and returns all by rank. The first call waits for every node.
// A later one follows the closing of the last one's workers, and does without the nodes that are not back at once.
func (l *Leader) Muster(ctx context.Context, wanted func(place string) bool) ([]*Worker, error) {
	guests, err := l.lobby.admit(ctx, wanted, l.due())
	if err != nil {
		return nil, err
	}
	h := &hub{parts: map[int]map[int][]byte{}}
	var seats []Seat
	for i := 0; i < l.config.Ranks && err == nil; i++ {
		if !wanted(place(0, i)) {
			continue
		}
		rank := len(seats)
		var p *process
		if p, err = spawn(l.config.Command(i), func(line string) { l.config.Output(rank, line) }); err == nil {
			h.workers = append(h.workers, newWorker(p.wire, p, hostname(), 0, i))
			seats = append(seats, Seat{Local: rank, Address: ownAddress(guests)})
		}
	}
	for i, g := range guests {
		first := slices.IndexFunc(guests, func(other *guest) bool { return other.Node == g.Node })
		h.workers = append(h.workers, newWorker(g.wire, nil, g.Host, g.Node, g.Local))
		seats = append(seats, Seat{Local: i - first, Address: g.Address})
	}
	for rank, w := range h.workers {
		seat := seats[rank]
		seat.Rank, seat.Ranks, seat.Patience, seat.Barred = rank, len(seats), l.config.Patience, l.barred
		w.start(h, seat, l.config)
	}
	if l.workers = h.workers; err != nil {
		return nil, errors.Join(err, CloseAll(h.workers, err))
	}
	return h.workers, nil
}

// How long a node may take to join again, once its workers are closed. One that is later only cuts the next group's start short.
// Silence has cost the group its patience already: if it was only a worker's, that worker's node is back at once.
const rejoining, rejoiningAfterSilence = 500 * time.Millisecond, 100 * time.Millisecond

// due returns the time by which each node of the last muster should be back.
func (l *Leader) due() map[int]time.Time {
	due := map[int]time.Time{}
	for _, w := range l.workers {
		by := w.closed.Add(rejoining)
		if errors.Is(context.Cause(w.ctx), errSilent) {
			by = w.closed.Add(rejoiningAfterSilence)
		}
		if earliest, ok := due[w.node]; !ok || by.Before(earliest) {
			due[w.node] = by
		}
	}
	return due
}

// Everywhere has Muster fill every place.
func Everywhere(string) bool { return true }

func place(node, local int) string { return fmt.Sprint(node, ".", local) }

// Returned receives when a node has joined that has no worker in the last muster.
func (l *Leader) Returned() <-chan struct{} { return l.lobby.returned }

// GiveWay follows the closing of a muster's workers. It reports whether one had ended while it tried a transport, which is
// then barred to later workers.
func (l *Leader) GiveWay() bool {
	for rank, w := range l.workers {
		if w.death != nil && !slices.Contains(l.barred, w.trying) {
			l.config.Log.Warn("a transport ended its worker, so the next is tried", "transport", w.trying, "rank", rank, "host", w.host, "why", w.death)
			l.barred = append(l.barred, w.trying)
			return true
		}
	}
	return false
}

// Close follows that of the workers. It sends away the nodes that wait, and tells them why unless all is well.
func (l *Leader) Close(cause error) { l.lobby.close(cause) }

// CloseAll closes workers at the same time.
func CloseAll(workers []*Worker, cause error) (err error) {
	errs := make(chan error)
	for _, w := range workers {
		go func() { errs <- w.Close(cause) }()
	}
	for range workers {
		err = errors.Join(err, <-errs)
	}
	return err
}

func hostname() string {
	name, _ := os.Hostname() // it serves only people
	return cmp.Or(name, "an unnamed host")
}
