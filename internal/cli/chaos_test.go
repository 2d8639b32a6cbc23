package cli

import (
	"context"
	"flag"
	"maps"
	"math/rand/v2"
	"net"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/shunt/shunt/internal/e2e/scripted"
)

var (
	chaosFaults = flag.Int("chaos.faults", 5, "the faults that TestChaos puts in")
	chaosSeed   = flag.Uint64("chaos.seed", 222, "the seed of their order; the default begins with a good mix")
	chaosPause  = flag.Duration("chaos.pause", 0, "fail if the tokens stop for longer")
	chaosModel  = flag.String("chaos.model", "qwen3_5_moe", "the folder in models/testdata/drafts that TestChaos/together serves")
)

// chaos is a leader with two workers and a second node with one, under load.
type chaos struct {
	*rig
	chaosSetup
	model    string // its folder
	random   *rand.Rand
	follower *nodeProcess
	follow   func() *nodeProcess

	events, replies  atomic.Int64
	lastEvent, pause atomic.Int64 // in nanoseconds; the longest between two events
}

const (
	chaosTimeout = time.Second
	// outage outlasts every deadline.
	outage = 3 * chaosTimeout
)

// faults returns each kind by name. It gets the worker that has reached the phase.
func (c *chaos) faults() map[string]func(worker int) {
	signal := func(pid int, s syscall.Signal) { _ = syscall.Kill(pid, s) } // an earlier fault may have ended it
	all := map[string]func(int){
		"kill a worker":   func(worker int) { signal(worker, syscall.SIGKILL) },
		"freeze a worker": func(worker int) { signal(worker, syscall.SIGSTOP) },
		"kill a node":     func(int) { _ = c.follower.Process.Kill() },
		"freeze a node": func(int) {
			node := c.follower.Process
			_ = node.Signal(syscall.SIGSTOP)
			time.AfterFunc(outage, func() { _ = node.Signal(syscall.SIGCONT) })
		},
	}
	for name, l := range map[string]*link{"the nodes' link": &c.control, "the ranks' link": &c.data} {
		all["cut "+name] = func(int) { l.next.Store(new(func(_ []byte, conn net.Conn) { conn.Close() })) }
		all["slow "+name] = func(int) { l.slowTil.Store(time.Now().Add(chaosTimeout / 2).UnixNano()) }
		all["corrupt "+name] = func(int) {
			bit := c.random.Int()
			l.next.Store(new(func(data []byte, _ net.Conn) { data[bit/8%len(data)] ^= 1 << (bit % 8) }))
		}
	}
	// A node is out of reach as a whole. Between ranks one connection falls silent, and a new group makes new ones.
	all["silence the nodes' link"] = func(int) { c.control.silentTil.Store(time.Now().Add(outage).UnixNano()) }
	all["silence the ranks' link"] = func(int) { c.data.next.Store(new(func([]byte, net.Conn) { time.Sleep(outage) })) }
	return all
}

func (c *chaos) event() {
	now := time.Now().UnixNano()
	if last := c.lastEvent.Swap(now); last > 0 && now-last > c.pause.Load() {
		c.pause.Store(now - last)
	}
	c.events.Add(1)
}

// flow waits for tokens that were computed after the call.
func (c *chaos) flow() {
	events := c.events.Load()
	c.until("tokens flow", func() bool { return c.events.Load() > events+20 })
}

// heal waits until every fault has struck and passed, and all three ranks serve.
func (c *chaos) heal() {
	// A node that has ended is started again once the survivors serve. Until then nothing passes its link for a fault to strike.
	await := func(what string, done func() bool) {
		c.until(what, func() bool {
			if closed(c.follower.exited) {
				c.flow()
				c.follower = c.follow()
			}
			return done()
		})
	}
	await("the faults have passed", func() bool {
		now := time.Now().UnixNano()
		return c.control.next.Load() == nil && c.data.next.Load() == nil && now > max(c.control.slowTil.Load(), c.data.slowTil.Load())
	})
	for whole := false; !whole; {
		c.flow()
		recoveries := c.logged("recovered")
		whole = len(recoveries) == 0 || recoveries[len(recoveries)-1].Get("ranks").Int() == 3
		if !whole {
			await("the node is taken back", func() bool { return len(c.logged("recovered")) > len(recoveries) })
		}
	}
}

// chaosSetup is what the disturbed server runs, besides two-batch overlap and moving experts.
type chaosSetup struct {
	checkpoint string // in models/testdata
	drafter    string
	// sharesCaches adds the tiers in host memory and on disk, and a second server to hand caches to and take them from.
	sharesCaches bool
}

