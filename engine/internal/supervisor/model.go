package supervisor

import (
	"cmp"

	"github.com/shunt/shunt/engine/internal/protocol"
	"github.com/shunt/shunt/internal/modeldir"
	"github.com/shunt/shunt/models"
	"github.com/shunt/shunt/weights"
)

// Model is the leader's folder. Every rank, now and after any recovery, must load the model that it held at the start.
type Model struct {
	*models.Model
	dir       string
	overrides string
	precision models.Precision
	drafter   protocol.Drafter
	random    bool
	origin    *modeldir.Origin // nil unless the ranks are processes, which read the folder for themselves
	// draftFiles is what their copies of a draft model are held to. Samples are enough, since a drafter changes no output.
	draftFiles modeldir.Manifest
}

// OpenModel reads a model's config. For worker processes it also records the files, and checks the checkpoint before any is launched.
func OpenModel(dir, overrides string, d protocol.Drafter, p models.Precision, randomWeights, forProcesses bool) (*Model, error) {
	m := &Model{dir: dir, overrides: overrides, precision: p, drafter: d, random: randomWeights}
	var err, originErr error
	if forProcesses {
		m.origin, originErr = modeldir.NewOrigin(dir, !randomWeights) // its error waits, since the model's own say more
	}
	if m.Model, err = OpenConfig(dir, overrides, d, p, !randomWeights); err != nil {
		return nil, err
	}
	if !forProcesses {
		return m, nil
	}
	if d.Model != "" {
		draft, err := modeldir.NewOrigin(d.Model, !randomWeights)
		if err != nil {
			return nil, err
		}
		m.draftFiles = draft.Manifest()
	}
	checkpoint, err := m.openCheckpoint()
	return m, cmp.Or(err, closeCheckpoint(checkpoint), originErr)
}

// OpenConfig reads a model's config, and adds the drafter if there is one. If the folder's weights are to be loaded, they say how
// the model is stored.
func OpenConfig(dir, overrides string, d protocol.Drafter, p models.Precision, withWeights bool) (*models.Model, error) {
	m, err := models.OpenOverridden(dir, overrides, p)
	if err == nil && d != (protocol.Drafter{}) {
		m, err = m.WithDrafter(d.Model)
	}
	if err != nil || !withWeights {
		return m, err
	}
	return m.AsStored(dir), nil
}

// openCheckpoint returns nil for random weights.
func (m *Model) openCheckpoint() (*weights.Checkpoint, error) {
	if m.random {
		return nil, nil
	}
	return m.OpenCheckpoint(m.dir)
}

func closeCheckpoint(c *weights.Checkpoint) error {
	if c == nil {
		return nil
	}
	return c.Close()
}
