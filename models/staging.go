package models

import (
	"bytes"
	"cmp"
	"fmt"

	"github.com/shunt/shunt/ops"
	"github.com/shunt/shunt/weights"
)

// Staging is a second set of slots for one sparse layer, which no program reads. Experts that move to this rank are loaded
// there while steps run, and are then copied to their own slots between two steps.
type Staging struct {
	shard     *Shard
	spare     spareSlots
	repackers map[*ops.Matrix][]ops.Program // by slot, for the matrices that are quantised
}

// NewStaging allocates the slots, for a model with experts.
func (s *Shard) NewStaging(a *ops.Arena) *Staging {
	return &Staging{s, newSpareSlots(a, s.model, len(s.exchanges[0].Held())), map[*ops.Matrix][]ops.Program{}}
}

// Prepare records what Put runs, and makes each kind of copy once, so that neither Load nor Put needs a back end to compile
// or to allocate.
func (s *Staging) Prepare(b ops.Backend) error {
	done := map[*ops.Matrix]bool{}
	for w, m := range s.spare.matrices {
		if done[m] {
			continue
		}
		done[m] = true
		err := eachTensor(m.At(0), s.shard.matrices[w].At(0), func(dst, src ops.Tensor) error {
			return cmp.Or(ops.Fill(b, dst.View(0, ops.U8, 1), bytes.NewReader([]byte{0})), ops.Copy(b, dst, src))
		})
		if err != nil {
			return err
		}
		if m.Format == ops.Unquantized {
			continue
		}
		for slot := range s.spare.count {
			p, err := b.Record(repacks(m.At(slot))...)
			if err != nil {
				return err
			}
			s.repackers[m] = append(s.repackers[m], p)
		}
	}
	return nil
}

// Load fills one of the slots with an expert of a sparse layer. It may run beside the back end's other work.
//
// It takes the checkpoint that the shard was loaded from, still open, and fails if a file of that has been written to since.
// Without a checkpoint it makes what Randomize would.
func (s *Staging) Load(b ops.Backend, c *weights.Checkpoint, layer, slot, expert int) error {
	m := s.shard.model
	for _, w := range m.moes[layer].expertWeights {
		var err error
		dst := s.spare.matrices[w].At(slot)
		if c == nil {
			err = w.fillRandomly(b, dst, expert)
		} else {
			err = m.newLoader(c).load(b, w, dst, expert)
			err = cmp.Or(c.Unchanged(), err)
		}
		if err != nil {
			return fmt.Errorf("expert %d of sparse layer %d: %w", expert, layer, err)
		}
	}
	return nil
}

// Put queues the copying of a slot that has just been loaded to the same slot of its layer.
func (s *Staging) Put(b ops.Backend, layer, slot int) error {
	for _, w := range s.shard.model.moes[layer].expertWeights {
		m := s.spare.matrices[w]
		if repackers := s.repackers[m]; repackers != nil {
			if err := repackers[slot].Run(); err != nil {
				return err
			}
		}
		err := eachTensor(s.shard.matrices[w].At(slot), m.At(slot), func(dst, src ops.Tensor) error { return ops.Copy(b, dst, src) })
		if err != nil {
			return err
		}
	}
	return nil
}

// eachTensor visits the tensors of two matrices of one form, where they have them.
func eachTensor(dst, src ops.Matrix, visit func(dst, src ops.Tensor) error) (err error) {
	for i, t := range dst.Tensors() {
		if err == nil {
			err = visit(*t, *src.Tensors()[i])
		}
	}
	return err
}
