package models

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"io"
	"runtime"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/shunt/shunt/ops"
	"github.com/shunt/shunt/weights"
)

// Check finds every tensor that the model needs in a checkpoint, and reads none. It returns the names of those
// that the model does not use.
func (m *Model) Check(c *weights.Checkpoint) (unused []string, err error) {
	used := map[string]bool{"lm_head.weight": true} // some tied checkpoints keep a copy
	for _, w := range m.weights {
		copies := 1
		if w.perExpert {
			copies = m.Experts
		}
		for expert := range copies {
			for _, p := range w.parts {
				t, err := m.find(c, w, p, expert)
				if err != nil {
					return nil, err
				}
				used[t.Name] = true
			}
		}
	}
	return slices.DeleteFunc(c.Names(), func(name string) bool {
		return used[name] || strings.HasSuffix(name, "rotary_emb.inv_freq")
	}), nil
}

// find returns one part of a weight, for one expert if the weight has a copy for each.
func (m *Model) find(c *weights.Checkpoint, w *weight, p part, expert int) (weights.Tensor, error) {
	name, shape := strings.Replace(p.name, expertNumber, strconv.Itoa(expert), 1), w.shape(p.rows)
	stacked := w.perExpert && name == p.name
	if stacked {
		shape = append([]int{m.Experts}, shape...)
	}
	t, ok := c.Tensor(name)
	switch {
	case !ok:
		return t, fmt.Errorf("the checkpoint has no tensor %s, which this %s config needs", name, m.Family)
	case !slices.Equal(t.Shape, shape):
		return t, fmt.Errorf("tensor %s has shape %v, and config.json implies %v", name, t.Shape, shape)
	case t.DType != weights.BF16 && t.DType != weights.F16 && t.DType != weights.F32:
		return t, fmt.Errorf("tensor %s is %s, and shunt reads BF16, F16 and F32", name, t.DType)
	case stacked:
		t = t.At(expert)
		t.Name = name
	}
	return t, nil
}

// each visits a weight's tensor or, if it has a copy for each expert, every slot of it.
func (s *Shard) each(w *weight, visit func(dst ops.Tensor, expert int) error) error {
	if !w.perExpert {
		return visit(s.tensors[w], 0)
	}
	for slot, expert := range s.held() {
		if err := visit(s.tensors[w].At(slot), expert); err != nil {
			return err
		}
	}
	return nil
}

// Load copies the shard's weights from a checkpoint, on all cores. It reads no other rank's experts.
func (s *Shard) Load(ctx context.Context, b ops.Backend, c *weights.Checkpoint) error {
	const mostReaders = 16 // they fill a PCIe link, and each may hold a converted tensor
	tasks, stopped := errgroup.WithContext(ctx)
	tasks.SetLimit(min(runtime.GOMAXPROCS(0), mostReaders))
	for _, w := range s.model.weights {
		err := s.each(w, func(dst ops.Tensor, expert int) error {
			tasks.Go(func() error { return s.loadParts(b, c, w, dst, expert) })
			return stopped.Err()
		})
		if err != nil {
			break
		}
	}
	return cmp.Or(tasks.Wait(), context.Cause(ctx))
}

func (s *Shard) loadParts(b ops.Backend, c *weights.Checkpoint, w *weight, dst ops.Tensor, expert int) error {
	row := 0
	for _, p := range w.parts {
		src, err := s.model.find(c, w, p, expert)
		if err != nil {
			return err
		}
		data, err := convert(src, dst.DType)
		if err == nil {
			err = ops.Fill(b, dst.Slice(row, row+p.rows), data)
		}
		if err != nil {
			return fmt.Errorf("loading %s: %w", src.Name, err)
		}
		row += p.rows
	}
	return nil
}

func convert(src weights.Tensor, to ops.DType) (io.ReaderAt, error) {
	if src.DType == weights.BF16 && to == ops.BF16 {
		return src.Reader(), nil
	}
	defer src.Release()
	if to == ops.F32 {
		values, err := src.Float32()
		return bytes.NewReader(ops.Bytes(values)), err
	}
	data, err := src.BF16()
	return bytes.NewReader(data), err
}

// Randomize fills the shard with random weights that route evenly. They are made where they will live, and
// are the same on every back end and for any placement.
func (s *Shard) Randomize(ctx context.Context, b ops.Backend) error {
	for i, w := range s.model.weights {
		var fills []ops.Op
		err := s.each(w, func(dst ops.Tensor, expert int) error {
			seed := ops.Hash(ops.Hash(0, uint64(i)), uint64(expert))
			fills = append(fills, ops.Random{Seed: seed, Mean: w.mean, Deviation: w.deviation, Out: dst})
			return context.Cause(ctx)
		})
		if err != nil {
			return err
		}
		if err := ops.Run(b, fills...); err != nil {
			return fmt.Errorf("making random weights: %w", err)
		}
	}
	return nil
}
