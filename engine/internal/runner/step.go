package runner

import (
	"cmp"

	"github.com/shunt/shunt/engine/internal/kvcache"
	"github.com/shunt/shunt/engine/internal/protocol"
	"github.com/shunt/shunt/models"
	"github.com/shunt/shunt/ops"
)

// lastForward is what sampling needs of the forward pass before it. It is zero once that is sampled, since a Sample may also
// come alone, to read the meters.
type lastForward struct {
	protocol.Forward
	input  *forwardInput
	tokens int
}

// Forward queues a forward pass.
func (r *Rank) Forward(f protocol.Forward) error {
	if err := r.mover.obey(f.Order); err != nil {
		return err
	}
	if err := r.copyStates(f.Copies); err != nil {
		return err
	}
	tokens := 0
	for _, c := range f.Chunks {
		tokens += len(c.Tokens)
		r.blockTables[c.Slot] = append(r.blockTables[c.Slot][:c.KeepPages], c.NewPages...)
	}
	r.meter.tokens += ops.Share(tokens, r.member(), r.plan.GroupSize)
	size := bucket(f.GroupTokens)
	p := r.prefillers[size]
	if f.Verifies {
		p = r.verifiers[size].forward
	} else if size < len(r.decoders) && f.Prompts == 0 && countDecodes(f.Chunks) == len(f.Chunks) {
		p = r.decoders[size]
	}
	r.last = lastForward{f, p.input, tokens}
	r.lastChoices = r.choicesOf(min(1<<size, r.plan.StepTokens))
	if err := p.input.write(r.backend, f.Chunks, f.Prompts, r.blockTables); err != nil {
		return err
	}
	if f.Overlap {
		starts := p.input.starts.values[:len(f.Chunks)+1]
		if err := r.shard.Cut(r.backend, starts, p.input.decodes(), f.Prompts, f.Cut); err != nil {
			return err
		}
	}
	return p.run(f.Overlap)
}

// copyStates queues the taking and the restoring of snapshots.
func (r *Rank) copyStates(copies []kvcache.Copy) error {
	for _, c := range copies {
		for _, t := range r.shard.CacheTensors(models.State) {
			if err := ops.Copy(r.backend, t.At(int(c.To)), t.At(int(c.From))); err != nil {
				return err
			}
		}
	}
	return nil
}

// Sample queues the sampling. The function that it returns waits for the result. Any goroutine may call that, and it must
// have returned before the next Sample.
func (r *Rank) Sample(s protocol.Sample) (func() (protocol.Result, error), error) {
	if err := r.sample(s); err != nil {
		return nil, err
	}
	drafts, err := r.draft(s.Drafting)
	if err != nil {
		return nil, err
	}
	saturated := r.saturation.read(r.backend, r.last.tokens)
	r.last = lastForward{}
	output := make([]byte, outputHeader+len(s.Params)*ops.SampledSize)
	wait := r.backend.Read(output, r.output)
	routing, reading := r.readRouting(s.Traces), func() (*protocol.Reading, error) { return nil, nil }
	if s.Meter {
		reading = r.meter.read(r.backend)
	}
	return func() (protocol.Result, error) {
		errs := [5]error{wait()}
		res := protocol.Result{Tokens: tokensOf(ops.Elems[ops.Sampled](output[outputHeader:]), s.Params)}
		res.Routing, errs[1] = routing()
		res.Reading, errs[2] = reading()
		res.Drafts, errs[3] = drafts()
		res.Saturated, errs[4] = saturated()
		touched := ops.Elems[uint32](output[touchedAt:])[0]
		res.ExpertsTouched, r.touched, res.Staging = int(touched-r.touched), touched, r.mover.progress()
		return res, cmp.Or(errs[:]...)
	}, nil
}

func (r *Rank) sample(s protocol.Sample) error {
	if r.last.Verifies || len(s.Drafting.Next) > 0 {
		if err := r.writeChunks(s); err != nil {
			return err
		}
	}
	var p *program[sampleInput]
	switch {
	case r.last.Verifies: // even with no rows, since it stores the recurrent states
		p = r.verifiers[bucket(r.last.GroupTokens)].sampler
	case len(s.Params) > 0:
		p = r.samplers[bucket(len(s.Params))]
	default:
		return nil
	}
	if err := r.sampler.write(r.backend, s); err != nil {
		return err
	}
	if err := p.input.write(r.backend, s); err != nil {
		return err
	}
	return p.run(r.last.Overlap)
}

// tokensOf keeps as much of each row's outcome as was asked for.
func tokensOf(outcomes []ops.Sampled, params []ops.SamplingParams) []protocol.Token {
	tokens := make([]protocol.Token, len(outcomes))
	for i := range outcomes {
		o, t := &outcomes[i], &tokens[i]
		t.ID, t.Logprob = o.Token, o.Logprob
		for j := range params[i].Top {
			t.Top = append(t.Top, protocol.Candidate{ID: o.TopTokens[j], Logprob: o.TopLogprobs[j]})
		}
	}
	return tokens
}

// readRouting queues the reading of the last pass's choices, which are I32 [sparse layers, rows, topK]. The function that it
// returns waits, and gives those of the tokens that this rank owns in some spans.
func (r *Rank) readRouting(spans []protocol.Span) func() ([]int16, error) {
	if len(spans) == 0 {
		return func() ([]int16, error) { return nil, nil }
	}
	choices := r.lastChoices
	all, layers, rows, topK := make([]int32, choices.Len()), choices.Dim(0), choices.Dim(1), choices.Dim(2)
	wait := r.backend.Read(ops.Bytes(all), choices)
	return func() (ids []int16, _ error) {
		err := wait()
		for _, s := range spans {
			s = s.Owned(r.member(), r.plan.GroupSize)
			for row := s.First; row < s.First+s.Count; row++ {
				for layer := range layers {
					for _, id := range all[(layer*rows+row)*topK:][:topK] {
						ids = append(ids, int16(id))
					}
				}
			}
		}
		return ids, err
	}
}
