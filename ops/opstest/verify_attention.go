package opstest

import (
	"math"
	"slices"

	vector "gonum.org/v1/gonum/floats"

	"github.com/shunt/shunt/ops"
)

func (r *rig) verifyAttention(op ops.Attention) {
	b, dim, kvHeads := op.Batch, op.HeadDim(), op.KVHeads()
	tokens, group := live(b.Tokens), op.Heads/kvHeads
	exact := op
	exact.Out = temporary(ops.F32, tokens, op.Heads*dim)
	consult(exact) // This also writes the cache's mirrors.
	out := around(exact.Out)

	for s := range live(b.Decodes) + live(b.Chunks) {
		lo, hi := int(ints(b.Starts)[s]), int(ints(b.Starts)[s+1])
		q := sequence{cached: int(ints(b.Positions)[lo]), tokens: hi - lo, pages: ints(b.Pages)[ints(b.PageStarts)[s]:]}
		histories := make([]history, kvHeads)
		for h := range histories {
			histories[h] = readHistory(op, q, h)
		}
		for t := lo; t < hi; t++ {
			position := q.cached + t - lo
			queries, keys := rotated(op, t, 0, op.Heads, op.QNorm), rotated(op, t, op.Heads, kvHeads, op.KNorm)
			for h := range histories {
				history := &histories[h]
				history.keyFlips = append(history.keyFlips, keys.row(h, dim).slack...)
				r.expect(cacheRow(op.Keys, q.slot(position), h), estimate{row(history.keys, position, dim), keys.row(h, dim).slack})
				for head := h * group; head < (h+1)*group; head++ {
					history.bound(out.row(t*op.Heads+head, dim), queries.row(head, dim), position+1, float64(op.Scale))
				}
			}
		}
	}
	r.expect(op.Out.Slice(0, tokens), out)
	r.adopt(op.QKV.Slice(0, tokens))
}

// rotated returns some heads of a token as they are after step 2. The slack is that of a rounding that may go either way.
func rotated(op ops.Attention, token, first, heads int, weight ops.Tensor) estimate {
	dim, half, relative := op.HeadDim(), op.HeadDim()/2, 2*ulp
	e := around(op.QKV.At(token).Slice(first*dim, (first+heads)*dim))
	if weight.Present() {
		gains := values(weight)
		relative += normError(len(gains))
		for part := range slices.Chunk(e.want, len(gains)) {
			vector.Scale(1/math.Sqrt(vector.Dot(part, part)/float64(len(part))+float64(op.Eps)), part)
			vector.Mul(part, gains)
		}
	}
	rotary := values(op.Rotary.At(int(ints(op.Batch.Positions)[token])))
	for h := range heads {
		head := e.row(h, dim)
		set := func(i int, a, b float64) {
			head.want[i] = float64(ops.ToBF16(float32(a + b)).Float32())
			head.slack[i] = flip(a+b, (math.Abs(a)+math.Abs(b))*relative)
		}
		for i := range half {
			x, y, cos, sin := head.want[i], head.want[i+half], rotary[i], rotary[i+half]
			set(i, x*cos, -y*sin)
			set(i+half, y*cos, x*sin)
		}
	}
	return e
}

// history is one key-value head of one sequence. Its matrices have a row for each position.
type history struct {
	keys, keySizes, valueSizes []float64
	cached                     int
	keyFlips                   []float64 // from position cached on
}

func readHistory(op ops.Attention, s sequence, head int) history {
	pages := s.pages[:(s.cached+s.tokens+ops.PageSize-1)/ops.PageSize]
	gather := func(cache ops.Tensor) ops.Tensor {
		t := temporary(ops.BF16, len(pages), ops.PageSize, op.HeadDim())
		for i, page := range pages {
			copy(t.At(i).Host, cache.At(int(page)).At(head).Host)
		}
		return t
	}
	keys := gather(op.Keys)
	return history{keys: values(keys), keySizes: magnitudes(keys), valueSizes: magnitudes(gather(op.Values)), cached: s.cached}
}

// bound sets the slack of one query's output. If score j is off by at most δⱼ, its share pⱼ is off by a factor of
// at most exp(δⱼ) · Σ p·exp(δ). Shares may be rounded to BF16 for their product with the values, and for their sum.
func (h *history) bound(out, query estimate, length int, scale float64) {
	dim := len(query.want)
	sizes, slacks := make([]float64, dim), make([]float64, dim)
	for c, v := range query.want {
		sizes[c] = math.Abs(v) + query.slack[c]
		slacks[c] = query.slack[c] + sizes[c]*sumError(dim)
	}
	scores, raised := make([]float64, length), make([]float64, length)
	for j := range length {
		scores[j] = scale * vector.Dot(query.want, row(h.keys, j, dim))
		raised[j] = scores[j] + scale*vector.Dot(slacks, row(h.keySizes, j, dim))
		if j >= h.cached {
			raised[j] += scale * vector.Dot(sizes, row(h.keyFlips, j-h.cached, dim))
		}
	}
	top := slices.Max(scores)
	var sum, raisedSum float64
	for j := range length {
		raised[j] = math.Exp(raised[j] - top + expError(scores[j]-top) + 2*ulp*math.Abs(top))
		scores[j] = math.Exp(scores[j] - top)
		sum, raisedSum = sum+scores[j], raisedSum+raised[j]
	}
	growth := raisedSum / sum * (1 + halfBF16 + 2*sumError(length))
	for j := range length {
		if share := (raised[j]*growth - scores[j]) / sum; share > tiny {
			vector.AddScaled(out.slack, share, row(h.valueSizes, j, dim))
		}
	}
	for c, v := range out.want {
		out.slack[c] += math.Abs(v) * halfBF16
	}
}
