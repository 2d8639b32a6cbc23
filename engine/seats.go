package engine

import "github.com/shunt/shunt/ops"

// seats is the sampler's state for each running sequence of a rank, as ops.Sample takes it.
type seats struct {
	bias, seen, masks, last ops.Tensor
}

func newSeats(a *ops.Arena, n, vocab int) seats {
	return seats{
		bias: a.New(ops.F32, n, vocab), seen: a.New(ops.I32, n, vocab),
		masks: a.New(ops.I32, n, ops.MaskWords(vocab)), last: a.New(ops.I32, n),
	}
}

// write applies a message's changes.
func (s seats) write(b ops.Backend, m sample) error {
	for _, state := range m.seats {
		if err := s.writeSeating(b, state); err != nil {
			return err
		}
	}
	for _, mask := range m.masks {
		if err := b.Write(s.masks.At(int(mask.seat)), ops.Bytes(mask.words)); err != nil {
			return err
		}
	}
	return nil
}

func (s seats) writeSeating(b ops.Backend, state seating) error {
	vocab := s.bias.Dim(1)
	if len(state.bias) > 0 {
		bias := make([]float32, vocab)
		for id, value := range state.bias {
			bias[id] = value
		}
		if err := b.Write(s.bias.At(int(state.seat)), ops.Bytes(bias)); err != nil {
			return err
		}
	}
	if len(state.prompt) == 0 {
		return nil
	}
	seen := make([]int32, vocab)
	for _, id := range state.prompt {
		seen[id] = 1
	}
	for _, id := range state.output {
		seen[id] += 2
	}
	return b.Write(s.seen.At(int(state.seat)), ops.Bytes(seen))
}
