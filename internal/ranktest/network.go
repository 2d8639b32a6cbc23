package ranktest

import (
	"fmt"
	"os"
	"os/exec"
	"strconv"
	"testing"
	"time"
)

// Network is hosts that each have a network namespace of their own, joined by a bridge in the first. It touches nothing
// outside those, and ends with the test.
type Network struct{ holders []*exec.Cmd }

// NewNetwork skips the test, saying why, where namespaces cannot be made. In a rank it makes none.
func NewNetwork(t *testing.T, hosts int) *Network {
	t.Helper()
	n := &Network{}
	if IsRank() {
		return n
	}
	must := func(args ...string) {
		t.Helper()
		if output, err := exec.Command(args[0], args[1:]...).CombinedOutput(); err != nil {
			t.Skipf("NOT TESTED across network namespaces, which need root and iproute2: %v: %v: %s", args, err, output)
		}
	}
	must("unshare", "--net", "true")
	for host := range hosts {
		n.holders = append(n.holders, hold(t))
		ip := func(host int, args ...string) { must(append(append(n.Prefix(host), "ip"), args...)...) }
		if host == 0 {
			ip(0, "link", "add", "eth0", "type", "bridge")
		} else {
			port := fmt.Sprint("port", host)
			ip(0, "link", "add", port, "type", "veth", "peer", "name", "eth0", "netns", strconv.Itoa(n.holders[host].Process.Pid))
			ip(0, "link", "set", port, "master", "eth0", "up")
		}
		ip(host, "address", "add", n.Address(host)+"/24", "dev", "eth0")
		ip(host, "link", "set", "eth0", "up")
		ip(host, "link", "set", "lo", "up")
	}
	return n
}

// hold starts a process that keeps a new namespace alive until its input closes, and returns once it is in there.
func hold(t *testing.T) *exec.Cmd {
	holder := exec.Command("unshare", "--net", "cat")
	input, err := holder.StdinPipe()
	if err == nil {
		err = holder.Start()
	}
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		input.Close()
		_ = holder.Wait() // it has done its job
	})
	for ours, _ := os.Readlink("/proc/self/ns/net"); ; time.Sleep(time.Millisecond) {
		theirs, err := os.Readlink(fmt.Sprintf("/proc/%d/ns/net", holder.Process.Pid))
		if err != nil {
			t.Fatal(err)
		} else if theirs != ours {
			return holder
		}
	}
}

// Prefix returns the command that runs another on a host.
func (n *Network) Prefix(host int) []string {
	return []string{"nsenter", "--net", "--target", strconv.Itoa(n.holders[host].Process.Pid)}
}

// Address returns a host's, from a range that is kept for documentation.
func (*Network) Address(host int) string { return fmt.Sprint("192.0.2.", host+1) }
