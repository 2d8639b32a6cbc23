package opstest

import "github.com/shunt/shunt/ops"

func copyRunCases() []testCase { return forMaxima("CopyRun", []int{1, largest}, testCopyRun) }

// testCopyRun takes rows from the middle of some tensors, and puts them in the middle of others and at the start of a third set.
func testCopyRun(r *rig, most int) {
	const spare = 5
	take := ops.CopyRun{Rows: r.count(most), From: r.alloc("From", ops.I32, 1)}
	put := ops.CopyRun{Rows: take.Rows, To: r.alloc("To", ops.I32, 1)}
	keep := ops.CopyRun{Rows: take.Rows}
	for _, t := range []ops.Tensor{{DType: ops.F32, Shape: []int{most + spare}}, {DType: ops.BF16, Shape: []int{most + spare, 3, 634}}} {
		take.In = append(take.In, r.alloc("In", t.DType, t.Shape...))
		take.Out = append(take.Out, r.alloc("taken", t.DType, t.Shape...))
		put.Out = append(put.Out, r.alloc("Out", t.DType, t.Shape...))
		keep.Out = append(keep.Out, r.alloc("kept", t.DType, t.Shape...))
	}
	put.In, keep.In = take.Out, take.Out
	p := r.record(take, keep, put)
	for _, run := range replays(most) {
		setLive(take.Rows, run.live)
		ints(take.From)[0], ints(put.To)[0] = 1+r.Int32N(spare), 1+r.Int32N(spare)
		for _, in := range take.In {
			r.normal(in, 1)
		}
		r.check(run, p)
	}
}
