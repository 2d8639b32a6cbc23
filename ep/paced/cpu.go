package paced

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/ep/internal/picks"
	"github.com/shunt/shunt/ep/internal/wire"
	"github.com/shunt/shunt/internal/host"
	"github.com/shunt/shunt/ops"
)

// connectCPUs returns links that have only their wires and staging, and all windows.
func (n *Network) connectCPUs(_ context.Context, members []ep.Member, nics []*nic) (links []ep.Link, windows []ops.Tensor, err error) {
	memory, c := &host.Device{}, members[0].Config
	n.owners, windows = append(n.owners, memory), make([]ops.Tensor, len(members))
	for rank := range members {
		traffic, err := wire.Survey(c, rank, c.DomainOf(rank))
		if err != nil {
			return nil, nil, err
		}
		link := ep.Link{Wire: hostWire{nics[rank], windows}}
		if windows[rank], err = memory.Alloc(ops.U8, c.WindowSize()); err != nil {
			return nil, nil, err
		}
		if link.Staging, err = memory.Alloc(ops.U8, traffic.Staging); err != nil {
			return nil, nil, err
		}
		links = append(links, link)
	}
	return links, windows, nil
}

// hostWire copies the picked bytes of a message from the staging to the peer's window.
type hostWire struct {
	nic     *nic
	windows []ops.Tensor
}

func (w hostWire) Send(batch ep.Batch) []ops.Op {
	return []ops.Op{ops.Call{Do: func() {
		for i := range batch.Messages {
			w.nic.post(time.Now(), w.transferOf(&batch.Messages[i]))
		}
	}}}
}

func (w hostWire) transferOf(m *ep.Message) (t transfer) {
	type run struct{ to, from []byte }
	var runs []run
	window, flag := w.windows[m.Peer].Host, picks.Flag(m)
	for segment, r := range picks.Runs(m) {
		runs, t.bytes = append(runs, run{window[r.To:], segment.Data.Host[r.Start:r.End]}), t.bytes+r.End-r.Start
	}
	t.copyRows = func() error {
		for _, r := range runs {
			copy(r.to, r.from)
		}
		return nil
	}
	t.storeFlag = func() error {
		ops.Elems[atomic.Uint64](window[m.FlagOffset:])[0].Store(flag)
		return nil
	}
	return t
}

func (hostWire) Flush(ep.Batch) []ops.Op             { return nil }
func (hostWire) Verify(ep.Batch, ops.Await) []ops.Op { return nil }