// counters returns the metrics that must rise, lest a feature be on and never used.
func (s chaosSetup) counters() []string {
	all := []string{"shunt_overlapped_steps_total", "shunt_drafted_tokens_total"}
	if s.sharesCaches {
		all = append(all, "shunt_accepted_tokens_total",
			"shunt_kv_transfer_handed_total", "shunt_kv_transfer_taken_total",
			`shunt_tier_cached_tokens_total.*tier="host"`, `shunt_tier_cached_tokens_total.*tier="disk"`)
	}
	return all
}

// TestChaos holds every reply to that of an undisturbed process with one rank, no drafts and no tiers. Each kind of fault meets each phase
// of a step once in 96 turns, or 108 with a draft layer. Most turns put in a second fault, and each kind meets each phase of a recovery once in 60 of those.
func TestChaos(t *testing.T) {
	t.Parallel()
	for name, setup := range map[string]chaosSetup{
		"plain":    {checkpoint: "granitemoe", drafter: "ngram"},
		"together": {checkpoint: "drafts/" + *chaosModel, drafter: "mtp", sharesCaches: true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := &chaos{rig: newRig(t), chaosSetup: setup, random: rand.New(rand.NewPCG(*chaosSeed, 0))}
			c.report(c.run())
		})
	}
}

// serve starts a server, or one of its nodes.
func (c *chaos) serve(flags ...string) *nodeProcess {
	return c.start("", append([]string{"serve", c.model, "--port", "0", "--deterministic"}, flags...)...)
}

// undisturbed returns the reply to each request.
func (c *chaos) undisturbed() map[string]string {
	alone, replies := c.serve(), map[string]string{}
	for _, body := range requests() {
		replies[body] = must(stream(c.Context(), c.url(1), body, func() {}))
	}
	must(0, alone.Process.Signal(syscall.SIGTERM))
	return replies
}

// startNodes returns the leader, once it is the second server to be ready.
func (c *chaos) startNodes() *nodeProcess {
	address, _ := freeAddress()
	disks := c.TempDir()
	node := func(rank, leader string) *nodeProcess {
		host, port, _ := net.SplitHostPort(leader)
		flags := []string{"--ep-size", "3", "--ep-transport", "tcp", "--ep-timeout", chaosTimeout.String(), "--max-restarts", "9999",
			"--speculate", c.drafter, "--redundant-experts", "2", "--rebalance-every", "100ms",
			"--dbo-decode-token-threshold", "2", "--dbo-prefill-token-threshold", "2", // each recovery begins a trial, with steps whole and in halves
			"--max-num-seqs", "6", "--max-num-batched-tokens", "264", "--nnodes", "2", "--node-rank", rank, "--master-addr", host, "--master-port", port}
		if c.sharesCaches { // both tiers are so small that they evict
			flags = append(flags, "--kv-transfer", "--cache-host-gib", "0.02", "--cache-dir", filepath.Join(disks, rank), "--cache-disk-gib", "0.1")
		}
		return c.serve(flags...)
	}
	leader, proxy := node("0", address), c.control.proxy(c.T, address)
	c.follow = func() *nodeProcess { return node("1", proxy) }
	c.follower = c.follow()
	c.url(2)
	return leader
}

// route is a way for a request to take through the servers.
type route func(ctx context.Context, body string) (reply string, err error)

// routes starts the second server, if there is one. Only the disturbed server's tokens count as events.
func (c *chaos) routes() []route {
	url := c.url(2)
	direct := func(ctx context.Context, body string) (string, error) { return stream(ctx, url, body, c.event) }
	if !c.sharesCaches {
		return []route{direct, direct}
	}
	c.serve("--speculate", c.drafter, "--kv-transfer", "--cache-host-gib", "0.05", "--max-num-seqs", "4")
	other := c.url(3)
	return []route{
		direct,
		func(ctx context.Context, body string) (string, error) {
			return handOver(ctx, other, url, body, c.event)
		},
		func(ctx context.Context, body string) (string, error) {
			return handOver(ctx, url, other, body, func() {})
		},
	}
}

