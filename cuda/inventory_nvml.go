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
	for i := range count {
		device, status := library.DeviceGetHandleByIndex(i)
		if !check(fmt.Sprintf("handle of GPU %d", i), status) {
			break
		}
		name, status := device.GetName()
		check("GetName", status)
		major, minor, status := device.GetCudaComputeCapability()
		check("GetCudaComputeCapability", status)
		gpu := GPU{Name: name, Capability: 10*major + minor, Bandwidth: bandwidth(device)}
		// A card that shares the host's memory, or is partitioned, may not tell.
		if memory, status := device.GetMemoryInfo(); status == nvml.SUCCESS {
			gpu.TotalMemory, gpu.FreeMemory = int64(memory.Total), int64(memory.Free)
		}
		inventory.GPUs = append(inventory.GPUs, gpu)
	}
	return inventory, err
}

func bandwidth(device nvml.Device) float64 {
	megahertz, clockStatus := device.GetMaxClockInfo(nvml.CLOCK_MEM)
	bits, widthStatus := device.GetMemoryBusWidth()
	if clockStatus != nvml.SUCCESS || widthStatus != nvml.SUCCESS {
		return 0
	}
	return 2 * float64(megahertz) * 1e6 * float64(bits) / 8 // two transfers a cycle
}
