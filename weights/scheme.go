package weights

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/shunt/shunt/ops"
)

// Scheme says which of a checkpoint's matrices are quantised, and how. In the zero value none is.
type Scheme struct {
	form   // of a module that has none of its own in byName or rules
	Method string

	byName     map[string]form // a name covers all within it
	rules      []rule          // the first that matches holds
	fp4Experts bool            // beside FP8
	only       []matcher       // unless nil; it does not bind modules that have a form of their own
	except     []matcher
	tensors    map[string]Tensor // a GGUF file's, without their data
}

// form is one way to store a quantised matrix.
type form struct {
	// Packing is that of the stored matrices. A Group of 0 is a whole row.
	Packing Packing

	layout     layout
	zerosLess1 bool // GPTQ's first format stores each zero point less one
}

type rule struct {
	matches matcher
	form    form
}

type matcher func(module string) bool

var (
	blockFP8  = Packing{Format: ops.QuantFP8, Band: 128, Group: ops.ScaleBlock, Scales: ops.F32}
	rowFP8    = Packing{Format: ops.QuantFP8, Band: 1, Scales: ops.F32}
	tensorFP8 = Packing{Format: ops.QuantFP8, Band: 128, Scales: ops.F32} // its one scale is held for each block
	mxfp4     = Packing{Format: ops.QuantMXFP4, Band: 1, Group: 32, Scales: ops.U8}
	mxfp8     = Packing{Format: ops.QuantMXFP8, Band: 1, Group: 32, Scales: ops.U8}
	nvfp4     = Packing{Format: ops.QuantNVFP4, Band: 1, Group: ops.NVFP4Group, Scales: ops.U8}
)

// quantization is a config's quantization_config, with the keys of all methods.
type quantization struct {
	Method       string   `json:"quant_method"`
	NotConverted []string `json:"modules_to_not_convert"`

	// fp8
	Activations     string   `json:"activation_scheme"`
	FloatFormat     string   `json:"fmt"`
	Block           []int    `json:"weight_block_size"`
	IgnoredLayers   []string `json:"ignored_layers"`
	ExpertType      string   `json:"expert_dtype"`
	ExpertAlgorithm string   `json:"moe_quant_algo"` // ModelOpt's

	// awq and gptq
	Bits             int                       `json:"bits"`
	GroupSize        int                       `json:"group_size"`
	Version          any                       `json:"version"`
	ZeroPoint        *bool                     `json:"zero_point"`
	Symmetric        *bool                     `json:"sym"`
	ActOrder         bool                      `json:"desc_act"`
	StaticGroups     bool                      `json:"static_groups"`
	CheckpointFormat string                    `json:"checkpoint_format"`
	InBlock          [][]string                `json:"modules_in_block_to_quantize"`
	Dynamic          map[string]map[string]any `json:"dynamic"`

	// auto-round
	autoRound

	// compressed-tensors
	Format     string                     `json:"format"`
	Groups     map[string]compressedGroup `json:"config_groups"`
	Ignore     []string                   `json:"ignore"`
	Cache      compressedValues           `json:"kv_cache_scheme"`
	Sparsity   map[string]any             `json:"sparsity_config"`
	Transforms transformConfig            `json:"transform_config"`

	// modelopt
	modelOpt
	Nested *modelOpt `json:"quantization"`
}

