package doctor

import (
	"fmt"
	"path/filepath"
	"strings"

	"github.com/shunt/shunt/cuda"
	"github.com/shunt/shunt/ep"
)

// GPU is a card, with the active RDMA ports that are nearest to it.
type GPU struct {
	cuda.GPU
	NICs    []string `json:"nics,omitempty"`
	NICPath string   `json:"nic_path,omitempty"` // what traffic to them crosses
}

// placeGPU reads the PCI tree from the links in a folder of devices.
func placeGPU(gpu cuda.GPU, devices string, nics []ep.NIC) GPU {
	g, nearest := GPU{GPU: gpu}, 0
	folder, _ := filepath.EvalSymlinks(filepath.Join(devices, gpu.PCI))
	_, place, known := strings.Cut(folder, "/devices/")
	for _, nic := range nics {
		if !known || !nic.Active || nic.PCI == "" {
			continue
		}
		shared := sharedBridges(place, nic.PCI)
		if shared > nearest {
			g.NICs, nearest = nil, shared
		}
		if shared == nearest {
			g.NICs = append(g.NICs, fmt.Sprintf("%s:%d", nic.Device, nic.Port))
			// A path starts with a root complex and one of its ports. Two devices below one port share a switch.
			g.NICPath = [...]string{"two root complexes", "a root complex", "a PCIe switch"}[min(shared, 2)]
		}
	}
	return g
}

func sharedBridges(a, b string) (n int) {
	ours, theirs := strings.Split(a, "/"), strings.Split(b, "/")
	for n < min(len(ours), len(theirs)) && ours[n] == theirs[n] {
		n++
	}
	return n
}
