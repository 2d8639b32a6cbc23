package doctor

import (
	"fmt"
	"os"
	"runtime"

	"github.com/shunt/shunt/cuda"
	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/ep/nccl"
	"github.com/shunt/shunt/ep/nvshmem"
)

// CPUHost returns the inventory that ep.Choose needs for CPU ranks. It loads nothing.
func CPUHost() ep.Host {
	name, _ := os.Hostname() // only messages use it
	return ep.Host{Name: name, Platform: runtime.GOOS + "/" + runtime.GOARCH, NICs: ep.NICs()}
}

// Host returns the inventory that ep.Choose needs for GPU ranks. It loads the driver and every library into this
// process, but opens no GPU and starts no transport. What fails is recorded in the result.
func Host() ep.Host {
	r := Report{Host: CPUHost()}
	for _, s := range probes {
		s.run(&r)
	}
	return r.Host
}

// step fills in a part of a report, by running code that may crash or hang.
type step struct {
	doing       string
	run         func(*Report)
	problem     func(*Report) *string // where its failure is recorded
	callsDriver bool
}

var probes = []step{
	{"asking NVML for the GPUs", takeGPUs, func(r *Report) *string { return &r.NVML.Problem }, false},
	{"starting the CUDA driver", func(r *Report) {
		r.Host.Driver = component(cuda.Driver())
		r.Host.GPUs, _ = cuda.Count() // its error is the driver's
	}, func(r *Report) *string { return &r.Host.Driver.Problem }, true},
	{"loading NVRTC", func(r *Report) { r.Host.NVRTC = component(cuda.Compiler()) },
		func(r *Report) *string { return &r.Host.NVRTC.Problem }, true},
	{"loading NCCL", func(r *Report) { r.Host.NCCL = nccl.Find() },
		func(r *Report) *string { return &r.Host.NCCL.Problem }, true},
	{"loading NVSHMEM and GDRCopy", func(r *Report) { r.Host.NVSHMEM, r.Host.IBGDA = nvshmem.Find(), nvshmem.ProbeIBGDA() },
		func(r *Report) *string { return &r.Host.NVSHMEM.Problem }, true},
}

func takeGPUs(r *Report) {
	inventory, err := cuda.TakeInventory()
	r.NVML = NVML{Driver: inventory.Driver, Problem: text(err)}
	for i, gpu := range inventory.GPUs {
		r.GPUs = append(r.GPUs, placeGPU(gpu, "/sys/bus/pci/devices", r.Host.NICs))
		if i == 0 {
			r.Host.Fabric = gpu.Fabric
		} else if gpu.Fabric != r.Host.Fabric {
			r.Host.Fabric = ""
		}
	}
}

func component(c cuda.Component, err error) ep.Library {
	if err != nil {
		return ep.Library{Problem: err.Error()}
	}
	return ep.Library{Path: c.Path, Version: fmt.Sprintf("%d.%d", c.Major, c.Minor), CUDA: c.Major}
}

func text(err error) string {
	if err == nil {
		return ""
	}
	return err.Error()
}
