package reference

import (
	"slices"

	"gonum.org/v1/gonum/floats"

	"github.com/shunt/shunt/internal/host"
	"github.com/shunt/shunt/ops"
)

func normRoPE(op ops.NormRoPE) {
	for t := range host.Live(op.Batch.Tokens) {
		given := op.In.At(t).Slice(op.First, op.First+op.Heads*op.HeadDim)
		heads := normalizeHeads(op, matrix{op.HeadDim, load(given).data})
		for h := range op.Heads {
			applyRotation(heads.row(h), op.RoPE, int(ints(op.Batch.Positions)[t]))
		}
		switch {
		case op.Cache.Present():
			store(cacheRow(op.Cache, int(ints(op.Batch.SlotMapping)[t])), heads.data)
		case op.Out.Present():
			for group := range op.Out.Dim(0) {
				store(op.Out.At(group).At(t), matrix{op.Out.Dim(2), heads.data}.row(group))
			}
		default:
			store(given, heads.data)
		}
	}
}

// normalizeHeads is step 1.
func normalizeHeads(op ops.NormRoPE, heads matrix) matrix {
	if op.Norm == ops.LayerNorm {
		for head := range slices.Chunk(heads.data, heads.cols) {
			floats.AddConst(-floats.Sum(head)/float64(len(head)), head)
		}
	}
	if op.Norm != ops.NoNorm {
		heads = normalizeRuns(heads, heads.cols, op.Eps)
	}
	for head := range slices.Chunk(heads.data, heads.cols) {
		if op.Weight.Present() {
			floats.Mul(head, load(op.Weight).data)
		}
		if op.Bias.Present() {
			floats.Add(head, load(op.Bias).data)
		}
	}
	return heads
}

// applyRotation is RoPE for one head.
func applyRotation(head []float64, r ops.Rotation, position int) {
	if !r.Table.Present() {
		return
	}
	dims := r.Table.Dim(1)
	if r.Trailing {
		head = head[len(head)-dims:]
	}
	// To turn backwards is to turn forwards in a mirror.
	mirror := func() {
		for i := 0; r.Inverse && i < dims/2; i++ {
			if r.Interleaved {
				head[2*i] *= -1
			} else {
				head[i] *= -1
			}
		}
	}
	mirror()
	rotate(head, r.Table.At(position), r.Interleaved)
	mirror()
}

// cacheRow returns one of all the rows of a cache, [pages, rows, width].
func cacheRow(cache ops.Tensor, row int) ops.Tensor {
	return cache.At(row / cache.Dim(1)).At(row % cache.Dim(1))
}

// entryOf returns one entry of a token's sequence.
func entryOf(b ops.Batch, token int, cache ops.EntryCache, entry int) ops.Tensor {
	return cacheRow(cache.Tensor, host.BlockTableOf(b, token).Row(entry, cache.Ratio))
}
