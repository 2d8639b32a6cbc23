package host

import (
	"slices"

	"github.com/shunt/shunt/ops"
)

// row returns row i of a tensor whose last axis is its rows' width, whatever its other axes.
func row[T any](t ops.Tensor, i int) []T {
	size := t.Dim(-1) * t.DType.Size()
	return ops.Elems[T](t.Host[i*size : (i+1)*size])
}

var nowhere = ops.Place{To: -1, ID: ops.NoExpert}

// lookUp returns the place of a row's choice k, and whether the id is a proper one.
func lookUp(places ops.Tensor, ids []int32, k, turn int) (ops.Place, bool) {
	id := int(ids[k])
	if id < 0 || id >= places.Dim(0) || slices.Contains(ids[:k], ids[k]) {
		return nowhere, id == ops.NoExpert
	}
	copies := ops.Elems[ops.Place](places.Host)[id*places.Dim(1):]
	return copies[turn%int(copies[0].Copies)], true
}

func (d *Device) dispatchSend(op ops.DispatchSend) {
	rows := min(max(Live(op.Rows)-op.Skip, 0), op.Rows.Max)
	if op.Sent.Present() {
		ops.Elems[int32](op.Sent.Host)[0] = int32(rows)
	}
	for t := range rows {
		d.sendToken(op, t)
	}
}

func (d *Device) sendToken(op ops.DispatchSend, t int) {
	var targets [ops.MaxTopK]int32
	from := offset(op.First) + t
	ids := row[int32](op.In.IDs, from)
	begin := func(to ops.Inbox, at int) {
		copy(row[byte](to.Weights, at), row[byte](op.In.Weights, from))
		for k := range ids {
			row[int32](to.IDs, at)[k] = ops.NoExpert
		}
	}
	if !op.Positions.Present() {
		for _, to := range op.To {
			begin(to, t)
		}
	}
	for k, id := range ids {
		place, proper := lookUp(op.Places, ids, k, op.Rank+op.Skip+from)
		if !proper {
			d.fail(op.Rank, ops.PhaseDispatch, ops.ErrBadExpert)
		}
		targets[k] = place.To
		if op.Firsts.Present() {
			row[int32](op.Firsts, t)[k], row[float32](op.Factors, t)[k] = ops.NoExpert, 1
		}
		if place == nowhere {
			continue
		}
		at, first := t, slices.Index(targets[:], place.To)
		if op.Positions.Present() {
			if at = int(row[int32](op.Positions, t)[k]); first == k {
				begin(op.To[place.To], at)
			}
		}
		row[int32](op.To[place.To].IDs, at)[k] = place.ID
		if op.Load.Present() {
			ops.Elems[uint64](op.Load.Host)[id]++
		}
		if first == k {
			sendRow(op.To[place.To], at, row[ops.BFloat16](op.In.Rows, from), op.PowerOfTwo)
		}
		if op.Tally.Present() {
			tally := row[uint64](op.Tally, int(place.To))
			if tally[1]++; first == k {
				tally[0]++
			}
		}
		if op.Firsts.Present() && first == k {
			row[int32](op.Firsts, t)[k], row[float32](op.Factors, t)[k] = 0, row[float32](op.In.Weights, t)[k]
		} else if op.Firsts.Present() {
			row[float32](op.Factors, t)[first] = 1
		}
	}
}

// offset returns the value of an optional I32 [1], or 0.
func offset(t ops.Tensor) int {
	if !t.Present() {
		return 0
	}
	return int(ops.Elems[int32](t.Host)[0])
}

func sendRow(to ops.Inbox, at int, src []ops.BFloat16, powerOfTwo bool) {
	if to.Rows.DType == ops.BF16 {
		copy(row[ops.BFloat16](to.Rows, at), src)
		return
	}
	dst, scales := row[ops.FP8](to.Rows, at), row[float32](to.Scales, at)
	for block := range scales {
		first := block * ops.ScaleBlock
		scales[block] = ops.ToFP8(dst[first:], src[first:min(first+ops.ScaleBlock, len(src))], powerOfTwo)
	}
}

