package rdma

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/shunt/shunt/internal/dl/dltest"
)

// fabricate lays out sysfs with an active port and an unplugged one, both with old errors.
func fabricate(t *testing.T) (root string) {
	sys := t.TempDir()
	root = sys + "/class/infiniband"
	for i, state := range []string{"4: ACTIVE", "1: DOWN"} {
		pci := fmt.Sprintf("%s/devices/pci0000:00/0000:0%d:00.0", sys, i)
		device := fmt.Sprint(pci, "/infiniband/mlx5_", i)
		for name, text := range map[string]string{"state": state, "link_layer": "InfiniBand", "rate": "400 Gb/sec (4X NDR)"} {
			dltest.Write(t, device+"/ports/1/"+name, text+"\n")
		}
		for _, c := range counters {
			dltest.Write(t, device+"/ports/1/hw_counters/"+c.name, "7\n")
		}
		dltest.Expect(t, errors.Join(os.MkdirAll(root, 0o755), os.Symlink(device, filepath.Join(root, filepath.Base(device))),
			os.Symlink(pci, device+"/device"), os.Symlink("../../../bus/pci/drivers/mlx5_core", pci+"/driver")))
	}
	return root
}

func TestPorts(t *testing.T) {
	root := fabricate(t)
	want := Port{"mlx5_0", 1, "ACTIVE", "InfiniBand", "400 Gb/sec (4X NDR)", "mlx5_core", "pci0000:00/0000:00:00.0", root + "/mlx5_0/ports/1"}
	if got := Ports(root); len(got) != 2 || got[0] != want || got[1].Active() {
		t.Errorf("got %+v", got)
	}
	if got := Ports(root + "/absent"); got != nil {
		t.Errorf("without RDMA, got %+v", got)
	}
}

func TestFaults(t *testing.T) {
	const port, count = "/mlx5_0/ports/1/", "/mlx5_0/ports/1/hw_counters/"
	for name, c := range map[string]struct {
		writes map[string]string
		says   []string
	}{
		"old errors":              {},
		"retries that succeed":    {writes: map[string]string{count + "local_ack_timeout_err": "9", count + "packet_seq_err": "90"}},
		"a counter that is reset": {writes: map[string]string{count + "req_cqe_error": "0"}},
		"unreadable files":        {writes: map[string]string{count + "req_cqe_error": "N/A", port + "state": ""}},
		"a port not in use":       {writes: map[string]string{"/mlx5_1/ports/1/hw_counters/req_cqe_error": "8"}},
		"a failed request": {
			map[string]string{count + "req_cqe_error": "8", count + "local_ack_timeout_err": "14"},
			[]string{"mlx5_0, port 1", "req_cqe_error +1", "acknowledgements timed out (local_ack_timeout_err +7)"},
		},
		"a failed response": {map[string]string{count + "resp_cqe_error": "9"}, []string{"resp_cqe_error +2"}},
		"retries run out":   {map[string]string{count + "req_transport_retries_exceeded": "8"}, []string{"did not answer"}},
		"a pulled cable":    {map[string]string{port + "state": "1: DOWN"}, []string{"mlx5_0, port 1: the port went from ACTIVE to DOWN"}},
	} {
		t.Run(name, func(t *testing.T) {
			root := fabricate(t)
			m := newMonitor(root)
			for file, text := range c.writes {
				dltest.Write(t, root+file, text)
			}
			dltest.Expect(t, m.check(), c.says...)
		})
	}
	root := fabricate(t)
	m := newMonitor(root)
	dltest.Expect(t, os.Remove(root+"/mlx5_0"))
	dltest.Expect(t, m.check(), "mlx5_0, port 1: the device is gone")
}

func TestWatchdog(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var stalled atomic.Bool
		root, aborts := fabricate(t), make(chan error, 9)
		defer Watchdog{Root: root, Stalled: stalled.Load, Abort: func(err error) { aborts <- err }}.Start()()
		pass := func(d time.Duration, stall bool, want int) {
			t.Helper()
			stalled.Store(stall)
			time.Sleep(d)
			if synctest.Wait(); len(aborts) != want {
				t.Fatalf("%d aborts, want %d", len(aborts), want)
			}
		}
		counter := root + "/mlx5_0/ports/1/hw_counters/req_cqe_error"
		dltest.Write(t, counter, "8") // another job's, since our traffic goes on
		pass(6*time.Second, false, 0)
		pass(time.Second, true, 0)

		dltest.Write(t, counter, "9")
		pass(2*time.Second, false, 0) // the wait is not yet known to be long
		pass(time.Second/4, true, 1)
		pass(time.Second, true, 1)
		dltest.Expect(t, <-aborts, "mlx5_0", "req_cqe_error +1")
	})
}

func TestWatchdogPollsTheLibrary(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		root, aborts := fabricate(t), make(chan error, 1)
		defer Watchdog{
			Root: root, Stalled: func() bool { return false }, Poll: func() error { return errors.New("remote error") },
			Abort: func(err error) { aborts <- err },
		}.Start()()
		dltest.Write(t, root+"/mlx5_0/ports/1/state", "1: DOWN")
		dltest.Expect(t, <-aborts, "remote error", "mlx5_0")
	})
}
