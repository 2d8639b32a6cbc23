package opstest

import (
	"bytes"
	"slices"

	"github.com/shunt/shunt/ops"
)

func memoryCases() []testCase {
	return []testCase{{"Memory/copies", testCopies}, {"Memory/order", testOrder}}
}

// testCopies moves sizes from one byte to more than a staging buffer is likely to hold.
func testCopies(r *rig) {
	b := r.backend()
	for _, size := range []int{1, 4099, 20<<20 + 3} {
		t, err := b.Alloc(ops.U8, size+2)
		must(err)
		if start := t.Addr | uint64(address(t.Host)); start%256 != 0 {
			r.failf("Alloc gave address %#x, which is not a multiple of 256", start)
		}
		want := make([]byte, size+2)
		for i := range size {
			want[1+i] = byte(i%251 + 1)
		}
		src := slices.Clone(want[1 : 1+size])
		must(b.Write(t.Slice(1, size+2), src))
		clear(src)
		got, err := ops.Download[byte](b, t)
		must(err)
		if !bytes.Equal(got, want) {
			r.failf("%d bytes written into the middle of a new tensor came back changed, or not between zeros", size)
		}
	}
}

// testOrder queues many steps before it waits for any, as an engine does.
func testOrder(r *rig) {
	const steps = 40
	op := r.embed(1, 72)
	setLive(op.Rows, 1)
	p := r.record(op)
	tokens, out := r.onDevice(op.Tokens), r.onDevice(op.Out)
	var got [steps]ops.Tensor
	var waits [steps]func() error
	token := make([]int32, 1)
	for step := range steps {
		token[0], got[step] = int32(step), temporary(ops.F32, 72)
		must(r.backend().Write(tokens, ops.Bytes(token)))
		must(p.Run())
		waits[step] = r.backend().Read(got[step].Host, out)
	}
	var wrong []int
	for step, wait := range waits {
		must(wait())
		ints(op.Tokens)[0] = int32(step)
		consult(op)
		if !bytes.Equal(got[step].Host, op.Out.At(0).Host) {
			wrong = append(wrong, step)
		}
	}
	if wrong != nil {
		r.failf("of %d queued rounds of Write, Run and Read, these read another's result: %v", steps, wrong)
	}
}
