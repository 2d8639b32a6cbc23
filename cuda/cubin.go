package cuda

import (
	"bytes"
	"debug/elf"
	"encoding/binary"
	"fmt"
	"slices"
	"strings"
)

// codeSections returns the sections of a cubin that hold machine code, one for each function.
func codeSections(cubin []byte) ([]*elf.Section, error) {
	// CUDA 12 writes its own version in the header's e_version, which package elf refuses.
	const versionAt = 20
	standard := slices.Clone(cubin)
	binary.LittleEndian.PutUint32(standard[versionAt:], uint32(elf.EV_CURRENT))
	file, err := elf.NewFile(bytes.NewReader(standard))
	if err != nil {
		return nil, fmt.Errorf("reading a cubin: %w", err)
	}
	return slices.DeleteFunc(file.Sections, func(s *elf.Section) bool { return !strings.HasPrefix(s.Name, ".text.") }), nil
}

// mendStalls returns a copy of a cubin without a fault of ptxas, seen in CUDA 13.0 in a few instances of ten thousand.
//
// No hardware checks that the result of a short instruction is ready. The compiler counts the cycles, and gives each
// instruction a stall. This is what it may make of `p = live ? base + row * 256 : nullptr; if (p) ...`:
//
//	     CS2R R18, SRZ                     stall 2   zeroes R18 and R19, which takes 6 cycles
//	@!P0 IMAD.WIDE R18, R21, 0x100, R24    stall 3   takes 3
//	     ISETP.NE.U32.AND P0, PT, R18, RZ
//
// It counts from the second write alone. A lane that skips that one reads what R18 held before. Whether the three come so
// close depends on the whole kernel and on its shape, so no way of writing the source rules it out.
//
// The mend lengthens the first stall. That is always safe, so a false alarm costs a cycle or two and nothing else.
func mendStalls(cubin []byte) ([]byte, error) {
	sections, err := codeSections(cubin)
	if err != nil {
		return nil, err
	}
	cubin = slices.Clone(cubin)
	for _, s := range sections {
		code := cubin[s.Offset : s.Offset+s.Size]
		for ; len(code) >= instructionBytes; code = code[instructionBytes:] {
			if first := instruction(code); first.opcode() == opcodeCS2R {
				first.lengthenStall(missingCycles(code))
			}
		}
	}
	return cubin, nil
}

// missingCycles takes code that starts with a CS2R, and returns how much too early its result may be read.
func missingCycles(code []byte) int {
	const latency = 6
	zeroing := instruction(code)
	pair, cycles := zeroing.destination(), zeroing.stall()
	var overwriting instruction
	for code = code[instructionBytes:]; cycles < latency && len(code) >= instructionBytes; code = code[instructionBytes:] {
		next := instruction(code)
		if overwriting != nil && next.guard() != overwriting.guard() && next.mayRead(pair) {
			return latency - cycles
		}
		if next.guard() != unguarded && next.destination()&^1 == pair {
			overwriting = next
		}
		cycles += next.stall()
	}
	return 0
}

// instruction is code that starts with a machine instruction. These fields are the same from sm_80 to sm_120:
//
//	bits    0-11     12-15   16-23         24-31, 32-39, 64-71   105-108
//	        opcode   guard   destination   sources               stall
//
// An instruction with fewer registers has other things in their places.
type instruction []byte

const (
	instructionBytes = 16
	opcodeCS2R       = 0x805
	unguarded        = 7 // the predicate PT
)

func (i instruction) opcode() uint16           { return binary.LittleEndian.Uint16(i) & 0xfff }
func (i instruction) guard() byte              { return i[1] >> 4 }
func (i instruction) destination() byte        { return i[2] }
func (i instruction) stall() int               { return int(i[13] >> 1 & 0xf) }
func (i instruction) lengthenStall(cycles int) { i[13] += byte(cycles) << 1 }

// mayRead takes the first register of a pair, which is even.
func (i instruction) mayRead(pair byte) bool {
	return i[3]&^1 == pair || i[4]&^1 == pair || i[8]&^1 == pair
}
