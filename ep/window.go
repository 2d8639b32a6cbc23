package ep

import (
	"math"

	"github.com/shunt/shunt/ops"
)

// window is the memory that a rank's peers write into. Each element has one writer at a time.
type window struct {
	flags   [2]ops.Tensor // for each phase, U64 [ranks]
	tokens  ops.Tensor    // BF16 [ranks, capacity, hidden], by source
	slots   ops.Tensor    // I32 [ranks, capacity, topK]
	outputs ops.Tensor    // BF16 [capacity, topK, hidden], for the owner's tokens
}

// WindowSize returns the bytes of one rank's window. It does not depend on the number of experts.
func (c Config) WindowSize() int {
	if c.Placement.Ranks() == 1 {
		return 0
	}
	_, size := c.layout(ops.Tensor{DType: ops.U8, Shape: []int{math.MaxInt}})
	return size
}

// layout divides memory into a window's parts, and returns how much of it they take.
func (c Config) layout(memory ops.Tensor) (window, int) {
	const align = 256
	size := 0
	next := func(dtype ops.DType, shape ...int) ops.Tensor {
		part := memory.View(size, dtype, shape...)
		size += (part.Size() + align - 1) / align * align
		return part
	}
	ranks := c.Placement.Ranks()
	w := window{
		flags:   [2]ops.Tensor{next(ops.U64, ranks), next(ops.U64, ranks)},
		tokens:  next(ops.BF16, ranks, c.Capacity, c.Hidden),
		slots:   next(ops.I32, ranks, c.Capacity, c.TopK),
		outputs: next(ops.BF16, c.Capacity, c.TopK, c.Hidden),
	}
	return w, size
}
