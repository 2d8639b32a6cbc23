package cli

import (
	"context"
	"fmt"
	"os"
	"reflect"
	"slices"
	"time"

	"github.com/alecthomas/kong"

	"github.com/shunt/shunt/cuda"
	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/internal/cluster"
)

// rankFlags say where a group's ranks run, and what joins them.
type rankFlags struct {
	Devices deviceFlags `embed:""`

	EPSize       uint16        `name:"ep-size" placeholder:"N" help:"The ranks that the experts are spread over, on all nodes together. The default is one for each GPU, or one on each node's CPU."`
	EPTransport  string        `name:"ep-transport" default:"auto" enum:"auto,peer,nccl,nvshmem,tcp" help:"What carries tokens between ranks: auto, peer, nccl, nvshmem or tcp."`
	EPProcesses  bool          `name:"ep-processes" help:"Give each rank a process, even on the CPU or on one GPU."`
	EPDomainSize uint8         `name:"ep-domain-size" placeholder:"N" help:"Treat every N ranks as an NVLink domain, between which tokens are forwarded. The default is the transport's domains."`
	EPTimeout    time.Duration `name:"ep-timeout" default:"1m" help:"The longest that a rank waits for another, or that a step takes on a GPU of its own."`

	Nnodes     uint8  `placeholder:"N" help:"The nodes, which all run this command with the same SHUNT_CLUSTER_TOKEN. Slurm, torchrun and LeaderWorkerSet supply this flag and the next two."`
	NodeRank   *uint8 `placeholder:"I" help:"This node's number, from 0. Node 0 leads."`
	MasterAddr string `placeholder:"ADDRESS" help:"Node 0's name or address."`
	MasterPort uint16 `placeholder:"PORT" help:"Where node 0 listens for the others. The default is MASTER_PORT, or 29501."`

	nodes   cluster.Nodes
	command string
}

// Validate refuses a group that is too large before any of its ranks starts.
func (f *rankFlags) Validate() error {
	if f.EPSize > ep.MaxRanks {
		return fmt.Errorf("--ep-size is %d, and a group has at most %d ranks", f.EPSize, ep.MaxRanks)
	}
	return nil
}

// diversion is a command that the command line does not name.
type diversion func(context.Context, *environment) error

func (d diversion) Run(ctx context.Context, env *environment) error { return d(ctx, env) }

// divert finds this process's role. All have the same command line, but only the leader runs that command: a worker does
// the work of its rank, and any other node starts its workers and joins.
func (f *rankFlags) divert(line *kong.Context, work func(context.Context, *worker) error, open func(context.Context, *environment) (*node, error)) (err error) {
	become := func(d diversion) { line.Selected().Target = reflect.ValueOf(&d).Elem() }
	if cluster.IsWorker() {
		become(func(_ context.Context, env *environment) error { return f.runWorker(env.log, work) })
		return nil
	}
	f.command, f.nodes = line.Selected().Path(), cluster.Nodes{Count: int(f.Nnodes), Rank: -1, Address: f.MasterAddr, Port: int(f.MasterPort)}
	if f.NodeRank != nil {
		f.nodes.Rank = int(*f.NodeRank)
	}
	if f.nodes, err = f.nodes.Complete(os.Getenv); err != nil {
		return err
	} else if f.EPSize > 0 && int(f.EPSize) < f.nodes.Count {
		return fmt.Errorf("--ep-size is %d, and each of the %d nodes needs a rank", f.EPSize, f.nodes.Count)
	}
	if f.nodes.Rank > 0 {
		become(func(ctx context.Context, env *environment) error {
			n, err := open(ctx, env)
			if err != nil {
				return err
			}
			return cluster.Follow(ctx, n.Config)
		})
	}
	return nil
}

func (f *rankFlags) asksForProcesses() bool {
	return f.EPProcesses || f.EPTransport != "auto" && f.EPTransport != "peer"
}

// useProcesses holds for several GPUs too, since a fault on one poisons its whole process.
func (f *rankFlags) useProcesses() bool {
	if f.nodes.Count > 1 || f.asksForProcesses() {
		return true
	} else if f.Devices.Device.kind == "cpu" {
		return false
	}
	slots, _ := f.Devices.dealGPUs(int(f.EPSize)) // opening them says why not
	if len(slots) < 2 || slots[0] == slots[1] {
		return false
	}
	// Ranks in this process give way to the CPU if a card does not open. NVML tells that without a CUDA context.
	inventory, _ := cuda.TakeInventory() // without one, the workers say what is wrong
	return !needsOldGPU(slots, inventory.GPUs)
}

// needsOldGPU reports whether some slots take more cards than a host has that are new enough. It only counts, since
// CUDA and NVML may number cards differently.
func needsOldGPU(slots []slot, gpus []cuda.GPU) bool {
	cards := map[int]bool{}
	for _, s := range slots {
		cards[s.Card] = true
	}
	usable := slices.DeleteFunc(slices.Clone(gpus), func(gpu cuda.GPU) bool { return 0 < gpu.Capability && gpu.Capability < cuda.LeastCapability })
	return len(usable) < min(len(cards), len(gpus))
}
