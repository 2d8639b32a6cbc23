package engine

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/models"
	"github.com/shunt/shunt/ops"
	"github.com/shunt/shunt/weights"
)

// mover is a rank's side of rebalancing. It takes experts from the checkpoint, so moves ask nothing of the transport.
type mover struct {
	rank    int
	backend ops.Backend
	layers  *ep.Layers
	stage   *models.Stage
	placed  []ep.Placement // by layer
	source  *source        // nil for random weights

	pending  *move
	loading  sync.WaitGroup
	loaded   atomic.Pointer[staging]
	stopping atomic.Bool
}

// obey comes before the forward pass that brought the order.
func (m *mover) obey(o order) error {
	switch {
	case o == order{}:
	case m == nil, o.commit && (m.pending == nil || m.progress().serial != m.pending.serial || m.progress().failure != nil):
		return errors.New("the leader has ordered a move that was not prepared")
	case o.commit:
		return m.commit()
	default:
		m.pending = o.stage
		slots := changedSlots(m.placed[o.stage.layer], o.stage.placement, m.rank)
		m.loading.Go(func() {
			s := staging{serial: o.stage.serial}
			if err := m.load(o.stage, slots); err != nil {
				s.failure = []byte(err.Error())
			}
			m.loaded.Store(&s)
		})
	}
	return nil
}

func (m *mover) progress() staging {
	if m == nil || m.loaded.Load() == nil {
		return staging{}
	}
	return *m.loaded.Load()
}

func (m *mover) load(mv *move, slots []int) error {
	held := mv.placement.Held(m.rank)
	for _, slot := range slots {
		if m.stopping.Load() {
			return ErrClosed
		}
		if err := m.source.read(func(c *weights.Checkpoint) error { return m.stage.Load(m.backend, c, mv.layer, slot, held[slot]) }); err != nil {
			return err
		}
	}
	return nil
}

// commit may overwrite slots, since the passes that used the old table are before it in the back end's queue. Only a
// host's GPU reads another rank's weights, and the host's pass ends with a combine that the GPU signals after its copies.
func (m *mover) commit() error {
	mv := m.pending
	for _, slot := range changedSlots(m.placed[mv.layer], mv.placement, m.rank) {
		if err := m.stage.Put(m.backend, mv.layer, slot); err != nil {
			return err
		}
	}
	m.placed[mv.layer], m.pending = mv.placement, nil
	return m.layers.Place(m.backend, mv.layer, mv.placement)
}

// stop returns when the back end is no longer written to.
func (m *mover) stop() {
	if m == nil {
		return
	}
	m.stopping.Store(true)
	if m.loading.Wait(); m.source != nil && m.source.checkpoint != nil {
		_ = m.source.checkpoint.Close() // it was only read
	}
}

// source is the folder that a rank has loaded. If its files have changed since, they may hold another model's experts.
type source struct {
	dir        string
	files      []os.FileInfo
	checkpoint *weights.Checkpoint // from the first read on
}

func newSource(dir string) (*source, error) {
	s := &source{dir: dir}
	var err error
	s.files, err = s.list()
	return s, err
}

func (s *source) list() (files []os.FileInfo, _ error) {
	entries, err := os.ReadDir(s.dir)
	for _, entry := range entries {
		if !strings.Contains(entry.Name(), ".safetensors") {
			continue
		}
		if info, err := os.Stat(filepath.Join(s.dir, entry.Name())); err == nil { // the hub's cache has links
			files = append(files, info)
		}
	}
	return files, err
}

func (s *source) check() error {
	files, err := s.list()
	if err == nil && !slices.EqualFunc(files, s.files, func(a, b os.FileInfo) bool {
		return os.SameFile(a, b) && a.Size() == b.Size() && a.ModTime().Equal(b.ModTime())
	}) {
		return fmt.Errorf("the weights in %s have changed since they were loaded", s.dir)
	}
	return err
}

// read fails unless the files are as they were, both before and after their use.
func (s *source) read(use func(*weights.Checkpoint) error) error {
	if s == nil {
		return use(nil)
	}
	err := s.check()
	if err == nil && s.checkpoint == nil {
		s.checkpoint, err = weights.Open(s.dir)
	}
	if err == nil {
		err = use(s.checkpoint)
	}
	return cmp.Or(s.check(), err)
}
