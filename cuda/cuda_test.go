package cuda_test

import (
	"testing"

	"github.com/shunt/shunt/cuda"
	"github.com/shunt/shunt/internal/backendtest"
	"github.com/shunt/shunt/ops/opstest"
)

func TestOperations(t *testing.T) {
	for name, options := range map[string]cuda.Options{"tuned": {}, "portable": {Portable: true}, "deterministic": {Deterministic: true}} {
		t.Run(name, func(t *testing.T) { opstest.Run(t, backendtest.GPU(t, options)) })
	}
}

func TestDeterministic(t *testing.T) {
	for name, portable := range map[string]bool{"tuned": false, "portable": true} {
		t.Run(name, func(t *testing.T) {
			opstest.RunInvariant(t, backendtest.GPU(t, cuda.Options{Deterministic: true, Portable: portable}))
		})
	}
}
