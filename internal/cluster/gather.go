package cluster

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"sync"

	"github.com/shunt/shunt/ep"
)

// Group returns the group of the first ranks, of which this must be one.
func (m *Member) Group(ranks int, log *slog.Logger) ep.Group {
	return ep.Group{Rank: m.Rank, Ranks: ranks, Address: m.Address, Patience: m.Patience, Log: log, Gather: func(ctx context.Context, mine []byte) (all [][]byte, err error) {
		// A rank that leaves one gather is out of step for all later ones.
		defer context.AfterFunc(ctx, func() { m.gathered.cancel(context.Cause(ctx)) })()
		if err := context.Cause(m.gathered.ctx); err != nil {
			return nil, err
		}
		if err := m.wire.writeJSON(kindGather, gatherPart{ranks, mine}); err != nil {
			return nil, err
		}
		body, err := m.gathered.Receive()
		if err == nil {
			err = json.Unmarshal(body, &all)
		}
		return all, err
	}}
}

// gatherPart is what a rank gives to a gather among the first Ranks.
type gatherPart struct {
	Ranks int
	Data  []byte
}

// hub completes the workers' gathers.
type hub struct {
	workers []*Worker

	mu    sync.Mutex
	parts map[int]map[int][]byte // by the size of the group, then rank
}

func (h *hub) add(rank int, body []byte) error {
	var part gatherPart
	if err := json.Unmarshal(body, &part); err != nil || part.Ranks <= rank || part.Ranks > len(h.workers) {
		return errors.New("a malformed gather came")
	}
	h.mu.Lock()
	parts := h.parts[part.Ranks]
	if parts == nil {
		parts = map[int][]byte{}
		h.parts[part.Ranks] = parts
	}
	parts[rank] = part.Data
	complete := len(parts) == part.Ranks
	if complete {
		delete(h.parts, part.Ranks)
	}
	h.mu.Unlock()
	if !complete {
		return nil
	}
	all := make([][]byte, len(parts))
	for rank := range all {
		all[rank] = parts[rank]
	}
	for _, w := range h.workers[:len(all)] {
		_ = w.wire.writeJSON(kindGather, all) // its own reader finds out why not
	}
	return nil
}

// lose fails every gather from now on, unless the rank ended well.
func (h *hub) lose(rank int, cause error) {
	if errors.Is(cause, io.EOF) {
		return
	}
	for other, w := range h.workers {
		if other != rank {
			_ = w.wire.write(kindBroken, fmt.Appendf(nil, "rank %d on %s: %v", rank, h.workers[rank].host, cause))
		}
	}
}
