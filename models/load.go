package models

import (
	"cmp"
	"context"
	"iter"
	"runtime"
	"runtime/debug"

	"golang.org/x/sync/errgroup"

	"github.com/shunt/shunt/ops"
	"github.com/shunt/shunt/weights"
)

// Load copies the shard's weights from a checkpoint, and converts them, on all cores. It reads no other rank's experts.
// It fails, and names the file, if one has been written to since the checkpoint was opened. It opens a draft model's by itself.
func (s *Shard) Load(ctx context.Context, b ops.Backend, c *weights.Checkpoint) error {
	if err := s.load(ctx, b, s.model, c); err != nil {
		return err
	}
	return s.loadDraftModel(ctx, b)
}

// load copies the weights that lie in one model's checkpoint.
func (s *Shard) load(ctx context.Context, b ops.Backend, m *Model, c *weights.Checkpoint) error {
	const mostCopiers = 16 // they fill a PCIe link
	readers, l := runtime.GOMAXPROCS(0), m.newLoader(c)
	l.factors = s.model.weightFactors()
	if !m.formats.converts() {
		readers = min(readers, mostCopiers)
	}
	tasks, running := errgroup.WithContext(ctx)
	tasks.SetLimit(readers)
	var repack []ops.Op
	for _, w := range s.weights {
		if !m.holds(w) {
			continue
		}
		for dst, expert := range s.copies(w) {
			if running.Err() == nil {
				tasks.Go(func() error { return l.load(b, w, dst, expert) })
			}
		}
		repack = append(repack, repacks(s.matrices[w])...)
	}
	failure := tasks.Wait()
	if err := cmp.Or(c.Unchanged(), failure, context.Cause(ctx)); err != nil || repack == nil {
		return err
	}
	debug.FreeOSMemory() // of the conversions: serving makes too little garbage to bring on a collection
	return ops.Run(b, repack...)
}

// copies yields a weight's matrix or, if it has a copy for each expert, every slot of it with the expert that it holds.
func (s *Shard) copies(w *weight) iter.Seq2[ops.Matrix, int] {
	return func(yield func(dst ops.Matrix, expert int) bool) {
		if w.moe == nil {
			yield(s.matrices[w], 0)
			return
		}
		for slot, expert := range s.exchanges[w.moe.index].Held() {
			if !yield(s.matrices[w].At(slot), expert) {
				return
			}
		}
	}
}

// repacks returns the operation that puts a quantised matrix in the order of its back end's kernels.
func repacks(m ops.Matrix) []ops.Op {
	if m.Format == ops.Unquantized {
		return nil
	}
	return []ops.Op{ops.Repack{Matrix: m}}
}
