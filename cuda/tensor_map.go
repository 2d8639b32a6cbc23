package cuda

import (
	"github.com/shunt/shunt/cuda/internal/driver"
	"github.com/shunt/shunt/ops"
)

// tensorMap is the argument through which TMA moves a matrix, a box at a time. A box is as wide as a panel.
type tensorMap struct {
	addr                  uint64
	element               driver.Element
	rows, rowBytes, pitch int // the last is the bytes from one row to the next
	boxRows               int
}

// mapRows returns a map for loading. Whatever the rows hold, kernels count their columns in half words.
func mapRows(addr uint64, rows, rowBytes, pitch, boxRows int) tensorMap {
	return tensorMap{addr, driver.HalfWords, rows, rowBytes, pitch, boxRows}
}

// mapMatrix is mapRows for the rows of a tensor's last axis.
func mapMatrix(m ops.Tensor, boxRows int) tensorMap {
	rowBytes := m.Dim(-1) * m.DType.Size()
	return mapRows(m.Addr, m.Len()/m.Dim(-1), rowBytes, rowBytes, boxRows)
}