// ParseScheme reads a config's quantization_config, which may be absent. It refuses what ops.Matrix cannot represent.
// bf16 says that the model's own type is BF16, as the scales of compressed-tensors then are.
func ParseScheme(text json.RawMessage, bf16 bool) (s Scheme, err error) {
	if len(text) == 0 || string(text) == "null" {
		return s, nil
	}
	var q quantization
	if err := decodeSettings(text, &q); err != nil {
		return s, fmt.Errorf("quantization_config: %w", err)
	}
	s.Method = strings.ToLower(q.Method)
	if strings.HasPrefix(s.Method, "modelopt") || s.Method == "" && (q.Algorithm != "" || q.Nested != nil) {
		s.Method = "modelopt"
	}
	switch s.Method {
	case "modelopt":
		err = s.parseModelOpt(q)
	case "fp8":
		err = s.parseFP8(q)
	case "mxfp4":
		s.Packing, s.layout = mxfp4, mxfp4Layout
		err = addMatchers(&s.only, "experts")
	case "awq":
		err = s.parseAWQ(q)
	case "gptq":
		err = s.parseGPTQ(q)
	case "auto-round":
		err = s.parseAutoRound(q)
	case "compressed-tensors":
		err = s.parseCompressed(q, bf16)
	default:
		err = fmt.Errorf("quant_method is %q, and shunt reads auto-round, awq, compressed-tensors, fp8, gptq, modelopt and mxfp4", q.Method)
	}
	if err = cmp.Or(err, addMatchers(&s.except, slices.Concat(q.NotConverted, q.IgnoredLayers)...)); err != nil {
		return Scheme{}, fmt.Errorf("quantization_config: %w", err)
	}
	return s, nil
}

func decodeSettings(text []byte, q *quantization) error {
	err := json.Unmarshal(text, q)
	if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		return fmt.Errorf("%s cannot be a JSON %s", cmp.Or(wrong.Field, "it"), wrong.Value)
	}
	return err
}

// Packs reports whether the config has a linear module, such as model.layers.0.self_attn.q_proj, quantised. It takes each
// name that the module may go by.
func (s Scheme) Packs(names ...string) bool {
	s = s.For(names...)
	matches := func(m matcher) bool { return slices.ContainsFunc(names, m) }
	return s.layout != nil && (s.only == nil || slices.ContainsFunc(s.only, matches)) && !slices.ContainsFunc(s.except, matches)
}

// parseFP8 takes static scales for activations as it does dynamic ones: those are at least as fine.
func (s *Scheme) parseFP8(q quantization) error {
	switch {
	case len(q.Block) > 0 && !slices.Equal(q.Block, []int{128, 128}):
		return fmt.Errorf("weight_block_size is %v, and shunt reads FP8 in blocks of [128 128]", q.Block)
	case q.FloatFormat != "" && !strings.Contains(q.FloatFormat, "e4m3"):
		return fmt.Errorf("fmt is %q, and shunt reads e4m3", q.FloatFormat)
	case !slices.Contains([]string{"", "dynamic", "static"}, q.Activations):
		return fmt.Errorf("activation_scheme is %q, and shunt reads dynamic and static", q.Activations)
	}
	s.Packing, s.layout = blockFP8, fp8Layout("_scale_inv")
	if len(q.Block) == 0 {
		s.Packing, s.layout = tensorFP8, tensorFP8Layout
	}
	if q.ExpertAlgorithm != "" { // ModelOpt has converted the experts, and left the rest as it was
		if err := s.setModelOptModules(q.Modules); err != nil {
			return err
		}
	}
	return s.SetExpertType(q.ExpertType)
}

// SetExpertType takes a config's expert_dtype, by which an fp8 checkpoint may have its routed experts in MXFP4. To other methods
// it means nothing.
func (s *Scheme) SetExpertType(name string) error {
	if s.Method != "fp8" || name == "" {
		return nil
	}
	if s.fp4Experts = name == "fp4"; !s.fp4Experts && name != "fp8" {
		return fmt.Errorf("expert_dtype is %q, and shunt reads fp4 and fp8", name)
	}
	return nil
}

// For returns the scheme as it applies to one module. It takes each name that the module may go by.
func (s Scheme) For(names ...string) Scheme {
	if own, ok := s.ownForm(names); ok {
		s.form, s.only = own, nil
	} else if s.fp4Experts && strings.Contains(names[0], ".experts.") {
		s.form = form{Packing: mxfp4, layout: deepseekFP4Layout}
	}
	s.byName, s.rules = nil, nil
	return s
}

