// Package cluster starts a worker process for each rank, on one node or several, and connects each to the leader.
//
//	node 0:  Lead   ── socket ── Attach (a worker)
//	          │ TLS, a connection for each rank
//	node 1:  Follow ── socket ── Attach (a worker)
//
// It carries messages that it does not read, the gathers of an ep.Group, and what the workers print. It notices a worker
// that ends or falls silent, and no worker outlives the process that started it.
package cluster

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"os"
	"os/exec"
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
	// Local counts among the Locals ranks of its node.
	Local, Locals int
	// Address is the IP address at which other nodes reach it. On one node it is empty.
	Address string
}

// Lead waits for the other nodes, starts this node's workers, and returns all by rank. The caller closes each.
func Lead(ctx context.Context, c Config) ([]*Worker, error) {
	var guests []*guest
	if c.Nodes.Count > 1 {
		var err error
		if guests, err = admit(ctx, c); err != nil {
			return nil, err
		}
	}
	h := &hub{parts: map[int]map[int][]byte{}}
	var seats []Seat
	var err error
	for i := 0; i < c.Ranks && err == nil; i++ {
		var p *process
		if p, err = spawn(c.Command(i), func(line string) { c.Output(i, line) }); err == nil {
			h.workers = append(h.workers, newWorker(p.wire, p, hostname()))
			seats = append(seats, Seat{Local: i, Locals: c.Ranks, Address: ownAddress(guests)})
		}
	}
	for _, g := range guests {
		h.workers = append(h.workers, newWorker(g.wire, nil, g.Host))
		seats = append(seats, Seat{Local: g.Local, Locals: g.Locals, Address: g.Address})
	}
	for rank, w := range h.workers {
		seats[rank].Rank, seats[rank].Ranks = rank, len(seats)
		w.start(h, seats[rank], c)
	}
	if err != nil {
		return nil, errors.Join(err, CloseAll(h.workers, err))
	}
	return h.workers, nil
}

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
