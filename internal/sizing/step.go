package sizing

import (
	"cmp"
	"maps"
	"math"
	"slices"

	"github.com/shunt/shunt/models"
)

// What our kernels reach on an H100.
const (
	bf16Share    = 0.95  // of the bandwidth, reading BF16
	quantShare   = 0.85  // the same for quantised weights
	denseShare   = 0.85  // of the FLOPS, in dense GEMMs by wgmma. FP8 has twice the FLOPS
	wgmmaShare   = 0.73  // the same in attention and the experts
	sparseShare  = 0.55  // the same in sparse attention, with its indexer
	mmaShare     = 0.47  // the same by mma.sync, which every card but Hopper runs, and where FP8 gains nothing
	layerSeconds = 11e-6 // a layer's small kernels for one token, and the gaps around them
)

// Step is the estimate of a decode step, or of all the steps of a prompt.
type Step struct {
	Phase           string  `json:"phase"`     // prefill or decode
	Sequences       int     `json:"sequences"` // on all ranks
	Context         int     `json:"context"`   // of each
	Seconds         float64 `json:"seconds"`
	TokensPerSecond float64 `json:"tokens_per_second"`

	// Parts divides the Seconds by cause, and Bottleneck names the largest.
	Parts      map[string]float64 `json:"seconds_by_part"`
	Bottleneck string             `json:"bottleneck"`

	// Traffic is what one rank sends in all layers. Dispatch and Combine are one layer's, in seconds.
	Traffic  Traffic `json:"traffic"`
	Dispatch float64 `json:"dispatch_seconds"`
	Combine  float64 `json:"combine_seconds"`

	// Hidden is the time on the network that two-batch overlap or pipelined rounds hide. It is no part of Seconds.
	Hidden float64    `json:"hidden_seconds"`
	onWire [2]float64 // what the network adds to one layer's dispatch, and to its combine
	rounds float64    // of its exchange
}

// estimator times the busiest rank, for which all others wait. It takes routing to be even.
type estimator struct {
	*Report
	model *models.Model // the rank's part
}

// pass is the work of one step.
type pass struct {
	tokens, allTokens int     // of the rank's attention group, and of all groups
	sequences         int     // of its group
	context           int     // of each, with these tokens
	attention         float64 // its least arithmetic
	overhead          float64 // how many times that the back end does
	headReads         float64 // 1, or a half's share of that
}

func (e estimator) decode(sequences, context int) Step {
	s, n := Step{Phase: "decode", Sequences: sequences, Context: context, Parts: map[string]float64{}}, ceilDiv(sequences, e.groups())
	e.add(&s, pass{n, sequences, n, context, float64(n) * e.attention(context-1, context), e.model.AttentionOverhead(), 1})
	return s.finish(sequences)
}

// prefill gives each attention group a prompt.
func (e estimator) prefill(length int) Step {
	s := Step{Phase: "prefill", Sequences: e.groups(), Context: length, Parts: map[string]float64{}}
	overhead := e.model.AttentionOverhead()
	if e.Cluster.Card.Hopper {
		overhead = 1 // long chunks take MLA's expanded form
	}
	for done := 0; done < length; done += e.Memory.StepTokens {
		n := min(e.Memory.StepTokens, length-done)
		e.add(&s, pass{n, n * e.groups(), 1, done + n, e.attention(done, done+n), overhead, 1})
	}
	return s.finish(length * e.groups())
}

func (e estimator) attention(from, to int) float64 {
	return e.model.AttentionFLOPs(to) - e.model.AttentionFLOPs(from)
}

func (s Step) finish(tokens int) Step {
	names := slices.Sorted(maps.Keys(s.Parts))
	s.Seconds = s.sum()
	s.Bottleneck = slices.MaxFunc(names, func(a, b string) int { return cmp.Compare(s.Parts[a], s.Parts[b]) })
	s.TokensPerSecond = float64(tokens) / s.Seconds
	return s
}

func (s Step) sum() (seconds float64) {
	for _, name := range slices.Sorted(maps.Keys(s.Parts)) {
		seconds += s.Parts[name]
	}
	return seconds
}

// include adds the times and the bytes of a further step.
func (s *Step) include(more Step) {
	for name, seconds := range more.Parts {
		s.Parts[name] += seconds
	}
	s.Traffic = Traffic{s.Traffic.NVLink + more.Traffic.NVLink, s.Traffic.RDMA + more.Traffic.RDMA}
	s.Dispatch, s.Combine, s.Hidden = s.Dispatch+more.Dispatch, s.Combine+more.Combine, s.Hidden+more.Hidden
}

// serial estimates a pass in which nothing overlaps.
func (e estimator) serial(p pass) Step {
	s := Step{Parts: map[string]float64{}}
	m, card, count, size := e.model, e.Cluster.Card, e.model.Parameters(), e.model.Bytes()
	dense, experts, attention := denseShare, wgmmaShare, wgmmaShare
	sharedFLOPs, expertFLOPs := m.SharedFLOPs(), m.ExpertFLOPs()
	if !card.Hopper {
		dense, experts, attention = mmaShare, mmaShare, mmaShare
		sharedFLOPs, expertFLOPs = 2*float64(count.Shared), 2*float64(count.Expert)
	} else if m.IndexerWidth > 0 {
		attention = sparseShare
	}
	// Reading and arithmetic hide each other only in part, and least where they take equally long.
	part := func(what string, reading, flops, share float64) {
		computing, cause := flops/(share*card.FLOPS), "reading "
		if computing > reading {
			cause = "arithmetic of "
		}
		s.Parts[cause+what] += math.Hypot(reading, computing)
	}
	read := func(bytes, weights int64) float64 {
		if bytes < 2*weights {
			return float64(bytes) / (quantShare * card.Bandwidth)
		}
		return float64(bytes) / (bf16Share * card.Bandwidth)
	}

	// Each expert's output is written and read in BF16, and the residual stream twice in float32.
	rowBytes := int64(ceilDiv(p.tokens, e.GroupSize) * (4*m.TopK*m.ExpertHidden + 16*m.Hidden))
	s.Parts["small kernels"] += float64(m.Layers) * (layerSeconds + read(rowBytes, 0))
	part("dense weights", read(size.Shared, count.Shared)+p.headReads*read(size.Head, count.Head),
		sharedFLOPs*float64(p.tokens)+2*float64(count.Head)*float64(p.sequences), dense)
	cache := m.CacheTraffic(p.context, p.tokens/p.sequences)
	part("attention", read(int64(p.sequences)*cache, 0), p.attention*p.overhead, attention)
	if layers := float64(m.SparseLayers); layers > 0 {
		touched, rows := e.busiest(p.allTokens)
		part("experts", layers*touched*read(size.Expert, count.Expert), layers*rows*expertFLOPs, experts)
	}
	e.addExchanges(&s, p)
	e.addHost(&s, p)
	return s
}

// busiest returns the most experts that a rank reads in a layer, and the most rows that one computes. Of R counts with a
// deviation of σ, the largest lies about σ√(2 ln R) above their mean.
func (e estimator) busiest(tokens int) (touched, rows float64) {
	m, slots, all := e.model, float64(e.mostSlots()), float64(e.allSlots())
	excess := math.Sqrt(2 * math.Log(float64(e.Cluster.Cards)))
	chance := 1 - math.Pow(1-float64(m.TopK)/all, float64(tokens)) // that a slot has a token
	touched = slots*chance + excess*math.Sqrt(slots*chance*(1-chance))
	rows = float64(tokens*m.TopK) * slots / all
	return min(max(touched, 1), slots), rows + excess*math.Sqrt(rows)
}
