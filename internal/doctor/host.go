// Package doctor examines a host: what it has, what is wrong with it, and what to do about that.
package doctor

import (
	"fmt"
	"os"
	"runtime"

	"github.com/shunt/shunt/cuda"
	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/ep/nccl"
	"github.com/shunt/shunt/ep/nvshmem"
	"github.com/shunt/shunt/internal/dl"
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
	for _, p := range probes {
		p.run(&r)
	}
	return r.Host
}

// probe fills in a part of a report, by running foreign code.
type probe struct {
	name string
	run  func(*Report)
}

var probes = []probe{
	{"driver", func(r *Report) {
		r.Host.Driver = component(cuda.Driver())
		r.Host.GPUs, _ = cuda.Count() // its error is the driver's
	}},
	{"nvrtc", func(r *Report) { r.Host.NVRTC = component(cuda.Compiler()) }},
	{"nccl", func(r *Report) { r.Host.NCCL = library(nccl.Load()) }},
	{"nvshmem", func(r *Report) { r.Host.NVSHMEM = library(nvshmem.Load()) }},
	{"ibgda", func(r *Report) { r.Host.IBGDA = nvshmem.ProbeIBGDA() }},
}

// Report is all that was found.
type Report struct {
	Host ep.Host `json:"host"`
}

func component(c cuda.Component, err error) ep.Library {
	if err != nil {
		return ep.Library{Problem: err.Error()}
	}
	return ep.Library{Path: c.Path, Version: fmt.Sprintf("%d.%d", c.Major, c.Minor), CUDA: c.Major}
}

func library(c dl.Copy, err error) ep.Library {
	l := ep.Library{Path: c.Path, CUDA: c.CUDA, Headers: c.Headers}
	if c.Version != (dl.Version{}) {
		l.Version = c.Version.String()
	}
	if err != nil {
		l.Problem = err.Error()
	}
	return l
}
