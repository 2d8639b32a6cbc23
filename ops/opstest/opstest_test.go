package opstest

import (
	"testing"

	"github.com/shunt/shunt/ops"
	"github.com/shunt/shunt/ops/reference"
)

func openReference(t *testing.T) ops.Backend {
	t.Helper()
	b := reference.New()
	t.Cleanup(func() {
		if err := b.Close(); err != nil {
			t.Error(err)
		}
	})
	return b
}

func TestReference(t *testing.T) { Run(t, openReference) }
