package cpu

import "github.com/shunt/shunt/ops"

func (b *Backend) random(op ops.Random) func() {
	const piece = 4096
	n := op.Out.Len()
	j := jobFunc(func(w *worker, lo, hi int) {
		if op.Out.DType == ops.U8 {
			for i := lo * piece; i < min(hi*piece, n); i++ {
				op.Out.Host[i] = op.Set | op.Mask&uint8(ops.Hash(op.Seed, uint64(i)))
			}
			return
		}
		for first := lo * piece; first < min(hi*piece, n); first += piece {
			x := w.a.take(min(piece, n-first))
			for i := range x {
				// The conversion keeps the product from fusing with the sum, which would differ between processors.
				x[i] = op.Mean + float32(op.Deviation*ops.Noise(op.Seed, uint64(first+i)))
			}
			switch op.Out.DType {
			case ops.BF16:
				w.Narrow(bf16s(op.Out)[first:], x)
			case ops.F16:
				for i, v := range x {
					ops.Elems[ops.Float16](op.Out.Host)[first+i] = ops.ToF16(v)
				}
			default:
				copy(f32s(op.Out)[first:], x)
			}
		}
	})
	return func() {
		b.smallPaged.enlarge(op.Out.Host)
		b.pool.share(j, ceilDiv(n, piece))
	}
}
