package cuda

import (
	"bytes"
	"slices"
	"testing"

	"github.com/shunt/shunt/ops"
)

// TestMendStalls plants instructions from ptxas 13.0 in a real cubin, in which nothing else may change.
func TestMendStalls(t *testing.T) {
	c := newCompiler(findNVRTC(t), "")
	cubin, err := c.cubin(newKernel("embed", constants{"kHidden": 64}), "sm_90a")
	if err != nil {
		t.Fatal(err)
	}
	sections, err := codeSections(cubin)
	if err != nil || len(sections) != 1 {
		t.Fatalf("the cubin has %d sections of code: %v", len(sections), err)
	}
	planted := func(code ...[]uint64) []byte {
		with := slices.Clone(cubin)
		copy(with[sections[0].Offset:], ops.Bytes(slices.Concat(code...)))
		return with
	}
	var (
		zero        = []uint64{0x0000000000127805, 0x000fc4000001ff00} // CS2R R18, SRZ; stall 2
		slowerZero  = []uint64{0x0000000000127805, 0x000fc6000001ff00} // stall 3
		overwrite   = []uint64{0x0000010015128825, 0x004fc600078e0218} // @!P0 IMAD.WIDE R18, R21, 0x100, R24; stall 3
		always      = []uint64{0x0000010015127825, 0x004fc600078e0218} // without the guard
		read        = []uint64{0x000000ff1200720c, 0x000fe20003f05070} // ISETP.NE.U32.AND P0, PT, R18, RZ, PT
		guardedRead = []uint64{0x000000ff1200820c, 0x000fe20003f05070} // with @!P0
		otherRead   = []uint64{0x000000ff1400720c, 0x000fe20003f05070} // of R20
	)
	for name, test := range map[string]struct{ first, second, third, wantFirst []uint64 }{
		"read a cycle early":       {zero, overwrite, read, slowerZero},
		"read in time":             {slowerZero, overwrite, read, slowerZero},
		"overwritten in all lanes": {zero, always, read, zero},
		"read where overwritten":   {zero, overwrite, guardedRead, zero},
		"not read":                 {zero, overwrite, otherRead, zero},
	} {
		got, err := mendStalls(planted(test.first, test.second, test.third))
		if err != nil || !bytes.Equal(got, planted(test.wantFirst, test.second, test.third)) {
			t.Errorf("%s: the cubin is not as it should be (error: %v)", name, err)
		}
	}
}
