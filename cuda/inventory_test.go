//go:build cgo && linux

package cuda

import (
	"errors"
	"reflect"
	"testing"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
	"github.com/NVIDIA/go-nvml/pkg/nvml/mock"
	"github.com/NVIDIA/go-nvml/pkg/nvml/mock/dgxa100"
)

// dgx has eight cards, of which the last has lost its links and its fabric.
func dgx() *dgxa100.Server {
	server := dgxa100.New()
	for i, device := range server.Devices {
		d := device.(*dgxa100.Device)
		d.GetPciInfoFunc = func() (nvml.PciInfo, nvml.Return) { return nvml.PciInfo{Bus: uint32(0x1a + i)}, nvml.SUCCESS }
		d.GetMaxClockInfoFunc = func(nvml.ClockType) (uint32, nvml.Return) { return 1215, nvml.SUCCESS }
		d.GetMemoryBusWidthFunc = func() (uint32, nvml.Return) { return 5120, nvml.SUCCESS }
		d.GetNvLinkStateFunc = func(link int) (nvml.EnableState, nvml.Return) {
			if link >= 12 {
				return nvml.FEATURE_ENABLED, nvml.ERROR_INVALID_ARGUMENT
			} else if i == 7 {
				return nvml.FEATURE_DISABLED, nvml.SUCCESS
			}
			return nvml.FEATURE_ENABLED, nvml.SUCCESS
		}
		d.GetP2PStatusFunc = func(peer nvml.Device, _ nvml.GpuP2PCapsIndex) (nvml.GpuP2PStatus, nvml.Return) {
			if peer == server.Devices[7] {
				return nvml.P2P_STATUS_NOT_SUPPORTED, nvml.SUCCESS
			}
			return nvml.P2P_STATUS_OK, nvml.SUCCESS
		}
		d.GetGpuFabricInfoFunc = func() (nvml.GpuFabricInfo, nvml.Return) {
			if i == 7 {
				return nvml.GpuFabricInfo{State: nvml.GPU_FABRIC_STATE_IN_PROGRESS}, nvml.SUCCESS
			}
			return nvml.GpuFabricInfo{State: nvml.GPU_FABRIC_STATE_COMPLETED, ClusterUuid: [16]uint8{uint8(i)}, CliqueId: 3}, nvml.SUCCESS
		}
	}
	return server
}

func TestInventory(t *testing.T) {
	got, err := takeInventory(dgx())
	if err != nil || len(got.GPUs) != 8 || got.Driver == "" {
		t.Fatalf("got %+v and %v", got, err)
	}
	want := GPU{
		Name: "Mock NVIDIA A100-SXM4-40GB", Capability: 80, TotalMemory: 40 << 30, Bandwidth: 1555.2e9, PCI: "0000:1b:00.0",
		NVLinks: 12, NVLinkPeers: []int{0, 2, 3, 4, 5, 6}, Fabric: "01000000000000000000000000000000.3",
	}
	if !reflect.DeepEqual(got.GPUs[1], want) {
		t.Errorf("got %+v, want %+v", got.GPUs[1], want)
	}
	if first, last := got.GPUs[0], got.GPUs[7]; first.Fabric != "" || first.FabricDown || last.NVLinks != 0 || last.NVLinkPeers != nil || !last.FabricDown {
		t.Errorf("got %+v and %+v", first, last)
	}
}

// A mock panics on a call that it was not given, as the real library ends the process.
func TestInventoryMakesNoFatalCall(t *testing.T) {
	_, err := takeInventory(&mock.Interface{InitFunc: func() nvml.Return { return nvml.ERROR_DRIVER_NOT_LOADED }})
	if !errors.Is(err, nvml.ERROR_DRIVER_NOT_LOADED) {
		t.Errorf("with no driver, got %v", err)
	}
	old := dgx()
	old.LookupSymbolFunc = func(string) error { return errors.New("absent") }
	for _, device := range old.Devices {
		d := device.(*dgxa100.Device)
		d.GetGpuFabricInfoFunc, d.GetMemoryBusWidthFunc = nil, nil
	}
	if got, err := takeInventory(old); err != nil || len(got.GPUs) != 8 {
		t.Errorf("with an old driver, got %+v and %v", got, err)
	}
}
