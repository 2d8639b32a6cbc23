package cuda

import (
	"os"
	"testing"

	"github.com/shunt/shunt/ops"
	"github.com/shunt/shunt/ops/opstest"
)

// openOrSkip returns a back end that the test closes.
func openOrSkip(t *testing.T, o Options) *Backend {
	t.Helper()
	b, err := New(o)
	if err != nil && os.Getenv("SHUNT_REQUIRE_GPU") == "" {
		t.Skip(err)
	} else if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := b.Close(); err != nil {
			t.Error(err)
		}
	})
	return b
}

// runOnSmallCard plans some cases for few multiprocessors, so that they take the launches of a long prefill.
func runOnSmallCard(t *testing.T, multiprocessors int, cases ...string) {
	openOrSkip(t, Options{})
	opstest.RunNamed(t, func(t *testing.T) ops.Backend {
		b := openOrSkip(t, Options{})
		b.target.multiprocessors = multiprocessors
		return b
	}, cases...)
}

func TestMiddleTiles(t *testing.T) { runOnSmallCard(t, 4, "Linear/store_bf16_n=312_k=136/max=2200") }

func TestNGramsInRanges(t *testing.T) { runOnSmallCard(t, 1, "NGram/embed/max=40") }
