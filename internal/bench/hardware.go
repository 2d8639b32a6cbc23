// Package bench measures shunt, and states each figure as a share of what the hardware allows.
package bench

import (
	"cmp"

	"github.com/shunt/shunt/cuda"
	"github.com/shunt/shunt/internal/sizing"
	"github.com/shunt/shunt/ops"
)

// Ceilings are what one device can do. Zero stands for unknown.
type Ceilings struct {
	Bandwidth float64 `json:"bytes_per_second,omitempty"`
	FLOPS     float64 `json:"flops,omitempty"`
}

// Hardware is what a benchmark ran on.
type Hardware struct {
	Name     string   `json:"name"`
	Devices  int      `json:"devices"`
	Ranks    int      `json:"ranks"`
	Ceilings Ceilings `json:"ceilings,omitzero"`
}

func identify(backends []ops.Backend) Hardware {
	devices := map[string]bool{}
	for _, b := range backends {
		devices[b.Info().Device] = true
	}
	return Hardware{Name: backends[0].Info().Name, Devices: len(devices), Ranks: len(backends)}
}

// describe is identify with the ceilings, where they are not given.
func describe(backends []ops.Backend, given Ceilings) Hardware {
	h := identify(backends)
	h.Ceilings = given
	if card := sizing.Cards["h100"]; h.Name == card.Name { // the one card whose rates were measured
		h.Ceilings = Ceilings{cmp.Or(given.Bandwidth, card.Bandwidth), cmp.Or(given.FLOPS, card.FLOPS)}
	}
	if h.Ceilings.Bandwidth == 0 {
		h.Ceilings.Bandwidth = bandwidth(backends[0].Info())
	}
	return h
}

func bandwidth(info ops.Info) float64 {
	if info.Host {
		return hostBandwidth(min(hostProbeBytes, info.FreeMemory/4))
	}
	inventory, _ := cuda.TakeInventory() // without it the limit is unknown
	for _, gpu := range inventory.GPUs {
		if gpu.Name == info.Name {
			return gpu.Bandwidth
		}
	}
	return 0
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
