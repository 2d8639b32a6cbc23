// Package peer is the transport between ranks that can address each other's memory: CPU ranks in one process,
// ranks that share a GPU, and GPUs with peer access.
package peer

import (
	"fmt"

	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/ops"
)

// mapper is a back end whose kernels reach another's memory only once that has been arranged.
type mapper interface {
	MapPeer(peer ops.Backend) error
}

// Connect allocates a window on each back end, and returns each rank's link. Close no back end while
// another may still write to its window.
func Connect(backends []ops.Backend, windowSize int) ([]ep.Link, error) {
	links, windows := make([]ep.Link, len(backends)), make([]ops.Tensor, len(backends))
	for rank, b := range backends {
		for other, peer := range backends {
			if err := reach(b, peer); err != nil {
				return nil, fmt.Errorf("rank %d cannot write to rank %d: %w", rank, other, err)
			}
		}
		var err error
		if windows[rank], err = b.Alloc(ops.U8, windowSize); err != nil {
			return nil, fmt.Errorf("rank %d's window: %w", rank, err)
		}
		links[rank] = ep.Link{Rank: rank, Windows: windows}
	}
	return links, nil
}

func reach(from, to ops.Backend) error {
	if m, ok := from.(mapper); ok {
		return m.MapPeer(to)
	}
	if here, there := from.Info().Device, to.Info().Device; here != there {
		return fmt.Errorf("%s has no access to the memory of %s", here, there)
	}
	return nil
}
