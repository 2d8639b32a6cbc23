package cuda

// GPU is a card as the driver's management library reports it.
type GPU struct {
	Name       string `json:"name"`
	Capability int    `json:"capability"` // 10 * major + minor
	// TotalMemory and FreeMemory are in bytes.
	TotalMemory int64 `json:"total_memory"`
	FreeMemory  int64 `json:"free_memory"`
	// Bandwidth is the memory's peak, in bytes a second, or 0 if the card does not tell.
	Bandwidth float64 `json:"bandwidth"`
	PCI       string  `json:"pci"` // its address, as sysfs writes it

	NVLinks     int   `json:"nvlinks"`                // those that are up
	NVLinkPeers []int `json:"nvlink_peers,omitempty"` // the GPUs that it reaches by them, by index in the inventory
	// Fabric names its NVLink domain, if that can span nodes.
	Fabric string `json:"fabric,omitempty"`
	// FabricDown says that it has NVSwitches, and the fabric manager has not registered it.
	FabricDown bool `json:"fabric_down,omitempty"`
}

// Inventory is a host's GPUs, all of them, whatever CUDA_VISIBLE_DEVICES says.
type Inventory struct {
	Driver string // its version
	GPUs   []GPU
}