func (s Scheme) ownForm(names []string) (form, bool) {
	for _, name := range names {
		for end := len(name); end > 0 && s.byName != nil; end = strings.LastIndexByte(name[:end], '.') {
			if f, ok := s.byName[name[:end]]; ok {
				return f, true
			}
		}
	}
	for _, r := range s.rules {
		if slices.ContainsFunc(names, r.matches) {
			return r.form, true
		}
	}
	return form{}, false
}

// addRule gives a form to some modules, which it takes as addMatchers does.
func (s *Scheme) addRule(modules string, f form) error {
	var matchers []matcher
	if err := addMatchers(&matchers, modules); err != nil {
		return err
	}
	s.rules = append(s.rules, rule{matchers[0], f})
	return nil
}

// integers returns a packing of integer weights. It takes -1 for a group that is a whole row.
func integers(bits, group int, zeros bool) (Packing, error) {
	switch {
	case bits != 4 && bits != 8:
		return Packing{}, fmt.Errorf("the weights are integers of %d bits, and shunt reads those of 4 and 8", bits)
	case group != -1 && (group <= 0 || group%32 != 0):
		return Packing{}, fmt.Errorf("group_size is %d, and must be -1 or a multiple of 32", group)
	case bits == 8:
		return Packing{Format: ops.QuantInt8, Band: 1, Group: max(group, 0), Scales: ops.F16, Zeros: zeros}, nil
	}
	return Packing{Format: ops.QuantInt4, Band: 1, Group: max(group, 0), Scales: ops.F16, Zeros: zeros}, nil
}

func (s *Scheme) parseAWQ(q quantization) (err error) {
	if version, _ := q.Version.(string); !strings.EqualFold(cmp.Or(version, q.Format, "gemm"), "gemm") {
		return fmt.Errorf("version is %q, and shunt reads AWQ's gemm layout", cmp.Or(version, q.Format))
	}
	if q.ZeroPoint != nil && !*q.ZeroPoint {
		return errors.New("zero_point is false, and shunt reads AWQ with zero points")
	}
	for _, part := range q.NotConverted { // AutoAWQ looks for these anywhere in a name
		s.except = append(s.except, func(module string) bool { return strings.Contains(module, part) })
	}
	s.form, err = awqForm(q.Bits, q.GroupSize)
	return err
}

func awqForm(bits, group int) (form, error) {
	if bits != 4 {
		return form{}, fmt.Errorf("the weights are integers of %d bits, and shunt reads AWQ's layout with 4", bits)
	}
	packing, err := integers(bits, group, true)
	return form{Packing: packing, layout: awqLayout}, err
}

// addMatchers reads a list of modules. An entry is a regular expression after "re:", and otherwise some whole,
// consecutive parts of a name, in which * stands for anything.
func addMatchers(to *[]matcher, entries ...string) error {
	for _, entry := range entries {
		expression, isExpression := strings.CutPrefix(entry, "re:")
		parts := "." + strings.Trim(entry, ".") + "."
		if !isExpression && !strings.Contains(entry, "*") {
			*to = append(*to, func(module string) bool { return strings.Contains("."+module+".", parts) })
			continue
		}
		if !isExpression {
			expression = `(.*\.)?` + strings.ReplaceAll(regexp.QuoteMeta(strings.Trim(entry, ".")), `\*`, ".*") + `(\.|$)`
		}
		compiled, err := regexp.Compile("^(?:" + expression + ")")
		if err != nil {
			return fmt.Errorf("the module pattern %q: %w", entry, err)
		}
		literal := "" // rules out most modules sooner, in lists of hundreds
		if !isExpression {
			literal, _, _ = strings.Cut(strings.Trim(entry, "."), "*")
		}
		*to = append(*to, func(module string) bool { return strings.Contains(module, literal) && compiled.MatchString(module) })
	}
	return nil
}
