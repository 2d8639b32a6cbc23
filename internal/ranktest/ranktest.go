// Package ranktest runs part of a test on ranks that are real processes.
//
// Each rank is the test binary, started again to run the calling test alone. So what a test does before Run happens in
// every process, and a test or subtest may call Run once. No TestMain is needed.
package ranktest

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/internal/cluster"
)

// Options describe the processes. All but Ranks are optional.
type Options struct {
	Ranks int
	// Env returns a rank's own variables, as NAME=value.
	Env func(rank int) []string
	// Prefix returns a command that a rank is run through, such as ip netns exec NAME.
	Prefix func(rank int) []string
	// Address returns a rank's ep.Group.Address.
	Address func(rank int) string
}

// IsRank reports whether this process is a rank, and not the test that started it.
func IsRank() bool { return cluster.IsWorker() }

// Run calls f on every rank, and returns when all have ended. The test fails if a rank does, which ends the others. It is
// skipped if a rank is. What they print goes to its log.
func Run(t *testing.T, o Options, f func(t *testing.T, g ep.Group)) {
	t.Helper()
	run(t, o, func(group func(ranks int) ep.Group) { f(t, group(o.Ranks)) })
}

func run(t *testing.T, o Options, f func(group func(ranks int) ep.Group)) {
	t.Helper()
	if !IsRank() {
		lead(t, o)
		return
	}
	m, err := cluster.Attach()
	if err != nil {
		t.Fatal(err)
	}
	if o.Address != nil {
		m.Address = o.Address(m.Rank)
	}
	t.Cleanup(func() {
		var verdict error
		if t.Failed() {
			verdict = errors.New("it failed")
		} else if t.Skipped() {
			_ = m.Send([]byte("skipped")) // the leader notices a broken connection
		}
		m.Close(verdict)
	})
	log := slog.New(slog.NewTextHandler(os.Stderr, nil))
	f(func(ranks int) ep.Group { return m.Group(ranks, log) })
}

func lead(t *testing.T, o Options) {
	t.Helper()
	leader, err := cluster.Lead(cluster.Config{
		Ranks: o.Ranks, Patience: time.Minute, Command: func(rank int) *exec.Cmd { return command(t, o, rank) },
		Output: func(rank int, line string) {
			if !strings.HasPrefix(line, "=== ") {
				t.Logf("rank %d: %s", rank, line)
			}
		},
	})
	if err != nil {
		t.Fatal(err)
	}
	defer leader.Close(nil)
	workers, err := leader.Launch(t.Context(), cluster.Everywhere)
	if err != nil {
		t.Fatal(err)
	}
	var receivers sync.WaitGroup
	ends, skips := make(chan error, o.Ranks), make(chan bool, o.Ranks)
	for rank, w := range workers {
		receivers.Go(func() {
			_, err := w.Receive()
			for ; err == nil; _, err = w.Receive() {
				skips <- true
			}
			if errors.Is(err, io.EOF) {
				err = nil
			} else {
				t.Errorf("rank %d: %v", rank, err)
			}
			ends <- err
		})
	}
	for i := 0; i < o.Ranks && err == nil && len(skips) == 0; i++ {
		err = <-ends
	}
	if err := cluster.CloseAll(workers, nil); err != nil { // a cause would kill them before they have printed theirs
		t.Error(err)
	}
	receivers.Wait()
	if len(skips) > 0 && !t.Failed() {
		t.Skip("a rank skipped the test")
	}
}

func command(t *testing.T, o Options, rank int) *exec.Cmd {
	binary, err := os.Executable()
	if err != nil {
		t.Fatal(err)
	}
	var levels, args []string
	for name := range strings.SplitSeq(t.Name(), "/") {
		levels = append(levels, "^"+regexp.QuoteMeta(name)+"$")
	}
	// The further levels of -run pick among the ranks' subtests. With alternatives, those may be meant for another test.
	if asked := flag.Lookup("test.run").Value.String(); !strings.Contains(asked, "|") && strings.Count(asked, "/") >= len(levels) {
		levels = append(levels, strings.Split(asked, "/")[len(levels):]...)
	}
	if o.Prefix != nil {
		args = o.Prefix(rank)
	}
	args = append(args, binary, "-test.v", "-test.run="+strings.Join(levels, "/"))
	if testing.Short() {
		args = append(args, "-test.short")
	}
	if deadline, ok := t.Deadline(); ok { // a rank that hangs prints its stacks while the test can still log them
		args = append(args, fmt.Sprint("-test.timeout=", time.Until(deadline)*9/10))
	}
	cmd := exec.Command(args[0], args[1:]...)
	if o.Env != nil {
		cmd.Env = append(os.Environ(), o.Env(rank)...)
	}
	return cmd
}
