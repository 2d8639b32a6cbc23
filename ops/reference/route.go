package reference

import (
	"cmp"
	"math"
	"slices"

	"gonum.org/v1/gonum/floats"

	"github.com/shunt/shunt/internal/host"
	"github.com/shunt/shunt/ops"
)

func route(op ops.Route) {
	for t := range host.Live(op.Rows) {
		logits, ids := load(op.Logits.At(t)).data, ints(op.IDs.At(t))
		scores := slices.Clone(logits)
		if op.Sigmoid {
			for e, logit := range logits {
				scores[e] = affinity(op, logit)
			}
			if op.Bias.Present() {
				floats.Add(scores, load(op.Bias).data)
			}
		}
		copy(ids, candidates(op, nanLast(scores)))
		if op.Hash.Table.Present() {
			copy(ids, op.Hash.Choices(t))
		}
		weights := shares(op, nanLast(logits), ids)
		if op.Gains.Present() {
			for k, e := range ids {
				weights[k] *= float64(ops.Elems[float32](op.Gains.Host)[e])
			}
		}
		store(op.Weights.At(t), weights)
		if op.Load.Present() {
			for _, e := range ids {
				ops.Elems[uint64](op.Load.Host)[e]++
			}
		}
	}
}

// affinity returns an expert's weight, in a Route with Sigmoid.
func affinity(op ops.Route, logit float64) float64 {
	if op.Softplus {
		return math.Sqrt(softplus(logit))
	}
	return sigmoid(logit)
}

// nanLast replaces NaN by minus infinity.
func nanLast(values []float64) []float64 {
	for i, v := range values {
		if math.IsNaN(v) {
			values[i] = math.Inf(-1)
		}
	}
	return values
}

// candidates returns the experts of the best groups, best first.
func candidates(op ops.Route, scores []float64) []int32 {
	if op.Groups <= 1 {
		return ranking(scores)
	}
	size, counted := len(scores)/op.Groups, 1
	if op.Sigmoid {
		counted = min(2, size)
	}
	var groups []float64
	for group := range slices.Chunk(scores, size) {
		groups = append(groups, floats.Sum(slices.Sorted(slices.Values(group))[size-counted:]))
	}
	best := ranking(groups)[:op.TopGroups]
	return slices.DeleteFunc(ranking(scores), func(e int32) bool { return !slices.Contains(best, e/int32(size)) })
}

// shares returns the weights of the chosen experts.
func shares(op ops.Route, logits []float64, ids []int32) []float64 {
	chosen := func(values []float64) (picked []float64) {
		for _, e := range ids {
			picked = append(picked, values[e])
		}
		return picked
	}
	softmax := func(x []float64) []float64 {
		floats.AddConst(-floats.Max(x), x)
		for i, v := range x {
			x[i] = math.Exp(v)
		}
		return floats.ScaleTo(x, 1/floats.Sum(x), x)
	}
	switch {
	case !op.Sigmoid && op.Normalize:
		return softmax(chosen(logits))
	case !op.Sigmoid:
		return chosen(softmax(logits))
	}
	weights := chosen(logits)
	for k, logit := range weights {
		weights[k] = affinity(op, logit)
	}
	if op.Normalize {
		floats.Scale(1/(floats.Sum(weights)+1e-20), weights)
	}
	return weights
}

// ranking returns the indices of values, largest first, the lower index winning a tie.
func ranking(values []float64) []int32 {
	order := make([]int32, len(values))
	for i := range order {
		order[i] = int32(i)
	}
	slices.SortFunc(order, func(a, b int32) int {
		return cmp.Or(cmp.Compare(values[b], values[a]), cmp.Compare(a, b))
	})
	return order
}
