package models

import (
	"cmp"
	"maps"
	"math"

	"github.com/shunt/shunt/models/internal/arch"
	"github.com/shunt/shunt/ops"
	"github.com/shunt/shunt/weights"
)

// mlaEps is that of the two norms inside MLA, which do not follow rms_norm_eps.
const mlaEps = 1e-6

// keyPicker is an MLA's indexer. It takes the normalised low-rank queries.
type keyPicker interface {
	record(p *pass, lowQueries ops.Tensor)
	attentionFLOPs(tokens float64) float64
}

// mla is multi-head latent attention. Its KV cache has one latent row for each token, which all heads share.
type mla struct {
	arch.MLA
	heads int // this rank's; the latent row and the projections down to it are the same on all

	queryDown, query, down, out linear // queryDown only with a QueryRank
	queryNorm, norm             *weight
	keyUp, valueUp              *weight

	indexer keyPicker // only if it is sparse, and does not share another's picks
	picks   buffer

	lowQuery, normedQuery, queries, latent, scratch, attended buffer
	cache                                                     int
}

func (s scope) mla(d arch.MLA) *mla {
	m, s := s.model, s.in("self_attn")
	heads := s.cutHeads(m.Heads, 1).heads
	queries, values := heads.times(m.HeadDim), heads.times(d.ValueDim)
	up, latentWidth := weights.Split("kv_b_proj", m.Heads, d.NoPEDim, d.ValueDim), d.Rank+d.RoPEDim
	d.Eps = cmp.Or(d.Eps, mlaEps)
	a := &mla{
		MLA: d, heads: heads.count,
		down: s.linear(m.Hidden, d.Bias, weights.Whole("kv_a_proj_with_mqa", latentWidth)), norm: s.norm("kv_a_layernorm", d.Rank),
		keyUp: s.matrix(d.Rank, heads.of(up[0])), valueUp: s.matrix(d.Rank, heads.of(up[1])),
		out: s.mixerOutput("o_proj", values, d.Bias),

		queries: s.buffer("projected", ops.BF16, queries.count), latent: s.buffer("latent", ops.BF16, latentWidth),
		scratch: s.buffer("scratch", ops.BF16, heads.count*(latentWidth+d.Rank)), attended: s.buffer("mixed", ops.BF16, values.count),
		cache: s.entries(1, latentWidth, d.Sparse.TopK),
	}
	s.scalesCache(scaledBlock{cache: a.cache, out: a.out, latent: true})
	a.keyUp.transposeRows = d.NoPEDim
	if d.QueryRank == 0 {
		a.query = s.linear(m.Hidden, false, heads.of(weights.Whole("q_proj", queries.total)))
	} else {
		a.queryDown, a.queryNorm = s.linear(m.Hidden, d.Bias, weights.Whole("q_a_proj", d.QueryRank)), s.norm("q_a_layernorm", d.QueryRank)
		a.query = s.linear(d.QueryRank, false, heads.of(weights.Whole("q_b_proj", queries.total)))
		a.lowQuery, a.normedQuery = s.buffer("low query", ops.F32, d.QueryRank), s.buffer("normed query", ops.BF16, d.QueryRank)
	}
	if d.Sparse.TopK == 0 {
		m.mlaOverhead = float64(latentWidth+d.Rank) / float64(m.HeadDim+d.ValueDim)
		if ops.MLAHasPromptForm(d.Rank, d.NoPEDim, d.RoPEDim, d.ValueDim) {
			m.PromptTile = max(m.PromptTile, 1)
			m.expansion = max(m.expansion, ops.ExpansionBytes(a.heads, d.NoPEDim, d.RoPEDim, d.ValueDim))
		}
		return a
	}
	if d.QueryRank > 0 {
		a.queryDown.keepBF16Rows()
	}
	a.picks, m.sparseMLAs = s.picks(1, d.Sparse.TopK/max(d.Sparse.Pool, 1)), append(m.sparseMLAs, a)
	if d.Sparse.Pool > 0 {
		a.indexer = s.pooledMLAIndexer(d)
	} else if !d.Sparse.Shared {
		a.indexer = s.mlaIndexer(d)
	}
	return a
}

// withExpansion returns the bytes in a row of each buffer, with room in MLA's scratch for the contexts of a batch's prompts.
func (m *Model) withExpansion(buffers map[string]int, c ShardConfig) map[string]int {
	const alignment = 256
	if m.expansion == 0 || c.PromptContexts == 0 || c.ExpertsOnly {
		return buffers
	}
	rows := c.Tokens
	if c.Halves {
		rows /= 2
	}
	bytes := m.expansion*c.PromptContexts + buffers["scratch"] // wholeBuffer may leave out most of a row
	buffers = maps.Clone(buffers)
	buffers["scratch"] = max(buffers["scratch"], roundUp(bytes/rows+1, alignment))
	return buffers
}

func (a *mla) attentionFLOPs(tokens float64) (flops float64) {
	if a.Sparse.TopK == 0 {
		return a.expandedFLOPs(tokens)
	}
	if a.indexer != nil {
		flops = a.indexer.attentionFLOPs(tokens)
	}
	return flops + a.absorbedFLOPs(tokens) // tokens that share no keys cannot share the work of expanding them
}

func (a *mla) expandedFLOPs(tokens float64) float64 {
	return tokens * tokens * float64(a.queries.width+a.attended.width)
}

func (a *mla) absorbedFLOPs(tokens float64) float64 {
	return 2 * attendedPairs(tokens, a.Sparse.TopK) * float64(a.scratch.width)
}

func (a *mla) record(p *pass) {
	m, latent, attended := p.model.arch, p.buffer(a.latent), p.buffer(a.attended)
	p.allGather()
	p.project(a.down, p.normed, ops.Store, latent)
	in := p.normed
	if a.QueryRank > 0 && !p.cacheOnly {
		in = p.buffer(a.normedQuery)
		p.project(a.queryDown, p.normed, ops.Store, p.buffer(a.lowQuery))
		p.add(ops.Norm{Rows: p.Batch.Tokens, In: p.buffer(a.lowQuery), Weight: p.tensor(a.queryNorm), Eps: a.Eps, Out: in})
	}
	if a.indexer != nil {
		a.indexer.record(p, in)
	}
	var picks, queries ops.Tensor
	if a.Sparse.TopK > 0 {
		picks = p.picksOf(a.picks, a.picks.width)
	}
	if !p.cacheOnly {
		queries = p.buffer(a.queries)
		p.project(a.query, in, ops.Store, queries)
	}
	factor, _ := p.model.formats.cacheScales[a.cache].factors()
	p.add(ops.MLA{
		Batch: p.Batch, Queries: queries, Latent: latent, Norm: p.tensor(a.norm), Eps: a.Eps, Picks: picks, Pool: a.Sparse.Pool,
		RoPE: p.rope, Interleaved: a.Interleaved, Scale: float32(m.RoPE.MLAGain/math.Sqrt(float64(m.HeadDim))) / factor, CacheFactor: factor,
		KeyUp:   p.tensor(a.keyUp).View(0, ops.BF16, a.heads, a.Rank, a.NoPEDim),
		ValueUp: p.tensor(a.valueUp).View(0, ops.BF16, a.heads, a.ValueDim, a.Rank),
		Cache:   p.caches[a.cache][0], Scratch: p.wholeBuffer(a.scratch), Out: attended,
	})
	p.addToResidual(p.afterCache(a.out, a.cache), attended, ops.Tensor{})
}
