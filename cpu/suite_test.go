//go:build !race

// The shared suite takes minutes under the race detector, which has the tests of threads to watch instead.

package cpu

import (
	"testing"

	"github.com/shunt/shunt/cpu/internal/kernel"
	"github.com/shunt/shunt/ops"
	"github.com/shunt/shunt/ops/opstest"
)

func TestAgainstTheReference(t *testing.T) {
	eachSet(t, func(t *testing.T, kernels *kernel.Set) {
		opstest.Run(t, func(t *testing.T) ops.Backend { return open(t, 2, kernels) })
	})
}

func TestBatchingChangesNoBit(t *testing.T) {
	eachSet(t, func(t *testing.T, kernels *kernel.Set) {
		opstest.RunInvariant(t, func(t *testing.T) ops.Backend { return open(t, 3, kernels) })
	})
}