// load has a client send each request by each route, again and again. The function that it returns lets their last replies end.
func (c *chaos) load(want map[string]string) (stop func()) {
	var clients sync.WaitGroup
	var enough atomic.Bool
	c.Cleanup(clients.Wait)
	ctx := c.Context()
	for i, send := range c.routes() {
		for j, body := range requests() {
			salts := salter{random: rand.New(rand.NewPCG(uint64(i), uint64(j))), client: i}
			clients.Go(func() {
				for !enough.Load() && ctx.Err() == nil {
					salted := body
					if c.sharesCaches {
						salted = salts.salt(body)
					}
					if got, err := send(ctx, salted); got != want[body] && ctx.Err() == nil {
						c.Errorf("request %d by route %d:\n got %s (%v)\nwant %s", j, i, got, err, want[body])
						return
					}
					c.replies.Add(1)
				}
			})
		}
	}
	return func() {
		enough.Store(true)
		clients.Wait()
	}
}

// run returns the pauses by kind of fault.
func (c *chaos) run() map[string][]time.Duration {
	c.model = scripted.FolderOf(c.T, c.checkpoint)
	want := c.undisturbed()
	leader := c.startNodes()
	stop := c.load(want)
	pauses := c.strike(*chaosFaults)
	for _, counter := range c.counters() {
		risen := regexp.MustCompile(`(?m)^` + counter + `\S* [1-9].*`)
		c.until(counter+" has risen", func() bool { return risen.MatchString(c.metrics(2)) })
		c.Log(risen.FindString(c.metrics(2)))
	}
	stop()
	must(0, leader.Process.Signal(syscall.SIGTERM))
	c.exits(leader, 0)
	c.exits(c.follower, 0)
	return pauses
}

func (c *chaos) report(pauses map[string][]time.Duration) {
	c.Logf("%d faults, %d recoveries and %d replies. The pauses, noticing included:", *chaosFaults, len(c.logged("recovered")), c.replies.Load())
	for _, name := range slices.Sorted(maps.Keys(pauses)) {
		p := slices.Sorted(slices.Values(pauses[name]))
		c.Logf("%-26s %3d times, median %v, longest %v", name, len(p), p[len(p)/2], p[len(p)-1])
		if *chaosPause > 0 && p[len(p)-1] > *chaosPause {
			c.Errorf("that is over %v", *chaosPause)
		}
	}
}

// strike puts in faults, and returns the pauses by kind.
func (c *chaos) strike(n int) map[string][]time.Duration {
	faults, pauses := c.faults(), map[string][]time.Duration{}
	kinds, phases := slices.Sorted(maps.Keys(faults)), stepPhases
	if c.drafter == "mtp" {
		phases = append(slices.Clip(phases), draftPhase)
	}
	turns, seconds := c.random.Perm(len(kinds)*len(phases)), c.random.Perm(len(kinds)*len(recoveryPhases))
	c.flow()
	for turn := 0; n > 0; turn++ {
		i := turns[turn%len(turns)]
		kind, phase := kinds[i%len(kinds)], phases[i/len(kinds)]
		second, secondPhase := kinds[seconds[0]%len(kinds)], recoveryPhases[seconds[0]/len(kinds)]
		harmless, again := strings.HasPrefix(kind, "slow"), c.random.IntN(4) > 0 && n > 1
		failures := len(c.logged("a rank has failed"))
		c.pause.Store(0)

		c.Logf("%s at %s", kind, phase)
		var sprungAgain <-chan struct{}
		first := faults[kind]
		sprung := c.at(phase, 1+c.random.IntN(12), func(worker int) {
			if again && !harmless {
				sprungAgain = c.duringRecovery(secondPhase, faults[second])
			}
			first(worker)
		})
		c.until("the phase is reached", func() bool { return closed(sprung) })
		if n--; sprungAgain != nil {
			c.Logf("  and %s at %s", second, secondPhase)
			c.until("a recovery reaches the phase", func() bool { return closed(sprungAgain) })
			n, kind, seconds = n-1, "two faults", append(seconds[1:], seconds[0])
		}
		c.until("the fault is noticed", func() bool { return harmless || len(c.logged("a rank has failed")) > failures })
		c.heal()
		pause := time.Duration(c.pause.Load()).Round(time.Millisecond)
		c.Logf("  paused %v", pause)
		pauses[kind] = append(pauses[kind], pause)
	}
	return pauses
}

// duringRecovery acts when a worker that has started since the call reaches a phase.
func (c *chaos) duringRecovery(phase string, act func(pid int)) <-chan struct{} {
	var started sync.Map
	var once sync.Once
	sprung := make(chan struct{})
	c.trap.Store(new(func(a arrival) {
		if a.Phase == "open" {
			started.Store(a.PID, true)
		}
		if _, fresh := started.Load(a.PID); fresh && a.Phase == phase {
			once.Do(func() {
				act(a.PID)
				close(sprung)
			})
		}
	}))
	return sprung
}
