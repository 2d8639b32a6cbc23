package cli

import (
	"cmp"
	"errors"
	"fmt"
	"runtime"
	"strconv"

	"github.com/shunt/shunt/cpu"
	"github.com/shunt/shunt/engine"
)

// expertCount is the value of --cpu-experts, as engine.Config takes it.
type expertCount int

func (n *expertCount) UnmarshalText(text []byte) error {
	if string(text) == "auto" {
		*n = engine.AutoExperts
		return nil
	}
	count, err := strconv.ParseUint(string(text), 10, 16)
	if err != nil {
		return fmt.Errorf("%q is neither auto nor a number of each layer's experts", text)
	}
	*n = expertCount(count)
	return nil
}

// checkCPUExperts refuses what the flag cannot be joined with.
func (f *engineFlags) checkCPUExperts() error {
	switch {
	case f.CPUExperts == 0:
	case f.Devices.Deterministic:
		return errors.New("--cpu-experts cannot be joined with --deterministic: the CPU and the GPU round differently")
	case f.Devices.Device.kind == "cpu":
		return errors.New("--cpu-experts relieves a GPU; with --device cpu all experts are on the CPU already")
	case max(f.EPSize, f.TensorParallelSize) > 1 || len(f.Devices.Device.cards) > 1 || f.Nnodes > 1 || f.nodes.Count > 1 || f.asksForProcesses():
		return errors.New("--cpu-experts joins one GPU and its host in one process: name at most one card in --device, " +
			"and leave out --ep-size, --tensor-parallel-size, --ep-transport, --ep-processes and --nnodes")
	case f.RedundantExperts > 0:
		return errors.New("--cpu-experts cannot be joined with --redundant-experts")
	}
	return nil
}

// addHost gives a GPU its host. One of the threads is left to the leader and the driver.
func (f *engineFlags) addHost(config *engine.Config) {
	cores := runtime.GOMAXPROCS(0)
	threads := max(cmp.Or(int(f.Devices.Threads), cores)-1, 1)
	host := cpu.New(cpu.Options{Threads: threads, Dedicated: threads < cores})
	config.Backends, config.CPUExperts = append(config.Backends, host), int(f.CPUExperts)
}
