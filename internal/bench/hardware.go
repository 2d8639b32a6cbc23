// Package bench measures shunt, and states each figure as a share of what the hardware allows.
package bench

import (
	"bytes"
	"cmp"
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/shunt/shunt/cuda"
	"github.com/shunt/shunt/ops"
)

// Ceilings are what one device can do. Zero stands for unknown.
type Ceilings struct {
	Bandwidth float64 `json:"bytes_per_second,omitempty"`
	FLOPS     float64 `json:"flops,omitempty"`
}

// measured holds the rates of reading 4 GiB, and of a large BF16 product.
var measured = map[string]Ceilings{"NVIDIA H100 80GB HBM3": {Bandwidth: 3.16e12, FLOPS: 798e12}}

// Hardware is what a benchmark ran on.
type Hardware struct {
	Name     string   `json:"name"`
	Devices  int      `json:"devices"`
	Ranks    int      `json:"ranks"`
	Ceilings Ceilings `json:"ceilings"`
}

func describe(backends []ops.Backend, given Ceilings) Hardware {
	devices := map[string]bool{}
	for _, b := range backends {
		devices[b.Info().Device] = true
	}
	info := backends[0].Info()
	c := Ceilings{cmp.Or(given.Bandwidth, measured[info.Name].Bandwidth), cmp.Or(given.FLOPS, measured[info.Name].FLOPS)}
	if c.Bandwidth == 0 {
		c.Bandwidth = bandwidth(info)
	}
	return Hardware{Name: info.Name, Devices: len(devices), Ranks: len(backends), Ceilings: c}
}

func bandwidth(info ops.Info) float64 {
	if info.Host {
		return hostBandwidth()
	}
	inventory, _ := cuda.TakeInventory() // without it the limit is unknown
	for _, gpu := range inventory.GPUs {
		if gpu.Name == info.Name {
			return gpu.Bandwidth
		}
	}
	return 0
}

// hostBandwidth has all cores search 512 MiB for a byte that is not there.
func hostBandwidth() float64 {
	memory := bytes.Repeat([]byte{1}, 512<<20)
	var seconds []float64
	for range 5 {
		start := time.Now()
		var readers sync.WaitGroup
		for part := range slices.Chunk(memory, len(memory)/runtime.GOMAXPROCS(0)+1) {
			readers.Go(func() { runtime.KeepAlive(bytes.IndexByte(part, 0)) })
		}
		readers.Wait()
		seconds = append(seconds, time.Since(start).Seconds())
	}
	return float64(len(memory)) / slices.Min(seconds)
}

// least returns the seconds that all devices need to move some bytes and do some arithmetic, or 0 if the ceiling that
// is likely to bind is unknown.
func (h Hardware) least(bytes, flops float64) float64 {
	const typicalFLOPsPerByte = 16
	c, n := h.Ceilings, float64(h.Devices)
	switch {
	case c.Bandwidth == 0, c.FLOPS == 0 && flops > typicalFLOPsPerByte*bytes:
		return 0
	case c.FLOPS == 0:
		return bytes / c.Bandwidth / n
	}
	return max(bytes/c.Bandwidth, flops/c.FLOPS) / n
}
