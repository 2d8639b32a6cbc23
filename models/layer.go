package models

import (
	"fmt"

	"github.com/shunt/shunt/models/internal/arch"
)

// layer is a list of stages, which run in order.
type layer []stage

// stage is one update of a batch's residual stream.
//
// From one stage to the next, a batch keeps nothing but what lies in its own activations and in its sequences' caches.
// So the stages of two batches may be recorded in any interleaving, and a stage may be anything that updates the
// residual: one that mixes several residual streams needs no change to the others.
type stage interface {
	record(*pass)
	// attentionFLOPs returns the least arithmetic with which it can mix the tokens of a prompt.
	attentionFLOPs(tokens float64) float64
}

// block reads the normalised tokens that this rank owns, and adds its output to their residual stream.
type block stage

// preNorm is the usual stage: residual += block(norm(residual)).
type preNorm struct {
	norm *weight
	block
}

func (s *preNorm) record(p *pass) {
	p.normalize(p.residual, s.norm)
	s.block.record(p)
}

// layer declares the norms before the blocks. The order of declaration seeds the random weights.
func (s scope) layer(description arch.Layer) (l layer) {
	if s.model.arch.Streams.GateRank > 0 {
		return s.gatedLayer(description)
	}
	stages := make([]preNorm, len(description))
	for i, d := range description {
		if d.PostNorm == "" {
			stages[i].norm = s.norm(d.Norm, s.model.Hidden)
		}
	}
	for i, d := range description {
		if d.PostNorm != "" {
			l = append(l, s.sandwich(d, "output"))
			continue
		}
		stages[i].block = s.block(d.Block)
		l = append(l, &stages[i])
		if d.Connection != "" {
			l[i] = hyperConnected{&stages[i], s.connection(d.Connection, false)}
		}
	}
	return l
}

func (s scope) block(description arch.Block) block {
	switch d := description.(type) {
	case arch.Attention:
		return s.attention(d)
	case arch.MLA:
		return s.mla(d)
	case arch.BlockSparseAttention:
		return s.blockSparseAttention(d)
	case arch.PooledAttention:
		return s.pooledAttention(d)
	case arch.CompressedAttention:
		return s.compressedAttention(d)
	case arch.GatedDeltaRule:
		return s.gatedDeltaRule(d)
	case arch.Mamba2:
		return s.mamba2(d)
	case arch.KDA:
		return s.kda(d)
	case arch.MLP:
		return s.mlp(d)
	case arch.MoE:
		return s.moe(d)
	}
	panic(fmt.Sprintf("models: no block for %T", description))
}
