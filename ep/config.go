package ep

import (
	"cmp"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"time"

	"github.com/shunt/shunt/ops"
)

// Config is what the ranks of a group agree on.
type Config struct {
	Placement Placement
	Hidden    int // a token's channels; a multiple of 8
	TopK      int // up to ops.MaxTopK
	Precision Precision

	// LowLatencyRows is the most tokens that a rank sends in low-latency mode, and RoundRows the most in one round of
	// throughput mode. A mode with 0 takes no memory, and cannot be used.
	LowLatencyRows, RoundRows int
	// RoundBuffers is how many rounds of throughput mode can be in flight, up to MaxRoundBuffers; 0 stands for 1. With 3, Pipeline
	// keeps a wire busy both ways while the experts work.
	RoundBuffers int
	// Compact is for a group of many domains, each of which gets few of a rank's tokens. Throughput mode then numbers each domain's
	// rows anew, and RoundRows bounds those. A round of Pipeline, Apply or Stages takes tokens until one domain's rows are full, so
	// the routing decides how many rounds there are, and Program.Run waits to hear that. With one domain it changes nothing.
	Compact bool

	// Domains holds the size of each NVLink domain, whose ranks are consecutive. Empty stands for one domain.
	Domains []int
	// Teams is for ranks that split attention among them.
	Teams TeamConfig
	// Exact has throughput mode return every expert's output, as low-latency mode does, in place of partial sums.
	// Results are then the same bits in both modes, for any placement.
	Exact bool
	// Fetch is for experts that want their rows packed. A dispatch then leaves each row in its origin's window, or in its
	// gateway's, and Pack fetches it from there straight to its place. Received has no Rows.
	Fetch bool
	// Multiprocessors, unless 0, is the most of a GPU's multiprocessors that throughput mode uses to move rows.
	Multiprocessors int
	// Host is for a GPU that shares its experts with its host.
	Host HostConfig
	// Timeout is the longest wait for a peer. A gateway waits half as long.
	Timeout time.Duration
}

// Precision is the form in which tokens are dispatched. Outputs always return as BF16.
type Precision uint8

// The precisions. FP8 is e4m3, with a scale for each 128 channels.
const (
	BF16 Precision = iota
	FP8
	FP8PowerOfTwo // scales are powers of two
)

// String returns the name that errors use.
func (p Precision) String() string {
	return [...]string{"BF16", "FP8", "FP8 with powers of two", "unknown"}[min(p, 3)]
}

// RowBytes returns the size of a dispatched token of so many channels, with its scales.
func (p Precision) RowBytes(hidden int) int {
	if p == BF16 {
		return hidden * ops.BF16.Size()
	}
	return hidden + ops.ScaleBlocks(hidden)*ops.F32.Size()
}

// MaxRanks is the size of the largest group.
const MaxRanks = 512

// MaxRoundBuffers is the most for Config.RoundBuffers.
const MaxRoundBuffers = 4

const (
	maxExperts = 1 << 13 // a GPU counts a rank's in shared memory
	maxHidden  = 1 << 18
	maxChoices = 1 << 28 // received ones, which an int32 indexes with room to spare
)

// Check returns an error that names the first setting out of range.
func (c Config) Check() error {
	ranks, inDomains := c.Placement.Ranks(), 0
	for _, size := range c.Domains {
		inDomains += size
	}
	switch rows := max(c.LowLatencyRows, c.RoundRows); {
	case ranks < 1 || ranks > MaxRanks:
		return fmt.Errorf("the placement has %d ranks, and must have from 1 to %d", ranks, MaxRanks)
	case c.Hidden < 8 || c.Hidden > maxHidden || c.Hidden%8 != 0:
		return fmt.Errorf("the hidden size is %d, and must be a positive multiple of 8, up to %d", c.Hidden, maxHidden)
	case c.TopK < 1 || c.TopK > ops.MaxTopK:
		return fmt.Errorf("top-k is %d, and must be from 1 to %d", c.TopK, ops.MaxTopK)
	case c.Precision > FP8PowerOfTwo:
		return fmt.Errorf("precision %d is unknown", c.Precision)
	case min(c.LowLatencyRows, c.RoundRows) < 0 || rows == 0 || rows > maxChoices/ranks/c.TopK:
		return fmt.Errorf("the modes hold %d and %d rows, and one must hold from 1 to %d", c.LowLatencyRows, c.RoundRows, maxChoices/ranks/c.TopK)
	case c.RoundBuffers < 0 || c.RoundBuffers > MaxRoundBuffers:
		return fmt.Errorf("throughput mode has %d buffers, and may have up to %d", c.RoundBuffers, MaxRoundBuffers)
	case c.Compact && c.RoundRows > maxCompactRows:
		return fmt.Errorf("a round has %d rows, and a compact one may have up to %d", c.RoundRows, maxCompactRows)
	case len(c.Domains) > 0 && (inDomains != ranks || slices.Min(c.Domains) < 1):
		return fmt.Errorf("domains of %v ranks do not make up the group's %d", c.Domains, ranks)
	case c.Multiprocessors < 0:
		return fmt.Errorf("the budget of multiprocessors is %d, and must not be negative", c.Multiprocessors)
	case c.Timeout <= 0:
		return errors.New("the timeout must be positive: every wait has a deadline")
	}
	return cmp.Or(c.checkHost(), c.checkTeams())
}

// sums reports whether throughput mode adds up a token's outputs on their way back. A gateway always does. In one domain
// each rank does, which takes room for all choices of all tokens, unless the ranks are so many that a token seldom has two choices on one.
func (c Config) sums() bool {
	return !c.Exact && (len(c.Domains) > 1 || c.Placement.Ranks() < 4*c.TopK)
}

// SumsOnRanks reports whether, in throughput mode, each rank adds up its own outputs of a token before it sends them.
func (c Config) SumsOnRanks() bool { return c.sums() && len(c.Domains) < 2 }

// Agree checks each rank's settings, and names the first on which two differ. A transport calls it before it gives
// out links.
func Agree(configs []Config) error {
	if len(configs) == 0 {
		return errors.New("a group needs at least one rank")
	}
	first := reflect.ValueOf(configs[0])
	for rank, c := range configs {
		for field, value := range reflect.ValueOf(c).Fields() {
			if ours, theirs := fmt.Sprint(first.FieldByIndex(field.Index)), fmt.Sprint(value); ours != theirs {
				return fmt.Errorf("ranks disagree on %s: rank 0 has %s, and rank %d has %s", field.Name, ours, rank, theirs)
			}
		}
	}
	if ranks := configs[0].Placement.Ranks(); ranks != len(configs) {
		return fmt.Errorf("the placement has %d ranks, and the group %d", ranks, len(configs))
	}
	return configs[0].Check()
}
