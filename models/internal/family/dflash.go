package family

import (
	"cmp"
	"fmt"
	"math"

	"github.com/shunt/shunt/internal/modeldir"
	"github.com/shunt/shunt/models/internal/arch"
)

// dflashSettings stand at the top level, or in dflash_config.
type dflashSettings struct {
	Layers     []int  `json:"target_layer_ids"` // counted by their outputs
	Block      int    `json:"block_size"`
	Mask       *int32 `json:"mask_token_id"`
	Causal     *bool  `json:"causal"`
	FromAnchor bool   `json:"sample_from_anchor"`
	Tapped     *bool  `json:"use_aux_hidden_state"`
	AllWindows bool   `json:"use_swa"`

	EmbeddingScale float32 `json:"input_embedding_scale"`
	LogitScale     float32 `json:"output_multiplier"`
	LogitCap       float32 `json:"final_logit_softcapping"`
}

// dflash has the layers of qwen3. Those with a sliding window are causal and the others are not, unless the config says otherwise.
func dflash(s *draftSettings) (arch.Drafter, error) {
	own := struct {
		dflashSettings
		Nested   *dflashSettings `json:"dflash_config"`
		IsCausal *bool           `json:"is_causal"`

		// These are speculators'.
		Taps            []int `json:"aux_hidden_state_layer_ids"`
		NoCausalWindows bool  `json:"sliding_window_non_causal"`
	}{dflashSettings: dflashSettings{Block: 16}}
	own.Nested = &own.dflashSettings
	if err := s.config.decode(&own); err != nil {
		return nil, err
	}
	if own.Taps == nil && own.Layers == nil {
		own.Layers = spreadLayers(len(s.target.Layers), min(s.config.Layers, maxLayers))
	}
	if own.Taps == nil {
		own.Taps = afterLayers(own.Layers)
	}
	base, err := s.read(own.Taps, func(window int) arch.Attention {
		a := s.config.attention(arch.NormEachHead, window)
		a.Bidirectional = !*cmp.Or(own.IsCausal, own.Causal, new(window > 0 && !own.NoCausalWindows))
		return a
	})
	if err := cmp.Or(err, own.check(s)); err != nil {
		return nil, err
	}
	base.EmbeddingScale, base.LogitScale, base.LogitCap = cmp.Or(own.EmbeddingScale, 1), cmp.Or(own.LogitScale, 1), max(own.LogitCap, 0)
	return arch.DFlash{DraftModel: base, Block: own.Block, Mask: *own.Mask}, nil
}

func (d *dflashSettings) check(s *draftSettings) error {
	const mostBlock, maskFile = 64, modeldir.MaskEmbeddingName
	switch {
	case d.Mask == nil || *d.Mask < 0 || int(*d.Mask) >= s.target.Vocab:
		return fmt.Errorf("mask_token_id is missing, or not from 0 to %d", s.target.Vocab-1)
	case d.Block < 2 || d.Block > mostBlock:
		return fmt.Errorf("block_size is %d, and must be from 2 to %d", d.Block, mostBlock)
	case d.Tapped != nil && !*d.Tapped:
		return errNoTaps
	case d.FromAnchor || d.AllWindows || modeldir.Has(s.dir, maskFile):
		return fmt.Errorf("it has sample_from_anchor, use_swa or a %s, and none of those is implemented", maskFile)
	}
	return nil
}

// spreadLayers returns some of a target's layers, evenly from its second to its third last.
func spreadLayers(all, some int) (layers []int) {
	if some == 1 {
		return []int{all / 2}
	}
	for i := range some {
		layers = append(layers, int(math.RoundToEven(1+float64(i*(all-4))/float64(some-1))))
	}
	return layers
}