// eachToken visits the live tokens of all sources. It gives each one's row in tensors of shape [sources, capacity, any].
func eachToken(counts ops.Tensor, capacity int, visit func(source, t, i int)) {
	for source, count := range ops.Elems[int32](counts.Host) {
		for t := range int(count) {
			visit(source, t, source*capacity+t)
		}
	}
}

func forward(op ops.Forward) {
	capacity := op.In.IDs.Dim(1)
	eachToken(op.Counts, capacity, func(source, t, from int) {
		at := op.Origins[source]*capacity + t
		for member, to := range op.To {
			copy(row[byte](to.Weights, at), row[byte](op.In.Weights, from))
			slots, choices := row[int32](to.IDs, at), uint64(0)
			for k, id := range row[int32](op.In.IDs, from) {
				if slots[k] = ops.NoExpert; id >= 0 && int(id)/op.Slots == member {
					slots[k], choices = id%int32(op.Slots), choices+1
				}
			}
			if choices == 0 {
				continue
			}
			if op.In.Rows.Present() {
				copy(row[byte](to.Rows, at), row[byte](op.In.Rows, from))
			}
			if op.In.Scales.Present() {
				copy(row[byte](to.Scales, at), row[byte](op.In.Scales, from))
			}
			if op.Tally.Present() {
				tally := row[uint64](op.Tally, member)
				tally[0], tally[1] = tally[0]+1, tally[1]+choices
			}
		}
	})
}

func combineSend(op ops.CombineSend) {
	topK, sum := op.Choices.Dim(2), make([]float32, op.In.Dim(-1))
	eachToken(op.Counts, op.Choices.Dim(1), func(source, t, i int) {
		lone := ops.IsLone(row[int32](op.Choices, i))
		if lone && op.LoneSent {
			return
		}
		var first []ops.BFloat16
		for k, choice := range row[int32](op.Choices, i) {
			if choice == ops.NoExpert {
				continue
			}
			if !op.Indexed {
				choice = int32(i*topK + k)
			}
			parts := op.Out[source].Dim(1)
			y, out := row[ops.BFloat16](op.In, int(choice)), row[ops.BFloat16](op.Out[source], t*parts+k%parts)
			if !op.Sum || lone {
				copy(out, y)
				continue
			}
			if first == nil {
				first = out
				clear(sum)
			}
			addScaled(sum, row[float32](op.Weights, i)[k], y)
		}
		for c := range first {
			first[c] = ops.ToBF16(sum[c])
		}
	})
}

func addScaled(sum []float32, weight float32, y []ops.BFloat16) {
	for c, value := range y {
		sum[c] += weight * value.Float32()
	}
}

// OutputRow returns the row of a Combine's In that holds token t's choice k.
func OutputRow(op ops.Combine, t, k int) int {
	if op.First.Present() {
		return int(row[int32](op.IDs, t)[k])
	}
	return t*op.IDs.Dim(1) + k
}

// ResultRow returns the row of a Combine's Out and Addend that belongs to token t.
func ResultRow(op ops.Combine, t int) int { return offset(op.First) + t }

// combineToBF16 is the ops.Combine that stores.
func combineToBF16(op ops.Combine) {
	sum := make([]float32, op.Out.Dim(1))
	for t := range Live(op.Rows) {
		clear(sum)
		for k, id := range row[int32](op.IDs, t) {
			if id != ops.NoExpert {
				addScaled(sum, row[float32](op.Weights, t)[k], row[ops.BFloat16](op.In, OutputRow(op, t, k)))
			}
		}
		for c := range sum {
			sum[c] *= op.Scale
		}
		if op.Addend.Present() {
			addScaled(sum, 1, row[ops.BFloat16](op.Addend, ResultRow(op, t)))
		}
		out := row[ops.BFloat16](op.Out, ResultRow(op, t))
		for c := range out {
			out[c] = ops.ToBF16(sum[c])
		}
	}
}
