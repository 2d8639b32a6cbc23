package cuda

// GPU is a card as the driver's management library reports it.
type GPU struct {
	Name       string
	Capability int // 10 * major + minor
	// TotalMemory and FreeMemory are in bytes.
	TotalMemory, FreeMemory int64
	// Bandwidth is the memory's peak, in bytes a second, or 0 if the card does not tell.
	Bandwidth float64
}

// Inventory is a host's GPUs, all of them, whatever CUDA_VISIBLE_DEVICES says.
type Inventory struct {
	Driver string // its version
	GPUs   []GPU
}
