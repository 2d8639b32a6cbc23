// Package models turns a checkpoint into operations for a back end.
//
// Open reads a config.json into a Model, which holds no tensor: it has the blocks of each layer, and declares the weights,
// buffers and caches that they need. WithDrafter, AsStored and, for a rank of an attention group, Part each derive another
// Model. NewShard allocates one for a rank, Shard.Load fills it, and Shard.Forward records a step.
//
// The families are in internal/family. Each turns a config into a plain description, of package internal/arch, and that
// description is all that this package knows of a family.
package models

import (
	"fmt"

	"github.com/shunt/shunt/models/internal/arch"
	"github.com/shunt/shunt/models/internal/family"
	"github.com/shunt/shunt/ops"
	"github.com/shunt/shunt/weights"
)

// Model is a decoder-only transformer, or one rank's Part of one. It does not change, and is safe for concurrent use.
type Model struct {
	Shape

	arch    *arch.Model
	dir     string // of its checkpoint, if it is a draft model
	formats formats
	place   place
	limit   splitLimit

	embedding, norm, head *weight // with gated streams there is no norm
	layers                []layer
	moes                  []*moe // by sparse layer
	sparseMLAs            []*mla

	drafter   *drafter // optional
	ownCaches int      // those that come before the drafter's

	needs needs
}

// Shape holds a model's dimensions.
type Shape struct {
	Family                  string
	Vocab, Hidden, Layers   int
	Heads, KVHeads, HeadDim int
	MaxPositions            int
	// Window, unless 0, is how many positions the layers with a sliding window see.
	Window int
	// IndexerWidth, with sparse attention, is the multiplications that all indexers take for one token and one earlier position.
	IndexerWidth int
	// PromptTile is 0 unless some layers heed ops.Batch.Prompts. Such chunks begin at multiples of it.
	PromptTile int

	// These are 0 in a dense model. A sparse layer is one with a MoE.
	SparseLayers, Experts, TopK, ExpertWidth int
	// ExpertHidden is the width of the rows that travel to the experts and back: Hidden, unless they are latent.
	ExpertHidden     int
	ExpertActivation ops.Activation
	// ExpertGroups, if above 1, is how many runs of experts the router picks among first.
	ExpertGroups int
	// FP8Experts says that the experts multiply FP8 rows, so a dispatch may as well cast them.
	FP8Experts bool

	Draft DraftShape

	mlaOverhead  float64         // as in AttentionOverhead; 0 without MLA
	expansion    int             // the largest ops.ExpansionBytes of its layers
	gateUp, down weights.Packing // of the last layer's experts
}

// Open reads the config.json in a folder. It refuses a model that shunt would compute wrongly.
func Open(dir string, p Precision) (*Model, error) { return OpenOverridden(dir, "", p) }

// OpenOverridden is Open with some of the config's settings replaced by those of a JSON object, unless that is empty.
func OpenOverridden(dir, overrides string, p Precision) (*Model, error) {
	description, err := family.Describe(dir, overrides)
	if err != nil {
		return nil, err
	}
	f, err := chooseFormats(description.Scheme, p)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", dir, err)
	}
	return build(description, f, wholeModel), nil
}

// SparseLayerIndexes returns, for each sparse layer, its index among all layers, counted from 0 as the checkpoint's
// tensor names count them.
func (m *Model) SparseLayerIndexes() (indexes []int) {
	for _, b := range m.moes {
		indexes = append(indexes, b.layer)
	}
	return indexes
}
