package models

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/shunt/shunt/ops"
	"github.com/shunt/shunt/weights"
)

// AsStored returns the model with what only the weights in a folder can tell: the scales of an FP8 cache, and the matrices of its
// draft layer that are not quantised after all. Weights that cannot be read change nothing here: OpenCheckpoint explains those.
func (m *Model) AsStored(dir string) *Model {
	if !m.HasFP8Cache() && len(m.quantisedDraftWeights()) == 0 {
		return m
	}
	c, err := weights.Open(dir)
	if err != nil {
		return m
	}
	defer c.Close()
	f := m.formats
	_ = c.Guard(func() (err error) {
		f.plain = m.plainDraftModules(c)
		f.cacheScales, err = m.readCacheScales(c)
		return err
	})
	return build(m.arch, f, m.place)
}

// OpenCheckpoint opens the weights in a folder, and holds their names, types and shapes to the model. It refuses a tensor
// that the model would not use, since the text would be wrong without it. The caller closes the checkpoint.
func (m *Model) OpenCheckpoint(dir string) (*weights.Checkpoint, error) {
	c, err := weights.Open(dir)
	if err != nil {
		return nil, err
	}
	if err := c.Guard(func() error { return m.checkTensors(c) }); err != nil {
		return nil, errors.Join(fmt.Errorf("%s: %w", dir, err), c.Close())
	}
	if err := m.useDraftModel(func(*Model, *weights.Checkpoint) error { return nil }); err != nil {
		return nil, errors.Join(err, c.Close())
	}
	return c, nil
}

func (m *Model) checkTensors(c *weights.Checkpoint) error {
	used, err := m.usedTensors(c)
	if err := cmp.Or(m.checkMTP(c), err); err != nil {
		return err
	}
	if err := m.checkTiedHead(c); err != nil {
		return err
	}
	if scales, err := m.readCacheScales(c); err != nil {
		return err
	} else if m.dir == "" && !maps.Equal(scales, m.formats.cacheScales) { // a draft model's are not applied
		return errors.New("the checkpoint's scales for an FP8 cache are not the model's: its files have changed, or AsStored has not read them")
	}
	unused := slices.DeleteFunc(c.Names(), func(name string) bool { return used[name] || m.isExtra(c, name) || isHarmless(c, name) })
	if len(unused) == 0 {
		return nil
	}
	others := ""
	if len(unused) > 1 {
		others = fmt.Sprintf(", or %d others", len(unused)-1)
	}
	return fmt.Errorf("config.json describes a %s model that does not use the checkpoint's tensor %s%s; "+
		"the config is another model's, or the model has a feature that shunt does not implement", m.Family, unused[0], others)
}

// usedTensors finds every tensor that the model needs, and reads only its constants.
func (m *Model) usedTensors(c *weights.Checkpoint) (map[string]bool, error) {
	used, l := map[string]bool{}, m.newLoader(c)
	for _, w := range m.needs.weights {
		copies, parts := 1, l.parts(w)
		if w.made || !m.holds(w) {
			continue
		} else if w.moe != nil {
			copies = m.Experts
		}
		for expert := range copies {
			for _, p := range parts {
				stored, err := l.find(w, p, expert)
				if err != nil {
					return nil, err
				}
				for _, t := range stored.Tensors {
					used[t.Name] = true
				}
			}
		}
	}
	for _, want := range m.needs.constants {
		name := l.rename(want.name)
		if t, ok := c.Tensor(name); ok && !bytes.Equal(t.Data, ops.Bytes(want.values)) {
			return nil, fmt.Errorf("tensor %s differs from %v, which config.json implies", name, want.values)
		}
		used[name] = true
	}
	return used, nil
}

func (m *Model) isExtra(c *weights.Checkpoint, name string) bool {
	return slices.ContainsFunc(m.extraPrefixes(c), func(prefix string) bool { return strings.HasPrefix(name, prefix) })
}

// extraPrefixes returns those of the tensors that predicting the next token does not need: the family's, a tied head's
// copy, and draft layers that the config no longer counts.
func (m *Model) extraPrefixes(c *weights.Checkpoint) []string {
	names := m.arch.Names
	prefixes := append(slices.Clone(names.Extras), names.Head+".weight")
	for index := m.Layers; ; index++ {
		layer := names.Layer(index)
		if !c.Has(layer + "eh_proj") { // which joins a draft layer's two inputs
			return prefixes
		}
		prefixes = append(prefixes, layer)
	}
}

// isHarmless reports whether an unused tensor of the text model changes nothing.
func isHarmless(c *weights.Checkpoint, name string) bool {
	last := name[strings.LastIndexByte(name, '.')+1:]
	if _, ofStack, ok := strings.Cut(last, "_proj_"); ok { // stacked experts have no module to hold their scales
		last = ofStack
	}
	switch last {
	case "inv_freq", "cos_cached", "sin_cached": // RoPE's tables, which follow from the config
		return true
	case "k_scale", "v_scale", "kv_scale": // readCacheScales takes these, if they matter
		return true
	case "q_scale", "prob_scale", "input_scale", "input_zero_point", "input_global_scale", "activation_scale": // for rounding activations that shunt scales itself, or keeps wide
		return true
	case "bias", "weight_zero_point", "q_zero_point", "k_zero_point", "v_zero_point": // AutoGPTQ and compressed-tensors write zeros where there are none
		t, _ := c.Tensor(name)
		return bytes.Count(t.Data, []byte{0}) == len(t.Data)
	}
	return false
}

// checkTiedHead compares a sample of the head that some tied checkpoints keep. If it is no copy of the embedding,
// transformers uses it in spite of the config.
func (m *Model) checkTiedHead(c *weights.Checkpoint) error {
	head, kept := c.Tensor(m.arch.Names.Head + ".weight")
	embedding, _ := c.Tensor(m.newLoader(c).parts(m.embedding)[0].Module + ".weight")
	if m.arch.TiedHead && kept && differ(someRows(head, m.Vocab), someRows(embedding, m.Vocab)) {
		return fmt.Errorf("tie_word_embeddings is true, and tensor %s differs from %s; set it to false to use both", head.Name, embedding.Name)
	}
	return nil
}

// someRows returns a few of a matrix's rows, evenly spread.
func someRows(t weights.Tensor, rows int) weights.Tensor {
	const samples = 16
	sample, size := weights.Tensor{DType: t.DType}, len(t.Data)/rows
	for i := range samples {
		sample.Data = append(sample.Data, t.Data[i*rows/samples*size:][:size]...)
	}
	return sample
}

// differ reports whether two tensors are further apart than rounding to either's type would put them. A quantised one is compared
// only with its like.
func differ(a, b weights.Tensor) bool {
	if a.DType == b.DType {
		return !bytes.Equal(a.Data, b.Data)
	}
	const bf16Step, leastF16 = 0x1p-7, 0x1p-24
	x, xErr := a.Float32()
	y, yErr := b.Float32()
	return xErr == nil && yErr == nil && !slices.EqualFunc(x, y, func(x, y float32) bool { return max(x-y, y-x) <= max(x, -x)*bf16Step+leastF16 })
}
