package ranktest

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"
	"testing"

	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/ep/conformance"
	"github.com/shunt/shunt/ops"
)

// Suite is a transport, and the part of the conformance suite that it is held to.
type Suite struct {
	// Backend opens a rank's back end for one case, as the functions of backendtest do.
	Backend func(*testing.T) ops.Backend
	Open    func(context.Context, ops.Backend, ep.Group) (ep.Transport, error)
	// Select picks among the cases for which there are enough ranks. The default is all of those.
	Select func(conformance.Case) bool
	// Exchanges is the length of the stress test, on all ranks. The default is 60, and a negative number leaves it out.
	// $SHUNT_EXCHANGES overrules the length.
	Exchanges int
	// Reconnects says that the transport's Connect may be called again. One back end and one transport then serve all cases, which
	// are those of exactly so many ranks.
	Reconnects bool
}

// Named returns a Select for the cases whose names contain one of some texts, such as "replicas" or "/low latency".
// With no texts, it leaves only the stress test.
func Named(texts ...string) func(conformance.Case) bool {
	return func(c conformance.Case) bool {
		return slices.ContainsFunc(texts, func(text string) bool { return strings.Contains(c.Name, text) })
	}
}

// Conformance is Run for a suite. The same processes serve all cases: unless the transport reconnects, each case opens and
// closes it on as many of the first ranks as it needs. A case's domains are divided by the transport's.
func Conformance(t *testing.T, o Options, s Suite) {
	t.Helper()
	cases := slices.DeleteFunc(conformance.Cases(), func(c conformance.Case) bool {
		ranks := c.Config.Placement.Ranks()
		return ranks > o.Ranks || ranks < o.Ranks && s.Reconnects || s.Select != nil && !s.Select(c)
	})
	if len(cases) == 0 && s.Exchanges < 0 {
		t.Fatalf("no case is selected for %d ranks", o.Ranks)
	}
	run(t, o, func(group func(int) ep.Group) {
		if s.Reconnects {
			defer s.openOnce(t, group(o.Ranks))()
		}
		each := func(name string, config ep.Config, check check) {
			if g := group(config.Placement.Ranks()); g.Rank < g.Ranks {
				skipped := false
				if !t.Run(name, func(t *testing.T) {
					defer func() { skipped = t.Skipped() }()
					if err := s.check(t.Context(), s.Backend(t), g, config, check); err != nil {
						t.Fatal(err)
					}
				}) {
					t.FailNow()
				} else if skipped {
					t.SkipNow()
				}
			}
			if err := group(o.Ranks).Barrier(t.Context(), nil); err != nil {
				t.Fatal(err)
			}
		}
		for _, c := range cases {
			each(c.Name, c.Config, func(b ops.Backend, link ep.Link, ready conformance.Barrier) error {
				c.Config = link.Config
				return c.Check(b, link, ready)
			})
		}
		if s.Exchanges < 0 {
			return
		}
		for name, config := range conformance.StressConfigs(ep.DomainsOf((o.Ranks+1)/2, o.Ranks)...) {
			each(name, config, func(b ops.Backend, link ep.Link, ready conformance.Barrier) error {
				return conformance.Stress(b, link, ready, conformance.Exchanges(cmp.Or(s.Exchanges, 60)))
			})
		}
	})
}

// openOnce makes Backend and Open return the same every time, and returns the function that closes the transport.
func (s *Suite) openOnce(t *testing.T, g ep.Group) (closeTransport func()) {
	b := s.Backend(t)
	transport, err := s.Open(t.Context(), b, g)
	if err != nil {
		t.Fatal(err)
	}
	s.Backend = func(*testing.T) ops.Backend { return b }
	s.Open = func(context.Context, ops.Backend, ep.Group) (ep.Transport, error) { return keptOpen{transport}, nil }
	return func() {
		if err := transport.Close(); err != nil {
			t.Error(err)
		}
	}
}

type keptOpen struct{ ep.Transport }

func (keptOpen) Close() error { return nil }

type check func(ops.Backend, ep.Link, conformance.Barrier) error

func (s Suite) check(ctx context.Context, b ops.Backend, g ep.Group, config ep.Config, check check) (err error) {
	transport, err := s.Open(ctx, b, g)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, transport.Close()) }()
	config.Domains = ep.Refine(config.Domains, transport.Domains())
	link, err := transport.Connect(ctx, config)
	if err != nil {
		return err
	}
	barrier := func() error { return g.Barrier(ctx, nil) }
	if err := check(b, link, barrier); err != nil {
		return err
	}
	return barrier() // nobody writes to a window any more
}
