package cli

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/tidwall/gjson"
)

// rig runs shunt's nodes as processes, and sees each phase of their workers.
type rig struct {
	*testing.T
	socket        string
	control, data link // between the nodes, and between tcp ranks
	trap          atomic.Pointer[func(arrival)]

	mu  sync.Mutex
	log []string // of all nodes
}

func newRig(t *testing.T) *rig {
	r := &rig{T: t, socket: filepath.Join(t.TempDir(), "rig")}
	accept(t, must(net.Listen("unix", r.socket)), func(worker net.Conn) {
		for in, out := json.NewDecoder(worker), json.NewEncoder(worker); ; {
			var a arrival
			if in.Decode(&a) != nil {
				return
			}
			if a.Address != "" {
				a.Address = r.data.proxy(t, a.Address)
			} else if a.Phase == "sample" {
				time.Sleep(5 * time.Millisecond) // the load leaves the processor to the recovery, and drafts pay
			}
			if trap := r.trap.Load(); trap != nil {
				(*trap)(a)
			}
			_ = out.Encode(a.Address) // the trap may have killed it
		}
	})
	t.Cleanup(func() {
		if t.Failed() {
			t.Log("the log ends:\n" + strings.Join(r.log[max(0, len(r.log)-60):], "\n"))
		}
	})
	return r
}

func accept(t *testing.T, l net.Listener, serve func(net.Conn)) {
	t.Cleanup(func() { l.Close() })
	go func() {
		for conn, err := l.Accept(); err == nil; conn, err = l.Accept() {
			go func() {
				defer conn.Close()
				serve(conn)
			}()
		}
	}()
}

// at has the rig act once, when a phase has been reached some number of times. The channel closes when it has.
func (r *rig) at(phase string, nth int, act func(pid int)) <-chan struct{} {
	var seen atomic.Int32
	sprung := make(chan struct{})
	r.trap.Store(new(func(a arrival) {
		if a.Phase == phase && int(seen.Add(1)) == nth {
			act(a.PID)
			close(sprung)
		}
	}))
	return sprung
}

// nodeProcess is the shunt that runs a node.
type nodeProcess struct {
	*exec.Cmd
	stdout strings.Builder
	exited chan struct{}
}

func (r *rig) start(env string, args ...string) *nodeProcess {
	s := &nodeProcess{Cmd: exec.CommandContext(r.Context(), os.Args[0], args...), exited: make(chan struct{})}
	s.Stdout, s.Env = &s.stdout, append(os.Environ(), rigVariable+"="+r.socket, "HF_HUB_OFFLINE=1", "SHUNT_DEVICE=cpu", "SHUNT_THREADS=1",
		"SHUNT_LOG_FORMAT=json", "SHUNT_CLUSTER_TOKEN=the secret of this test", env)
	lines := bufio.NewScanner(must(s.StderrPipe()))
	must(0, s.Start())
	go func() {
		defer close(s.exited)
		for lines.Scan() {
			if !strings.Contains(lines.Text(), `"status":200`) {
				r.mu.Lock()
				r.log = append(r.log, lines.Text())
				r.mu.Unlock()
			}
		}
		_ = s.Wait() // the status tells
	}()
	r.Cleanup(func() { <-s.exited })
	return s
}

func (r *rig) exits(s *nodeProcess, status int) {
	r.Helper()
	r.until("the process ends", func() bool { return closed(s.exited) })
	if got := s.ProcessState.ExitCode(); got != status {
		r.Fatalf("the exit status is %d, and should be %d", got, status)
	}
}

// logged returns the records with a message, oldest first.
func (r *rig) logged(message string) (records []gjson.Result) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, line := range r.log {
		if strings.Contains(line, `"msg":"`+message) {
			records = append(records, gjson.Parse(line))
		}
	}
	return records
}

// url waits until the n-th server is ready.
func (r *rig) url(n int) string {
	r.until("the server is ready", func() bool { return len(r.logged("ready")) >= n })
	return r.logged("ready")[n-1].Get("url").Str
}

// metrics returns the page of the same server.
func (r *rig) metrics(n int) string {
	reply, err := http.Get(strings.TrimSuffix(r.url(n), "/v1") + "/metrics")
	if err != nil {
		r.Fatal(err)
	}
	defer reply.Body.Close()
	return string(must(io.ReadAll(reply.Body)))
}

// until fails the test on a hang.
func (r *rig) until(what string, done func() bool) {
	r.Helper()
	for deadline := time.Now().Add(time.Minute); !done(); time.Sleep(10 * time.Millisecond) {
		if r.Failed() || time.Now().After(deadline) {
			r.Fatalf("gave up waiting until %s", what)
		}
	}
}

func closed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

// link stands for a network. Its proxies carry connections, and do to them what a fault says.
type link struct {
	next      atomic.Pointer[func(data []byte, conn net.Conn)] // meets the next bytes that pass
	silentTil atomic.Int64                                     // in Unix nanoseconds
	slowTil   atomic.Int64
}

// proxy returns an address that leads to another.
func (l *link) proxy(t *testing.T, address string) string {
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	accept(t, listener, func(caller net.Conn) {
		if callee, err := net.Dial("tcp", address); err == nil {
			go l.carry(caller, callee)
			l.carry(callee, caller)
		}
	})
	return fmt.Sprint(listener.Addr())
}

func (l *link) carry(from, to net.Conn) {
	defer to.Close()
	for buffer := make([]byte, 32<<10); ; {
		n, err := from.Read(buffer)
		if n > 0 {
			if meet := l.next.Swap(nil); meet != nil {
				(*meet)(buffer[:n], to)
			}
		}
		time.Sleep(time.Until(time.Unix(0, l.silentTil.Load())))
		if time.Now().UnixNano() < l.slowTil.Load() {
			time.Sleep(20 * time.Millisecond)
		}
		if _, failed := to.Write(buffer[:n]); err != nil || failed != nil {
			return
		}
	}
}

// freeAddress returns an address on loopback at which nothing listens.
func freeAddress() (address, port string) {
	l := must(net.Listen("tcp", "127.0.0.1:0"))
	defer l.Close()
	return l.Addr().String(), strconv.Itoa(l.Addr().(*net.TCPAddr).Port)
}
