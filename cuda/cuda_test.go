package cuda_test

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/shunt/shunt/cuda"
	"github.com/shunt/shunt/internal/backendtest"
	"github.com/shunt/shunt/ops"
	"github.com/shunt/shunt/ops/opstest"
)

func TestOperations(t *testing.T) {
	for name, options := range map[string]cuda.Options{"tuned": {}, "portable": {Portable: true}, "deterministic": {Deterministic: true}} {
		t.Run(name, func(t *testing.T) { opstest.Run(t, backendtest.GPU(t, options)) })
	}
}

// TestLargestTiles runs the portable kernels with the tiles of a long prefill, for which the cases are otherwise too small.
func TestLargestTiles(t *testing.T) {
	for name, capability := range map[string]int{"consumer": 89, "datacenter": 100} {
		open := func(t *testing.T, deterministic bool) backendtest.Open {
			gpu := backendtest.GPU(t, cuda.Options{Portable: true, Deterministic: deterministic})
			return func(t *testing.T) ops.Backend { return cuda.OnOneMultiprocessor(gpu(t), capability) }
		}
		t.Run(name, func(t *testing.T) {
			opstest.Run(t, open(t, false))
			opstest.RunInvariant(t, open(t, true))
		})
	}
}

// TestQuickPrompts runs the forms that a deterministic back end has for prompts.
func TestQuickPrompts(t *testing.T) {
	opstest.RunPrompts(t, backendtest.GPU(t, cuda.Options{Deterministic: true}))
}

// TestQuick runs each kernel about once, for those who cannot wait for TestOperations.
func TestQuick(t *testing.T) {
	for name, options := range map[string]cuda.Options{"tuned": {}, "portable": {Portable: true}} {
		t.Run(name, func(t *testing.T) { opstest.RunNamed(t, backendtest.GPU(t, options), cuda.QuickCases...) })
	}
	t.Run("deterministic", func(t *testing.T) {
		opstest.RunNamed(t, backendtest.GPU(t, cuda.Options{Deterministic: true}), cuda.QuickDeterministicCases...)
	})
}

// TestMendedKernel runs an instance that faults on an H100 as NVRTC 13.0 compiles it. See mendStalls.
func TestMendedKernel(t *testing.T) {
	opstest.RunNamed(t, backendtest.GPU(t, cuda.Options{Portable: true, Deterministic: true}),
		"Quantised/int8/Linear/accumulate_f32_n=64_k=64_group=32_f16/max=8")
}

// Fill goes through a few buffers of 4 MiB, which many readers share.
func TestFillOfLargeTensors(t *testing.T) {
	b := backendtest.GPU(t, cuda.Options{})(t)
	arena := &ops.Arena{Backend: b}
	var fills errgroup.Group
	var tensors []ops.Tensor
	var contents [][]byte
	for i := range 32 {
		data := make([]byte, 9<<20+12345*i)
		_, _ = rand.NewChaCha8([32]byte{byte(i)}).Read(data)
		tensors, contents = append(tensors, arena.New(ops.U8, len(data))), append(contents, data)
	}
	for i, tensor := range tensors {
		fills.Go(func() error { return ops.Fill(b, tensor, bytes.NewReader(contents[i])) })
	}
	if err := errors.Join(arena.Err, fills.Wait()); err != nil {
		t.Fatal(err)
	}
	for i, tensor := range tensors {
		if got, err := ops.Download[byte](b, tensor); err != nil || !bytes.Equal(got, contents[i]) {
			t.Errorf("tensor %d does not hold what was read: %v", i, err)
		}
	}
	if err := ops.Fill(b, tensors[1], bytes.NewReader(contents[0])); err == nil {
		t.Error("a source that is too short gave no error")
	}
}

func TestDeterministic(t *testing.T) {
	for name, portable := range map[string]bool{"tuned": false, "portable": true} {
		t.Run(name, func(t *testing.T) {
			opstest.RunInvariant(t, backendtest.GPU(t, cuda.Options{Deterministic: true, Portable: portable}))
		})
	}
}
