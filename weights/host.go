package weights

import (
	"slices"

	"github.com/shunt/shunt/ops"
)

// Host allocates a tensor on Go's heap.
func Host(dtype ops.DType, shape ...int) ops.Tensor {
	t := ops.Tensor{DType: dtype, Shape: shape}
	t.Host = make([]byte, t.Size())
	return t
}

func view(data []byte, dtype ops.DType, shape ...int) ops.Tensor {
	return ops.Tensor{DType: dtype, Shape: shape, Host: data}
}

// Transpose swaps the last two axes of a host tensor.
func Transpose(t ops.Tensor) ops.Tensor {
	n, rows, columns := len(t.Shape)-2, t.Dim(-2), t.Dim(-1)
	out := Host(t.DType, slices.Concat(t.Shape[:n], []int{columns, rows})...)
	move := map[int]func(dst, src []byte, rows, columns int){1: transpose[uint8], 2: transpose[uint16], 4: transpose[uint32]}[t.DType.Size()]
	for at, size := 0, rows*columns*t.DType.Size(); at < t.Size(); at += size {
		move(out.Host[at:at+size], t.Host[at:at+size], rows, columns)
	}
	return out
}

// transpose takes a few rows at a time, so that it writes whole cache lines.
func transpose[T any](dst, src []byte, rows, columns int) {
	const tile = 32
	to, from := ops.Elems[T](dst), ops.Elems[T](src)
	for first := 0; first < rows; first += tile {
		for column := range columns {
			for row := first; row < min(first+tile, rows); row++ {
				to[column*rows+row] = from[row*columns+column]
			}
		}
	}
}
