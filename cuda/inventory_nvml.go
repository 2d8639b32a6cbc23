//go:build cgo && linux

package cuda

import (
	"fmt"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
)

// TakeInventory asks NVML for the host's GPUs. It works where CUDA itself does not start, and so can explain why.
func TakeInventory() (Inventory, error) { return takeInventory(nvml.New()) }

func takeInventory(library nvml.Interface) (inventory Inventory, err error) {
	check := func(call string, status nvml.Return) bool {
		if status != nvml.SUCCESS && err == nil {
			err = fmt.Errorf("NVML's %s: %w", call, status)
		}
		return err == nil
	}
	// Any call after a failed Init would end the process.
	if !check("Init", library.Init()) {
		return Inventory{}, err
	}
	defer func() { check("Shutdown", library.Shutdown()) }()

	var status nvml.Return
	inventory.Driver, status = library.SystemGetDriverVersion()
	check("SystemGetDriverVersion", status)
	count, status := library.DeviceGetCount()
	check("DeviceGetCount", status)
	// Calling a function that an old driver lacks would end the process too.
	has := func(symbol string) bool { return library.Extensions().LookupSymbol(symbol) == nil }
	var devices []nvml.Device
	for i := range count {
		device, status := library.DeviceGetHandleByIndex(i)
		if !check(fmt.Sprintf("handle of GPU %d", i), status) {
			break
		}
		name, status := device.GetName()
		check("GetName", status)
		major, minor, status := device.GetCudaComputeCapability()
		check("GetCudaComputeCapability", status)
		gpu := GPU{Name: name, Capability: 10*major + minor, NVLinks: nvLinks(device)}
		if has("nvmlDeviceGetMemoryBusWidth") {
			gpu.Bandwidth = bandwidth(device)
		}
		if has("nvmlDeviceGetGpuFabricInfo") {
			gpu.Fabric, gpu.FabricDown = fabric(device)
		}
		if pci, status := device.GetPciInfo(); status == nvml.SUCCESS {
			gpu.PCI = fmt.Sprintf("%04x:%02x:%02x.0", pci.Domain, pci.Bus, pci.Device)
		}
		// A card that shares the host's memory, or is partitioned, may not tell.
		if memory, status := device.GetMemoryInfo(); status == nvml.SUCCESS {
			gpu.TotalMemory, gpu.FreeMemory = int64(memory.Total), int64(memory.Free)
		}
		inventory.GPUs, devices = append(inventory.GPUs, gpu), append(devices, device)
	}
	for i, device := range devices {
		for j, peer := range devices {
			if gpu := &inventory.GPUs[i]; i != j && gpu.NVLinks > 0 {
				if p2p, status := device.GetP2PStatus(peer, nvml.P2P_CAPS_INDEX_NVLINK); status == nvml.SUCCESS && p2p == nvml.P2P_STATUS_OK {
					gpu.NVLinkPeers = append(gpu.NVLinkPeers, j)
				}
			}
		}
	}
	return inventory, err
}

func nvLinks(device nvml.Device) (active int) {
	for link := range nvml.NVLINK_MAX_LINKS {
		if state, status := device.GetNvLinkState(link); status == nvml.SUCCESS && state == nvml.FEATURE_ENABLED {
			active++
		}
	}
	return active
}

func fabric(device nvml.Device) (name string, down bool) {
	info, status := device.GetGpuFabricInfo()
	switch {
	case status != nvml.SUCCESS || info.State == nvml.GPU_FABRIC_STATE_NOT_SUPPORTED:
		return "", false
	case info.State != nvml.GPU_FABRIC_STATE_COMPLETED || nvml.Return(info.Status) != nvml.SUCCESS:
		return "", true
	case info.ClusterUuid == [16]uint8{}: // switches within one node
		return "", false
	}
	return fmt.Sprintf("%x.%d", info.ClusterUuid, info.CliqueId), false
}

func bandwidth(device nvml.Device) float64 {
	megahertz, clockStatus := device.GetMaxClockInfo(nvml.CLOCK_MEM)
	bits, widthStatus := device.GetMemoryBusWidth()
	if clockStatus != nvml.SUCCESS || widthStatus != nvml.SUCCESS {
		return 0
	}
	return 2 * float64(megahertz) * 1e6 * float64(bits) / 8 // two transfers a cycle
}
