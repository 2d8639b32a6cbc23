// Command gen writes package kernel's AVX2 assembly. It is a module of its own, so that shunt does not depend on avo.
//
// Package kernel states each kernel's contract. Operands are in the Go assembler's order, destination last.
package main

import (
	"fmt"
	"math"

	. "github.com/mmcloughlin/avo/build"   //nolint:revive // so that the code reads as assembly
	. "github.com/mmcloughlin/avo/operand" //nolint:revive // so that the code reads as assembly
	"github.com/mmcloughlin/avo/reg"
)

const (
	lanes       = 8 // float32 values in a vector
	vectorBytes = 4 * lanes
	lineBytes   = 64

	tileRows, tileCols = 6, 4 // kernel.TileRows and kernel.TileCols
)

type vector = reg.VecVirtual

func main() {
	ConstraintExpr("!purego")
	for rows := 1; rows <= tileRows; rows++ {
		product(rows)
		blend(rows)
	}
	rowKernels()
	Generate()
}

// kernel emits a function.
func kernel(name, signature string, body func()) {
	TEXT(name+"AVX2", NOSPLIT, "func"+signature)
	Pragma("noescape")
	body()
	VZEROUPPER()
	RET()
}

// base, length, integer and splat load a parameter.
func base(slice string) reg.Register   { return Load(Param(slice).Base(), GP64()) }
func length(slice string) reg.Register { return Load(Param(slice).Len(), GP64()) }
func integer(name string) reg.Register { return Load(Param(name), GP64()) }

func splat(name string) vector {
	v := YMM()
	VBROADCASTSS(address(name), v)
	return v
}

// address returns where a scalar parameter lies.
func address(name string) Mem {
	param, err := Param(name).Resolve()
	if err != nil {
		panic(err)
	}
	return param.Addr
}

// stride loads a parameter that counts elements of the given size, as bytes.
func stride(name string, size int) reg.Register {
	r := integer(name)
	SHLQ(U8(math.Ilogb(float64(size))), r)
	return r
}

func clone(r reg.Register) reg.Register {
	c := GP64()
	MOVQ(r, c)
	return c
}

func at(pointer reg.Register, offset int) Mem { return Mem{Base: pointer, Disp: offset} }

func load(m Mem) vector {
	v := YMM()
	VMOVUPS(m, v)
	return v
}

func zero() vector {
	v := YMM()
	VXORPS(v, v, v)
	return v
}

var constants = map[[lanes]uint32]Mem{}

// table returns a constant vector.
func table(name string, words [lanes]uint32) Mem {
	m, ok := constants[words]
	if !ok {
		m = GLOBL(name, RODATA|NOPTR)
		for i, word := range words {
			DATA(4*i, U32(word))
		}
		constants[words] = m
	}
	return m
}

// bits and float return a constant with the same value in every lane.
func bits(word uint32) Mem {
	var words [lanes]uint32
	for i := range words {
		words[i] = word
	}
	return table(fmt.Sprintf("all%08x", word), words)
}

func float(f float32) Mem { return bits(math.Float32bits(f)) }

// widener returns a function that loads a vector's worth of BF16 values as float32. The load fills both
// halves of the register, so that one shuffle within halves does the rest.
func widener() func(Mem) vector {
	var control [lanes]uint32
	for i := range uint32(lanes) {
		control[i] = (2*i+1)<<24 | (2*i)<<16 | 0x8080 // 0x80 selects zero
	}
	shuffle := load(table("widen", control))
	return func(m Mem) vector {
		v := YMM()
		VBROADCASTI128(m, v)
		VPSHUFB(shuffle, v, v)
		return v
	}
}
