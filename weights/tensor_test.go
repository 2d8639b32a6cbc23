package weights

import (
	"bytes"
	"encoding/binary"
	"math"
	"slices"
	"testing"
)

// unaligned stores elements at an odd address, as a file with an unpadded header does.
func unaligned[T uint16 | uint32](t *testing.T, dtype DType, elements ...T) Tensor {
	data, err := binary.Append([]byte{0}, binary.LittleEndian, elements)
	must(t, err)
	return Tensor{Name: "x", DType: dtype, Shape: []int{len(elements)}, Data: data[1:]}
}

// ieee evaluates a 16-bit float from the definition.
func ieee(bits uint16, fractionBits int) float64 {
	top := 1<<(15-fractionBits) - 1
	exponent, fraction := int(bits&0x7fff)>>fractionBits, float64(bits&(1<<fractionBits-1))
	sign := 1 - 2*float64(bits>>15)
	switch {
	case exponent == top && fraction != 0:
		return math.NaN()
	case exponent == top:
		return sign * math.Inf(1)
	case exponent == 0:
		return sign * math.Ldexp(fraction, 1-top/2-fractionBits)
	}
	return sign * math.Ldexp(fraction+float64(int(1)<<fractionBits), exponent-top/2-fractionBits)
}

func TestFloat32OfEveryHalf(t *testing.T) {
	all := make([]uint16, 1<<16)
	for i := range all {
		all[i] = uint16(i)
	}
	for dtype, fractionBits := range map[DType]int{F16: 10, BF16: 7} {
		values, err := unaligned(t, dtype, all...).Float32()
		must(t, err)
		for _, bits := range all {
			got, want := float64(values[bits]), ieee(bits, fractionBits)
			if math.Float64bits(got) != math.Float64bits(want) && (!math.IsNaN(got) || !math.IsNaN(want)) {
				t.Fatalf("%s %#04x is %v, want %v", dtype, bits, got, want)
			}
		}
	}
}

func TestFloat32OfF32(t *testing.T) {
	got, err := unaligned[uint32](t, F32, 0x3f800001, 0xc0200000, 1).Float32()
	if want := []float32{1 + 0x1p-23, -2.5, 0x1p-149}; err != nil || !slices.Equal(got, want) {
		t.Errorf("got %v (%v), want %v", got, err, want)
	}
}

func TestBF16RoundsToNearestEven(t *testing.T) {
	// Below a tie, a tie down, above a tie, a tie up, and the largest number.
	for _, c := range []struct {
		from Tensor
		want []uint16
	}{
		{
			unaligned[uint32](t, F32, 0x3f807fff, 0x3f808000, 0x3f808001, 0xbf818000, 0x7f7fffff),
			[]uint16{0x3f80, 0x3f80, 0x3f81, 0xbf82, 0x7f80},
		},
		{
			unaligned[uint16](t, F16, 0x3c03, 0x3c04, 0x3c05, 0xbc0c, 0x7bff),
			[]uint16{0x3f80, 0x3f80, 0x3f81, 0xbf82, 0x4780},
		},
	} {
		got, err := c.from.asBF16()
		if want := unaligned(t, BF16, c.want...).Data; err != nil || !bytes.Equal(got, want) {
			t.Errorf("%s gives % x (%v), want % x", c.from.DType, got, err, want)
		}
	}
}

func TestBF16KeepsNaN(t *testing.T) {
	got, err := unaligned[uint32](t, F32, 0x7f800001, 0xffffffff).asBF16()
	must(t, err)
	for i := range 2 {
		if bits := binary.LittleEndian.Uint16(got[2*i:]); !math.IsNaN(ieee(bits, 7)) {
			t.Errorf("NaN %d became %#04x", i, bits)
		}
	}
}

func TestBF16IsNotCopied(t *testing.T) {
	x := unaligned[uint16](t, BF16, 1, 2)
	if got, err := x.asBF16(); err != nil || &got[0] != &x.Data[0] || len(got) != 4 {
		t.Errorf("got a copy, % x (%v)", got, err)
	}
}

func TestQuantisedWeightsAreRefused(t *testing.T) {
	x := Tensor{Name: "gate.weight", DType: F8E4M3, Shape: []int{1}, Data: []byte{0}}
	_, err := x.asBF16()
	wantError(t, err, "gate.weight", "F8_E4M3")
	_, err = x.Float32()
	wantError(t, err, "gate.weight", "F8_E4M3")
}

func TestAt(t *testing.T) {
	x := Tensor{Name: "experts", DType: F16, Shape: []int{3, 2}, Data: []byte("aabbccddeeff")}
	row := x.at(1)
	if row.Name != "experts" || !slices.Equal(row.Shape, []int{2}) || string(row.Data[:cap(row.Data)]) != "ccdd" {
		t.Errorf("got %+v", row)
	}
	for name, outside := range map[string]func(){
		"before": func() { x.at(-1) },
		"after":  func() { x.at(3) },
		"scalar": func() { row.at(0).at(0) },
	} {
		t.Run(name, func(t *testing.T) {
			defer func() {
				if recover() == nil {
					t.Error("no panic")
				}
			}()
			outside()
		})
	}
}
