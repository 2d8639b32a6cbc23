package rdma

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strconv"
	"strings"
	"time"
)

// counter is a file in a port's hw_counters folder.
type counter struct {
	name, meaning string
	// A fatal counter counts completions with an error, after which a queue pair stays in error. The others count
	// what a healthy fabric recovers from, and only explain a fatal one.
	fatal bool
}

var counters = []counter{
	{"req_cqe_error", "a request of this host failed", true},
	{"resp_cqe_error", "a peer's request failed here", true},
	{"req_transport_retries_exceeded", "the peer did not answer any retry", true},
	{"req_rnr_retries_exceeded", "the peer was never ready to receive", true},
	{"req_remote_access_errors", "the peer refused access to its memory", false},
	{"req_remote_invalid_request", "the peer found a request invalid", false},
	{"resp_remote_access_errors", "a peer wrote outside registered memory", false},
	{"resp_local_length_error", "a message was longer than its buffer", false},
	{"local_ack_timeout_err", "acknowledgements timed out", false},
	{"rnr_nak_retry_err", "the peer was not ready to receive", false},
	{"packet_seq_err", "packets were lost", false},
}

// monitor compares ports with an earlier reading. It is not safe for concurrent use.
type monitor struct {
	root string
	// A wait is known to be long only some time after the fault that holds it up. So faults count from the oldest of
	// the last few readings.
	readings [][]reading
	latest   time.Time
}

// Reading counters asks the NIC's firmware, so it is rare while all is well. A wait has four seconds to prove long.
const readingInterval, readingsKept = time.Second, 5

type reading struct {
	Port
	counted map[string]uint64
}

// newMonitor reads the active ports under a folder laid out as Sysfs.
func newMonitor(root string) *monitor {
	m := &monitor{root: root}
	m.advance()
	return m
}

// advance takes another reading if one is due, and forgets the oldest. It is for times when traffic is known to flow.
func (m *monitor) advance() {
	if time.Since(m.latest) < readingInterval {
		return
	}
	m.latest = time.Now()
	var now []reading
	for _, p := range Ports(m.root) {
		if p.Active() {
			now = append(now, reading{p, p.counts()})
		}
	}
	m.readings = append(m.readings[max(0, len(m.readings)+1-readingsKept):], now)
}

// check returns the new faults, each with its device and cause.
func (m *monitor) check() error {
	var faults []error
	for _, before := range m.readings[0] {
		if fault := before.fault(); fault != "" {
			faults = append(faults, fmt.Errorf("RDMA device %s, port %d: %s", before.Device, before.Number, fault))
		}
	}
	return errors.Join(faults...)
}

func (before reading) fault() string {
	if _, err := os.Stat(before.folder); errors.Is(err, fs.ErrNotExist) {
		return "the device is gone"
	}
	if now := (Port{State: before.state()}); now.State != "" && !now.Active() {
		return "the port went from ACTIVE to " + now.State
	}
	var causes []string
	fatal, now := false, before.counts()
	for _, c := range counters {
		if old, known := before.counted[c.name]; known && now[c.name] > old {
			fatal = fatal || c.fatal
			causes = append(causes, fmt.Sprintf("%s (%s +%d)", c.meaning, c.name, now[c.name]-old))
		}
	}
	if !fatal {
		return ""
	}
	return strings.Join(causes, "; ")
}

func (p Port) counts() map[string]uint64 {
	counts := map[string]uint64{}
	for _, c := range counters {
		if n, err := strconv.ParseUint(p.read("hw_counters/"+c.name), 10, 64); err == nil {
			counts[c.name] = n
		}
	}
	return counts
}
