// Package paced is a transport for measuring: it puts a wire of a set rate between the domains of ranks in one process, which share a
// GPU or the CPU. Each rank has a goroutine for a NIC, which sends its messages in order while the rank goes on.
//
// On a GPU, the copy engines take each message out to pinned host memory and back. All ranks share the card's bus, so together they
// cannot be faster than that. No figure from this wire is one of a network.
//
// Those copies may share a queue with the ranks' own. So a Read that is queued behind an exchange can hold up the rows for which that
// waits, until the deadline. ops.Download waits first, and cannot.
package paced

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"
	"sync"

	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/ops"
)

// Network is the wire between the ranks of a group.
type Network struct {
	// Lockstep holds a GPU rank's n-th message back until all ranks have an n-th, so its domains must be of one size. Without
	// it, ranks that share a card fall out of step, and each computes while another waits, which hides any wire. Set it before Connect.
	Lockstep bool

	rate    float64
	owners  []io.Closer   // of the memory that the NICs touch
	streams []ops.Backend // those of them whose copies may still be writing to another's
	stop    context.CancelFunc
	running sync.WaitGroup
}

// New returns a network on which each rank sends so many bytes a second.
func New(bytesPerSecond float64) *Network { return &Network{rate: bytesPerSecond} }

// Connect is peer.Connect for ranks that can map only the windows of their own domain. It serves one group.
func (n *Network) Connect(members []ep.Member) ([]ep.Link, error) {
	if err := n.check(members); err != nil {
		return nil, err
	}
	ctx, stop := context.WithCancel(context.Background())
	n.stop = stop
	c, nics := members[0].Config, make([]*nic, len(members))
	for rank, m := range members {
		nics[rank] = newNIC(n.rate, m.Backend.Abort)
		n.running.Go(func() { nics[rank].run(ctx) })
	}
	connect := n.connectGPUs
	if members[0].Backend.Info().Host {
		connect = n.connectCPUs
	}
	links, windows, err := connect(ctx, members, nics)
	for rank := range links {
		d := c.DomainOf(rank)
		links[rank].Config, links[rank].Rank, links[rank].Windows = c, rank, make([]ops.Tensor, len(members))
		copy(links[rank].Windows[d.First:][:d.Size], windows[d.First:])
	}
	return links, err
}

func (n *Network) check(members []ep.Member) error {
	var configs []ep.Config
	for _, m := range members {
		configs = append(configs, m.Config)
	}
	switch err := ep.Agree(configs); {
	case err != nil:
		return err
	case n.stop != nil:
		return errors.New("a paced network serves one group, and has one")
	case !(n.rate >= 1) || math.IsInf(n.rate, 1):
		return fmt.Errorf("the wire's rate is %g bytes a second, and must be finite and at least 1", n.rate)
	case len(configs[0].Domains) < 2:
		return errors.New("a paced wire runs between domains, and the group has one")
	case n.Lockstep && slices.Min(configs[0].Domains) != slices.Max(configs[0].Domains):
		return fmt.Errorf("a wire in lockstep needs domains of one size, and they have %v ranks", configs[0].Domains)
	}
	device := members[0].Backend.Info().Device
	if rank := slices.IndexFunc(members, func(m ep.Member) bool { return m.Backend.Info().Device != device }); rank >= 0 {
		return fmt.Errorf("a paced wire is for ranks that share a device, but rank 0 is on %s and rank %d on %s", device, rank, members[rank].Backend.Info().Device)
	}
	return nil
}

// Close ends the NICs and frees the windows. Call it once the ranks have no work left, even if Connect has failed. Their back ends may
// be closed before it.
func (n *Network) Close() (err error) {
	if n.stop != nil {
		n.stop()
	}
	n.running.Wait()
	for _, stream := range n.streams {
		err = errors.Join(err, ops.Wait(stream))
	}
	for _, owner := range n.owners {
		err = errors.Join(err, owner.Close())
	}
	n.owners, n.streams = nil, nil
	return err
}
