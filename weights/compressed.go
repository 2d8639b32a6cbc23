package weights

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/shunt/shunt/ops"
)

// compressedGroup is one of the config_groups of compressed-tensors.
type compressedGroup struct {
	Format  string           `json:"format"`
	Targets []string         `json:"targets"`
	Weights compressedValues `json:"weights"`
	Inputs  compressedValues `json:"input_activations"`
	Outputs compressedValues `json:"output_activations"`
}

type compressedValues struct {
	Type      string `json:"type"`
	Bits      int    `json:"num_bits"`
	Strategy  string `json:"strategy"`
	GroupSize int    `json:"group_size"`
	Block     []int  `json:"block_structure"`
	Symmetric *bool  `json:"symmetric"`
	ActOrder  any    `json:"actorder"`
}

func (v compressedValues) kind() string { return fmt.Sprintf("%s%d by %s", v.Type, v.Bits, v.Strategy) }

func (s *Scheme) parseCompressed(q quantization, bf16 bool) error {
	switch {
	case len(q.Groups) == 0:
		return errors.New("config_groups is empty")
	case q.Cache.Bits != 0 && (q.Cache.Type != "float" || q.Cache.Bits != 8):
		return fmt.Errorf("kv_cache_scheme is for %s%d, and shunt reads scales for float8", q.Cache.Type, q.Cache.Bits)
	case !q.Transforms.folded():
		return errors.New("transform_config transforms activations, and shunt reads only transforms that are folded into the weights")
	case len(q.Sparsity) > 0 && q.Sparsity["format"] != "dense":
		return errors.New("sparsity_config is set, and shunt reads no sparse layout")
	}
	for _, entry := range q.Ignore {
		// A name covers nothing within its module: llm-compressor lists linear_attn even where it has quantised the projections.
		if name := "." + entry; !strings.HasPrefix(entry, "re:") && !strings.Contains(entry, "*") {
			s.except = append(s.except, func(module string) bool { return module == entry || strings.HasSuffix(module, name) })
		} else if err := addMatchers(&s.except, entry); err != nil {
			return err
		}
	}
	targets := map[string]form{}
	for _, name := range slices.Sorted(maps.Keys(q.Groups)) {
		g := q.Groups[name]
		f, err := g.form(cmp.Or(g.Format, q.Format), bf16)
		if err != nil {
			return fmt.Errorf("config_groups: %s: %w", name, err)
		}
		for _, target := range g.Targets {
			targets[target] = f
		}
		s.form = f
	}
	return s.setTargets(targets)
}

// setTargets follows compressed-tensors: a module's name goes before a regular expression, and that before its class.
func (s *Scheme) setTargets(targets map[string]form) error {
	const class = "Linear"
	if f, ok := targets[class]; ok {
		s.form = f
	} else {
		s.only = []matcher{}
	}
	delete(targets, class)
	for _, expressions := range []bool{false, true} {
		for _, target := range slices.Sorted(maps.Keys(targets)) {
			if strings.HasPrefix(target, "re:") != expressions {
				continue
			}
			if err := s.addRule(target, targets[target]); err != nil {
				return err
			}
		}
	}
	return nil
}

func (g compressedGroup) form(format string, bf16 bool) (form, error) {
	w, in := g.Weights, g.Inputs
	actOrder, asymmetric := w.ActOrder == true || w.ActOrder == "group" || w.ActOrder == "dynamic", w.Symmetric != nil && !*w.Symmetric
	switch {
	case g.Outputs.Type != "" || in.Type != "" && (in.Type != w.Type || w.Type == "int" && w.Bits != 8):
		return form{}, errors.New("input_activations or output_activations is set, and only inputs to float or int8 weights, of their own kind, are implemented")
	case (actOrder || asymmetric) && format != "pack-quantized":
		return form{}, fmt.Errorf("actorder is set or symmetric is false, and shunt reads those in the format pack-quantized, not in %s", format)
	case w.Type == "int" && w.Strategy == "channel":
		w.Strategy, w.GroupSize = "group", -1
	}
	var f form
	switch w.kind() + " " + format {
	case "float8 by tensor float-quantized", "float8 by tensor naive-quantized":
		f = form{Packing: tensorFP8, layout: tensorFP8Layout}
	case "float8 by channel float-quantized", "float8 by channel naive-quantized":
		f = form{Packing: rowFP8, layout: fp8Layout("_scale")}
	case "float8 by block float-quantized", "float8 by block naive-quantized":
		if !slices.Equal(w.Block, []int{128, 128}) {
			return f, fmt.Errorf("block_structure is %v, and shunt reads FP8 in blocks of [128 128]", w.Block)
		}
		f = form{Packing: blockFP8, layout: fp8Layout("_scale")}
	case "float4 by tensor_group nvfp4-pack-quantized":
		return form{Packing: nvfp4, layout: compressedNVFP4Layout}, nil
	case "float4 by group mxfp4-pack-quantized":
		return form{Packing: mxfp4, layout: compressedMXFP4Layout}, nil
	case "int4 by group pack-quantized", "int8 by group pack-quantized", "int8 by group int-quantized", "int8 by group naive-quantized":
		packing, err := integers(w.Bits, w.GroupSize, asymmetric)
		if packing.ActOrder = actOrder; bf16 {
			packing.Scales = ops.BF16
		}
		if format != "pack-quantized" {
			return form{Packing: packing, layout: signedBytesLayout}, err
		}
		return form{Packing: packing, layout: compressedLayout}, err
	default:
		return f, fmt.Errorf("the weights are %s in the format %q, and shunt reads int4 and int8 by group or channel, "+
			"float8 by tensor, channel or block, NVFP4 and MXFP4", g.Weights.kind(), format)
	}
	f.Packing.WeightOnly = in.Type == ""
	return f, nil
}

// transformConfig is compressed-tensors' list of rotations, such as SpinQuant's.
type transformConfig struct {
	Groups map[string]struct {
		Apply []struct {
			Location string `json:"location"`
		} `json:"apply"`
	} `json:"config_groups"`
}

// folded reports whether all were applied to the weights before those were saved.
func (t transformConfig) folded() bool {
	for _, group := range t.Groups {
		for _, apply := range group.Apply {
			if apply.Location != "weight_input" && apply.Location != "weight_output" {
				return false
			}
		}
	}
	return true
}
