package cli

import (
	"log/slog"
	"strings"
	"testing"

	"github.com/shunt/shunt/engine"
	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/internal/cluster"
	"github.com/shunt/shunt/internal/ranktest"
	"github.com/shunt/shunt/ops"
)

// NCCL does not open on the CPU, and tcp is made to fail its check.
func TestFailedTransportsGiveWay(t *testing.T) {
	ranktest.Run(t, ranktest.Options{Ranks: 2}, func(t *testing.T, g ep.Group) {
		var log strings.Builder
		w := &worker{
			Member: &cluster.Member{Seat: cluster.Seat{Rank: g.Rank, Ranks: g.Ranks}}, job: job{Slot: slot{Threads: 1}}, flags: &rankFlags{}, group: g,
			announce: slog.New(slog.NewTextHandler(&log, nil)), options: []ep.Option{{Transport: "nccl"}, {Transport: "tcp"}, {Transport: "peer"}},
		}
		err := w.withTransport(t.Context(), func(_ ops.Backend, transport ep.Transport) error {
			if len(transport.Domains()) > 1 {
				return engine.ErrTransport
			}
			return nil
		})
		for _, want := range []string{"transport=nccl next=tcp why=", `transport=tcp next=peer why="the trial exchange failed"`} {
			if err != nil || !strings.Contains(log.String(), want) {
				t.Errorf("got %v, and no %q in\n%s", err, want, &log)
			}
		}
	})
}
