package family

import (
	"cmp"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/shunt/shunt/internal/modeldir"
	"github.com/shunt/shunt/models/internal/arch"
	"github.com/shunt/shunt/weights"
)

// DescribeDrafter reads the config.json of a draft model, and holds it to the model that it is to draft for.
func DescribeDrafter(dir string, target *arch.Model) (arch.Drafter, error) {
	text, err := modeldir.ReadConfig(dir, "")
	if err != nil {
		return nil, fmt.Errorf("reading the draft model's settings: %w", err)
	}
	d, err := describeDrafter([]byte(text), dir, target)
	if err != nil {
		return nil, fmt.Errorf("the draft model's %s: %w", filepath.Join(dir, modeldir.ConfigName), err)
	}
	return d, nil
}

func describeDrafter(text []byte, dir string, target *arch.Model) (arch.Drafter, error) {
	const layerConfig = "transformer_layer_config" // where speculators nests the settings of the layers
	c, err := parseConfig(text, layerConfig)
	if err != nil {
		return nil, err
	}
	s := &draftSettings{config: c, dir: dir, target: target}
	if err = c.decode(s); s.Algorithm != "" {
		c.ModelType = c.values[layerConfig].Get("model_type").Str
	}
	var d arch.Drafter
	switch kind := s.kind(); {
	case err != nil:
	case kind == "eagle3":
		d, err = eagle3(s)
	case kind == "dflash":
		d, err = dflash(s)
	default:
		err = fmt.Errorf("it describes a %s, and shunt's draft models are EAGLE-3 and DFlash, with the layers of Llama or Qwen3", kind)
	}
	if err != nil {
		return nil, err
	}
	return d, c.refuseIgnored(s.model)
}

// draftSettings are those that both kinds of draft model have, in their own layouts and in that of speculators.
type draftSettings struct {
	Architectures []string `json:"architectures"`
	Algorithm     string   `json:"speculators_model_type"`

	DraftVocab       int  `json:"draft_vocab_size"`
	TargetHidden     int  `json:"target_hidden_size"`
	TargetLayers     int  `json:"num_target_layers"`
	TrainedEmbedding bool `json:"embed_requires_grad"`
	UseWindow        bool `json:"use_sliding_window"` // layer_types says where

	config *config
	dir    string
	target *arch.Model
	model  *model
}

// kind returns the algorithm's name in speculators or, for another, what the config calls its model.
func (s *draftSettings) kind() string {
	name := strings.Join(s.Architectures, ", ")
	switch {
	case s.Algorithm == "eagle3" || s.Algorithm == "dflash":
		if layers := s.config.ModelType; layers != "llama" && layers != "qwen3" {
			return fmt.Sprintf("%s speculator with %q layers", s.Algorithm, layers)
		}
		return s.Algorithm
	case s.Algorithm != "":
		return s.Algorithm + " speculator"
	case name == "DFlashDraftModel":
		return "dflash"
	case slices.Contains(eagle3Architectures, name) || name == "LlamaForCausalLM" && s.DraftVocab > 0:
		return "eagle3"
	}
	return cmp.Or(name, s.config.ModelType, "nameless") + " model"
}

// read returns a draft model whose layers all have one attention but for their windows. The draft's own limit on positions is that of
// its training, and no server keeps to it.
func (s *draftSettings) read(taps []int, attention func(window int) arch.Attention) (d arch.DraftModel, err error) {
	c := s.config
	if c.rope().Theta == 0 {
		c.RopeTheta = 10000 // transformers' default, on which SpecForge's configs rely
	}
	if s.model, err = newModel(c); err != nil {
		return d, err
	}
	m := s.model
	windows, err := c.windows(0, func(int) bool { return false })
	if err := cmp.Or(s.checkTarget(taps), err, m.setHeads(c), c.checkDenseWidth(), c.wantSiLU()); err != nil {
		return d, err
	}
	m.setLayers(func(layer int) (mixer, mlp arch.Block) {
		a := attention(windows[layer])
		a.RoPE, a.KeepsAll = &m.RoPE, true
		return a, c.denseMLP(c.MLPBias)
	})
	m.Vocab, m.MaxPositions, m.TiedHead = cmp.Or(s.DraftVocab, c.VocabSize), s.target.MaxPositions, false
	m.Names = arch.Names{Head: "lm_head", Aliases: []string{"layers.0.", "midlayer."}, Extras: []string{"embed_tokens.", "d2t", "t2d", "verifier_"}}
	d = arch.DraftModel{Model: &m.Model, Dir: s.dir, Taps: taps, OwnEmbedding: s.TrainedEmbedding, OwnHead: m.Vocab < c.VocabSize || hasHead(s.dir)}
	return d, checkSize("draft_vocab_size", m.Vocab, 1, c.VocabSize)
}

// checkTarget refuses a draft model that was made for another.
func (s *draftSettings) checkTarget(taps []int) error {
	const mostTaps = 16
	c, t := s.config, s.target
	differs := func(key string, own, targets int) error {
		if own == 0 || own == targets {
			return nil
		}
		return fmt.Errorf("%s is %d, and this %s model has %d: it was made for another model", key, own, t.Family, targets)
	}
	if err := cmp.Or(
		differs("vocab_size", c.VocabSize, t.Vocab), differs("target_hidden_size (or hidden_size)", cmp.Or(s.TargetHidden, c.HiddenSize), t.Hidden),
		differs("num_target_layers", s.TargetLayers, len(t.Layers)),
	); err != nil {
		return err
	}
	switch {
	case c.HiddenSize != t.Hidden:
		return fmt.Errorf("hidden_size is %d, and only the target's own, %d, is implemented", c.HiddenSize, t.Hidden)
	case t.Streams.Count > 0:
		return fmt.Errorf("%s has several residual streams, and draft models that read those are not implemented: use its own draft layer", t.Family)
	case len(taps) == 0 || len(taps) > mostTaps:
		return fmt.Errorf("it reads %d of its target's hidden states, and must read from 1 to %d", len(taps), mostTaps)
	case slices.Min(taps) < 0 || slices.Max(taps) > len(t.Layers):
		return fmt.Errorf("it reads its target after %v layers, and this %s model has %d: it was made for another model", taps, t.Family, len(t.Layers))
	}
	return nil
}

// hasHead reports whether a draft model's files have a head. With the whole vocabulary, its config does not say.
func hasHead(dir string) bool {
	c, err := weights.Open(dir)
	if err != nil {
		return false // whoever needs the weights will say why
	}
	defer c.Close()
	return c.Has("lm_head")
}

// afterLayers turns the numbers of layers whose outputs are read into Taps.
func afterLayers(layers []int) (taps []int) {
	for _, layer := range layers {
		taps = append(taps, layer+1)
	}
	return taps
}

var errNoTaps = errors.New("use_aux_hidden_state is false, and only a draft model that reads its target's inner layers is implemented")
