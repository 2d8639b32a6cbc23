package cpu

import (
	"fmt"
	"math"
	"slices"

	"github.com/shunt/shunt/cpu/internal/kernel"
	"github.com/shunt/shunt/internal/host"
	"github.com/shunt/shunt/ops"
)

var minusInf = float32(math.Inf(-1))

// maxGroups is the most groups that a Route may have.
const maxGroups = 32

// router is an ops.Route with its sizes.
type router struct {
	ops.Route
	experts, topK int
}

func (b *Backend) route(op ops.Route) (func(), error) {
	r := &router{op, op.Logits.Dim(1), op.IDs.Dim(1)}
	eligible := r.experts
	if op.Groups > 1 {
		if op.Groups > maxGroups || r.experts%op.Groups != 0 || op.TopGroups > op.Groups {
			return nil, fmt.Errorf("cannot route to %d of %d groups of %d experts: there may be %d groups, all of one size",
				op.TopGroups, op.Groups, r.experts, maxGroups)
		}
		eligible = r.experts / op.Groups * op.TopGroups
	}
	if r.topK > min(eligible, ops.MaxTopK) {
		return nil, fmt.Errorf("cannot route to %d of %d experts: the limit is %d", r.topK, r.experts, min(eligible, ops.MaxTopK))
	}
	route, load := b.eachRow(op.Rows, r.experts*r.topK, r.route), ops.Elems[uint64](op.Load.Host)
	return func() {
		route()
		if load != nil {
			for _, e := range i32s(op.IDs)[:host.Live(op.Rows)*r.topK] {
				load[e]++
			}
		}
	}, nil
}

func (r *router) route(w *worker, t int) {
	logits, ids, weights := rowOf(f32s(r.Logits), t, r.experts), rowOf(i32s(r.IDs), t, r.topK), rowOf(f32s(r.Weights), t, r.topK)
	// With whole vectors, equal logits have equal sigmoids.
	padded := roundUp(r.experts, kernel.MaxLanes)
	scores, shares := w.a.take(padded), w.b.take(padded)
	clear(scores[copy(scores, logits):])
	if r.Sigmoid {
		if r.Softplus {
			sqrtSoftplus(shares, scores)
		} else {
			w.sigmoid(shares, scores)
		}
		copy(scores, shares)
		w.AddScaled(scores, f32s(r.Bias), 1)
	}
	scores = scores[:r.experts]
	for e, score := range scores {
		if math.IsNaN(float64(score)) {
			scores[e] = minusInf
		}
	}
	if r.Hash.Table.Present() {
		copy(ids, r.Hash.Choices(t))
	} else {
		r.choose(w, ids, scores)
	}

	sum, floor := float32(1), float32(1e-20)
	if !r.Sigmoid {
		sum, floor = w.Exp(shares, scores, scores[ids[0]], 1), 0
	}
	if r.Normalize {
		sum = floor
		for _, e := range ids {
			sum += shares[e]
		}
	}
	for k, e := range ids {
		weights[k] = shares[e] / sum
		if r.Gains.Present() {
			weights[k] *= f32s(r.Gains)[e]
		}
	}
}

// choose fills ids with the best experts of the best groups.
func (r *router) choose(w *worker, ids []int32, scores []float32) {
	if r.Groups <= 1 {
		w.largest(ids, scores)
		return
	}
	size := r.experts / r.Groups
	groups, counted := w.c.take(r.Groups), 1
	if r.Sigmoid {
		counted = min(2, size)
	}
	for g := range groups {
		var best [2]int32
		w.largest(best[:counted], rowOf(scores, g, size))
		groups[g] = 0
		for _, e := range best[:counted] {
			groups[g] += scores[g*size+int(e)]
		}
	}
	kept := make([]int32, r.TopGroups, maxGroups)
	w.largest(kept, groups)
	slices.Sort(kept)

	candidates := w.c.take(len(kept) * size)
	for i, g := range kept {
		copy(rowOf(candidates, i, size), rowOf(scores, int(g), size))
	}
	w.largest(ids, candidates)
	for k, i := range ids {
		ids[k] = kept[i/int32(size)]*int32(size) + i%int32(size)
	}
}

// sigmoid works from exp(-|x|), which cannot overflow. Dst is not src.
func (w *worker) sigmoid(dst, src []float32) {
	const sign = 1 << 31
	for i, x := range src {
		dst[i] = math.Float32frombits(math.Float32bits(x) | sign)
	}
	w.Exp(dst, dst, 0, 1)
	for i, x := range src {
		// The sign bit picks the numerator without a branch: 1 for x ≥ 0, and otherwise exp(x).
		dst[i] = [...]float32{1, dst[i]}[math.Float32bits(x)/sign] / (1 + dst[i])
	}
}

func sqrtSoftplus(dst, src []float32) {
	for i, x := range src {
		dst[i] = float32(math.Sqrt(softplus(float64(x))))
	}
}

// largest fills ids with the indices of the largest elements of x, best first, the lower index winning a tie.
// No element is NaN.
func (w *worker) largest(ids []int32, x []float32) {
	insert := func(i, at int) {
		for ; at > 0 && x[ids[at-1]] < x[i]; at-- {
			ids[at] = ids[at-1]
		}
		ids[at] = int32(i)
	}
	for i := range ids {
		insert(i, i)
	}
	last := len(ids) - 1
	for i := len(ids); i < len(x); i++ {
		least := x[ids[last]]
		i += w.Find(x[i:], least)
		if i < len(x) && x[i] > least {
			insert(i, last)
		}
	}
}
