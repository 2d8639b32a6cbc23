package opstest

import (
	"fmt"
	"slices"

	"github.com/shunt/shunt/ops"
)

type deltaShape struct {
	keyHeads, valueHeads, keyDim, valueDim, taps int
	drafts                                       bool
}

func (s deltaShape) String() string {
	return fmt.Sprintf("keys=%dx%d_values=%dx%d_taps=%d", s.keyHeads, s.keyDim, s.valueHeads, s.valueDim, s.taps) + when(s.drafts, "_drafts")
}

var deltaShapes = []struct {
	prefix string
	deltaShape
	maxima []int
}{
	{"", deltaShape{2, 4, 16, 16, 4, true}, []int{2, 64, largest}},
	{"", deltaShape{1, 3, 48, 80, 2, false}, []int{1, 32}},
	{"", deltaShape{2, 2, 128, 32, 8, true}, []int{8, 130}},
	{"", deltaShape{1, 2, 128, 32, 4, false}, []int{2, 130}},
	{"", deltaShape{2, 4, 128, 80, 4, true}, []int{3, largest}},
	{"", deltaShape{1, 3, 32, 32, 3, false}, []int{2, 16}}, // three taps go with the sigmoid gate
	{published, deltaShape{16, 32, 128, 128, 4, true}, []int{3, 20}},
}

func gatedDeltaCases() []testCase {
	var cases []testCase
	for _, s := range deltaShapes {
		name := "GatedDelta/" + s.prefix + s.String()
		cases = slices.Concat(cases,
			forMaxima(name, s.maxima[len(s.maxima)-2:], func(r *rig, most int) { testGatedDelta(r, s.deltaShape, most, false) }),
			forMaxima(name+"/decode", s.maxima[:len(s.maxima)-1], func(r *rig, most int) { testGatedDelta(r, s.deltaShape, most, true) }))
	}
	long := deltaShape{1, 2, 128, 64, 4, false} // over several steps, errors in the state have thousands of tokens to grow in
	return append(cases, forMaxima("GatedDelta/"+published+long.String(), []int{1100}, func(r *rig, most int) { testGatedDelta(r, long, most, false) })...)
}

// gatedDelta returns a GatedDeltaRule with sequence slots for some sequences.
func (r *rig) gatedDelta(s deltaShape, most, rows, sequences int, decodeOnly bool) recurrent {
	channels, width := 2*s.keyHeads*s.keyDim+s.valueHeads*s.valueDim, s.valueHeads*s.valueDim
	op := ops.GatedDeltaRule{
		KeyHeads: s.keyHeads, In: r.alloc("In", ops.BF16, rows, channels+width), Rates: r.alloc("Rates", ops.F32, rows, 2*s.valueHeads),
		Conv: r.normal(r.alloc("Conv", ops.F32, s.taps, channels), 0.5), Norm: r.gains("Norm", s.valueDim), Eps: 1e-5, SigmoidGate: s.taps == 3,
		DecayLog: r.decayLogs(s.valueHeads), DecayBias: r.normal(r.alloc("DecayBias", ops.F32, s.valueHeads), 1),
		History: r.alloc("History", ops.BF16, sequences+1, s.taps-1, channels),
		State:   r.alloc("State", ops.F32, sequences+1, s.valueHeads, s.keyDim, s.valueDim),
		Scratch: r.alloc("Scratch", ops.BF16, rows, channels), Out: r.alloc("Out", ops.BF16, rows, width),
	}
	return recurrent{
		batch: r.stateBatch(most, rows, decodeOnly, s.drafts), states: []ops.Tensor{op.History, op.State},
		inputs: []ops.Tensor{op.In, op.Rates}, scratch: []ops.Tensor{op.Scratch}, out: op.Out,
		with: func(b ops.Batch) []ops.Op { op.Batch = b; return []ops.Op{op} },
	}
}

func testGatedDelta(r *rig, s deltaShape, most int, decodeOnly bool) {
	room := most
	if !decodeOnly {
		room = min(most, 1<<21/(s.valueHeads*s.keyDim*s.valueDim))
	}
	r.gatedDelta(s, most, capacity(most), room, decodeOnly).test(r)
}

func sameDelta(r *rig, s deltaShape, maxima []int) {
	r.gatedDelta(s, wholeChunks, capacity(largest), chunkedSequences, false).sameInChunks(r, maxima)
}
