package cli

import (
	"context"
	"encoding/json"
	"net"
	"os"
	"slices"
	"sync"
	"testing"

	"github.com/shunt/shunt/cpu"
	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/ep/tcp"
	"github.com/shunt/shunt/internal/doctor"
	"github.com/shunt/shunt/internal/inventory"
	"github.com/shunt/shunt/internal/launch"
	"github.com/shunt/shunt/ops"
)

// rigVariable makes the test binary act as shunt. It holds the socket on which its workers find their rig.
const rigVariable = "CHAOS_RIG"

func TestMain(m *testing.M) {
	if os.Getenv(rigVariable) == "" && !doctor.IsChild() { // which would otherwise run the tests again, and so on for ever
		m.Run()
		return
	}
	if launch.IsWorker() {
		os.Exit(exitChild(instrument(must(net.Dial("unix", os.Getenv(rigVariable)))).Run()))
	}
	os.Exit(Main(os.Args[1:]))
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// arrival is a worker's word that it has reached a phase. It stands still until the rig answers.
type arrival struct {
	PID     int
	Phase   string
	Address string // on which it listens for its peers; the answer is the one that they are to call
}

var (
	stepPhases     = []string{"embed", "attention", "scatter", "dispatch", "experts", "combine", "sample", "reply"}
	recoveryPhases = []string{"open", "connect", "trial", "record", "embed"}
)

// draftPhase is where a model's own drafter samples. Its passes have the other phases of a step too.
const draftPhase = "propose"

// instrument has a worker tell the rig of each phase, and its tcp connections pass through the rig.
func instrument(rig net.Conn) launch.WorkerProgram {
	var mu sync.Mutex
	out, in := json.NewEncoder(rig), json.NewDecoder(rig)
	reach := func(phase, address string) (answer string) {
		mu.Lock()
		defer mu.Unlock()
		must(0, out.Encode(arrival{os.Getpid(), phase, address}))
		must(0, in.Decode(&answer))
		return answer
	}
	row := slices.IndexFunc(inventory.Transports, func(t inventory.Transport) bool { return t.Name == "tcp" })
	inventory.Transports[row].Open = func(ctx context.Context, b ops.Backend, g ep.Group) (ep.Transport, error) {
		gather := g.Gather
		g.Gather = func(ctx context.Context, mine []byte) ([][]byte, error) {
			var part struct{ Value struct{ Address, Key string } }
			if json.Unmarshal(mine, &part) == nil && part.Value.Address != "" {
				part.Value.Address = reach("connect", part.Value.Address)
				mine = must(json.Marshal(part))
			}
			return gather(ctx, mine)
		}
		return tcp.Open(ctx, b, g)
	}
	return launch.WorkerProgram{Wrap: func(b ops.Backend) ops.Backend {
		reach("open", "")
		return watched{b.(*cpu.Backend), func(phase string) { reach(phase, "") }}
	}}
}

// watched is a back end whose programs tell of each phase before it begins.
type watched struct {
	*cpu.Backend
	reach func(phase string)
}

func (w watched) Record(list ...ops.Op) (ops.Program, error) {
	call := func(phase string) ops.Op { return ops.Call{Do: func() { w.reach(phase) }} }
	if ofStep := slices.ContainsFunc(list, is[ops.Embed]) || slices.ContainsFunc(list, is[ops.Sample]); !ofStep {
		return w.Backend.Record(slices.Concat([]ops.Op{call("trial")}, list)...)
	}
	w.reach("record")
	var all []ops.Op
	for _, op := range list {
		switch op := op.(type) {
		case ops.Embed:
			all = append(all, call("embed"), op)
		case ops.Attention, ops.MLA, ops.SparseAttention:
			all = append(all, call("attention"), op)
		case ops.DispatchSend:
			all = append(all, call("scatter"), op)
		case ops.Await:
			all = append(all, call(op.Phase.String()), op)
		case ops.Experts:
			all = append(all, call("experts"), op)
		case ops.Sample:
			if slices.ContainsFunc(list, is[ops.Propose]) {
				all = append(all, call(draftPhase), op)
			} else {
				all = append(all, call("sample"), op, call("reply"))
			}
		default:
			all = append(all, op)
		}
	}
	return w.Backend.Record(all...)
}

func is[T ops.Op](op ops.Op) bool {
	_, ok := op.(T)
	return ok
}
