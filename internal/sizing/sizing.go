// Package sizing says how a model would run on a cluster that nobody has yet. Its memory is the engine's own plan; its times
// are estimates.
package sizing

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/shunt/shunt/engine"
	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/models"
)

// Load is the steps to estimate. Entries of 0 in the lists are skipped.
type Load struct {
	Prefill              []int // prompt lengths; nil for one that fills a step
	Decode               []int // sequences on all ranks; nil for one, and the most that run
	PromptLen, OutputLen int   // of each decoding sequence
	Split                bool  // asks for Report.Split
}

// Size plans a model on a cluster and estimates its steps. If the cluster has no Cards, it takes the fewest that serve.
func Size(ctx context.Context, config engine.Config, cluster Cluster, load Load) (*Report, error) {
	alone, err := models.OpenOverridden(config.Model, config.Overrides, config.Precision)
	model, drafterErr := config.OpenModel()
	if err := cmp.Or(err, drafterErr); err != nil {
		return nil, err
	}
	if config.CPUExperts != 0 {
		cluster.Cards = 1
	}
	r := &Report{Cluster: cluster, Fewest: cluster.Cards == 0, SequenceLen: load.PromptLen + load.OutputLen, HostBytes: model.Bytes().Host}
	r.DrafterBytes, r.DrafterCacheBytes = model.Bytes().Total-alone.Bytes().Total, model.CacheBytes()-alone.CacheBytes()
	if r.Fewest {
		const usefulContext = 32 << 10
		err = r.planFewest(ctx, config, model, cmp.Or(config.MaxModelLen, min(max(usefulContext, r.SequenceLen), model.MaxPositions)))
	} else if config.CPUExperts != 0 {
		err = r.planWithHost(config)
	} else if err = r.plan(config); errors.Is(err, engine.ErrNoRoom) && cluster.Cards == 1 && cluster.HostHelps && model.Experts > 1 {
		config.CPUExperts = engine.AutoExperts
		err = r.planWithHost(config)
	}
	if err != nil {
		return nil, err
	} else if r.SequenceLen > r.Memory.Context {
		return nil, fmt.Errorf("--prompt-len and --output-len add up to %d tokens, and the context would be %d", r.SequenceLen, r.Memory.Context)
	}
	r.count(model)
	return r, r.estimate(model, alone, load)
}

func (r *Report) plan(config engine.Config) (err error) {
	config.DomainSize, r.GroupSize = r.Cluster.NodeSize, max(config.TensorParallelSize, 1)
	r.Memory, err = engine.PlanCluster(config, r.Cluster.Card.info(), r.Cluster.Cards)
	return err
}

// planFewest goes card by card through one node, and then node by node. Unless the attention groups have a size, it takes
// the smallest that do.
func (r *Report) planFewest(ctx context.Context, config engine.Config, model *models.Model, context int) error {
	c, sizes := &r.Cluster, []int{config.TensorParallelSize}
	for size := 2; config.TensorParallelSize == 0 && size <= model.MostRanks(); size *= 2 {
		sizes = append(sizes, size)
	}
	most := ep.MaxRanks
	if model.Experts > 0 {
		most = min(most, model.Experts+max(config.RedundantExperts, 0))
	}
	var why error
	tried := map[[2]int]bool{}
	for c.Cards = 1; c.Cards <= most; c.Cards += max(1, min(c.Cards/c.NodeSize, 1)*c.NodeSize) {
		for _, config.TensorParallelSize = range sizes {
			// A plan of many cards takes a second, and more cards are no help until the fullest holds fewer experts.
			size, slots := max(config.TensorParallelSize, 1), (model.Experts+max(config.RedundantExperts, 0)+c.Cards-1)/c.Cards
			if c.neighbours()%size != 0 || tried[[2]int{size, slots}] {
				continue
			}
			tried[[2]int{size, slots}] = true
			if weights := cardWeights(model, size, slots); weights > c.Card.Memory {
				why = fmt.Errorf("one of them would hold %s of weights, and has %s", gib(weights), gib(c.Card.Memory))
				continue
			}
			why = cmp.Or(ctx.Err(), r.plan(config))
			switch {
			case why == nil && r.Memory.Context >= context:
				return nil
			case why == nil:
				why = fmt.Errorf("the KV cache holds %d tokens", r.Memory.Context)
			case !errors.Is(why, engine.ErrNoRoom):
				return why
			}
		}
	}
	return fmt.Errorf("no group of up to %d cards serves a context of %d tokens: %w", most, context, why)
}

// cardWeights returns the bytes of a card with so many experts of each layer, or 0 if the model has no such attention groups.
func cardWeights(model *models.Model, groupSize, slots int) int64 {
	part, err := model.Part(0, groupSize)
	if err != nil {
		return 0
	}
	size, elsewhere := part.Bytes(), max(model.Experts-slots, 0)
	return size.Total - size.Host - size.Expert*int64(elsewhere*model.SparseLayers)
}

func (r *Report) groups() int { return r.Cluster.Cards / r.GroupSize }

// count fills in the placement, and the sequences that fit.
func (r *Report) count(model *models.Model) {
	for rank := 0; model.Experts > 0 && r.Cluster.Cards > 1 && rank < r.Cluster.Cards; rank++ {
		r.Placement = append(r.Placement, r.Memory.Exchange.Placement.Held(rank))
	}
	r.Experts, r.SparseLayers = model.Experts, model.SparseLayers
	for rank := 0; rank < r.Cluster.Cards; rank += r.GroupSize {
		fit := r.Memory.Devices[rank].CacheTokens / r.SequenceLen
		r.SequencesFit, r.SequencesRun = r.SequencesFit+fit, r.SequencesRun+min(fit, r.Memory.SequenceSlots)
	}
}

// estimate times the steps of the model alone, since what its drafter gains depends on the text.
func (r *Report) estimate(model, alone *models.Model, load Load) error {
	part, err := alone.Part(0, r.GroupSize) // the first has the most
	if err != nil {
		return err
	}
	e := estimator{r, part}
	if load.Split {
		r.Split = e.split(model, load)
	}
	if load.Decode == nil {
		load.Decode = slices.Compact([]int{1, r.SequencesRun})
	}
	for _, n := range load.Decode {
		if n > r.SequencesRun {
			return fmt.Errorf("--decode is %d, and %d sequences would run: %s", n, r.SequencesRun, r.bound())
		} else if n > 0 {
			r.Steps = append(r.Steps, e.decode(n, load.PromptLen+load.OutputLen/2))
		}
	}
	if load.Prefill == nil {
		load.Prefill = []int{min(r.Memory.StepTokens, r.Memory.Context)}
	}
	for _, n := range load.Prefill {
		if n > r.Memory.Context {
			return fmt.Errorf("--prefill has a prompt of %d tokens, and the context would be %d", n, r.Memory.Context)
		} else if n > 0 {
			r.Steps = append(r.Steps, e.prefill(n))
		}
	}
	return nil
}
