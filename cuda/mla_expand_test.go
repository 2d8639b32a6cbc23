package cuda

import (
	"testing"

	"github.com/shunt/shunt/ops"
)

func TestWhichChunksAreExpanded(t *testing.T) {
	b := openOrSkip(t, Options{})
	if !b.target.wgmma {
		t.Skip("the card has only the absorbed form")
	}
	const heads = 128
	for _, c := range []struct {
		load
		expanded, passHeads int32
	}{
		{load{1, 512, 512}, 1, heads},
		{load{40, 128, 128}, 40, heads},
		{load{1, 1024, 8192}, 1, heads / 2}, // the scratch holds all heads of 4,096 positions
		{load{64, 4, 2048}, 0, 0},           // as with drafts
		{load{1, 256, 65536}, 0, 0},         // a pass would have two heads, and leave the card idle
	} {
		a := &ops.Arena{Backend: b}
		layer := newLayer(a, c.load)
		op, _ := deepSeek(heads, ops.BF16)(layer)
		if err := ops.Run(b, append(layer.fills, op)...); err != nil || a.Err != nil {
			t.Fatal(err, a.Err)
		}
		plan, err := ops.Download[int32](b, b.scratch["mla expansion"])
		if err != nil {
			t.Fatal(err)
		}
		absorbed := int32(c.sequences) - c.expanded
		if tokens, chunks, passHeads := plan[0], plan[1], plan[4]; tokens != absorbed*int32(c.tokens) || chunks != absorbed || passHeads != c.passHeads {
			t.Errorf("%v: %d tokens of %d chunks are absorbed, and a pass has %d heads; want %d chunks and %d heads",
				c.load, tokens, chunks, passHeads, absorbed, c.passHeads)
		}
	}
}
