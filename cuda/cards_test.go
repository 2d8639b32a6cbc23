package cuda

import (
	"fmt"
	"maps"
	"math"
	"path/filepath"
	"slices"
	"testing"

	"github.com/shunt/shunt/ops"
)

// publishedOperations returns steps of each published shape, and GEMMs in each format, at sizes from one token on.
func publishedOperations(t *testing.T) []ops.Op {
	t.Helper()
	list := slices.Concat(everyKernel(t), mixedAttention("gpt-oss", "gpt-oss_fp8", "deepseek-v3"))
	dirs, _ := filepath.Glob("../scripts/shapes/*")
	if len(dirs) == 0 {
		t.Fatal("found no shapes")
	}
	for _, dir := range dirs {
		list = slices.Concat(list, step(t, dir, 1, 1, false), step(t, dir, 1, 64, false), step(t, dir, 1, 8192, true))
	}
	types := slices.DeleteFunc(ops.BlockTypes(), func(t ops.BlockType) bool { return t == ops.BlockF32 || t == ops.BlockF16 })
	for tokens := 1; tokens <= 8192; tokens *= 2 {
		list = append(list, step(t, largeModel, 2, tokens, true)...)
		for format := range packings {
			list = append(list, quantGEMMs(format, tokens)...)
		}
		for _, kind := range types {
			list = append(list, blockGEMM(kind, kind, tokens), blockGEMM(kind, ops.BlockQ6K, tokens))
		}
	}
	return list
}

func TestLaunchesFitTheSmallestCard(t *testing.T) {
	list := publishedOperations(t)
	for _, card := range []struct {
		target
		shared int
	}{{newTarget(86, 28, 13000, Options{}), leastSharedMemory}, {h100, 226 << 10}} {
		for _, l := range plan(t, card.target, list) {
			room := card.shared
			if l.name == "gemm_wgmma" || l.name == "gemm_fp8" {
				room += 1 << 10 // which the others leave for static shared memory, and these have none
			}
			if l.shared > room || l.threads > 1024 || l.blockRows > math.MaxUint16 {
				t.Fatalf("%v has %d bytes of shared memory, %d threads and %d rows of blocks", l.kernel, l.shared, l.threads, l.blockRows)
			}
		}
	}
}

// TestKernelsFitOtherCards compiles each portable kernel for Ada and for both kinds of Blackwell, in the instance that takes
// the most dynamic shared memory. With its static shared memory, which only the compiler knows and which grows with the
// threads, that must fit a consumer card.
func TestKernelsFitOtherCards(t *testing.T) {
	const mostStatic = 48 << 10 // the compiler refuses more
	c, list := newCompiler(findNVRTC(t), ""), publishedOperations(t)
	for _, card := range []struct{ capability, multiprocessors int }{{89, 128}, {100, 148}, {120, 170}} {
		target := newTarget(card.capability, card.multiprocessors, 13000, Options{})
		largest := map[string]kernel{"swap": swapKernel()}
		for _, l := range plan(t, target, list) {
			name := l.name
			if l.shared+mostStatic > leastSharedMemory {
				name += fmt.Sprint("/threads=", l.threads)
			}
			if k, seen := largest[name]; !seen || l.shared > k.shared {
				largest[name] = l.kernel
			}
		}
		for _, name := range slices.Sorted(maps.Keys(largest)) {
			t.Run(fmt.Sprint(target.sm, "/", name), func(t *testing.T) {
				t.Parallel()
				compileFor(t, c, largest[name], target.sm, leastSharedMemory)
			})
		}
	}
}
