package weights

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
)

// autoRound has the keys of a quantization_config that are AutoRound's own. It stores its weights as GPTQ or AWQ does.
type autoRound struct {
	PackingFormat string                     `json:"packing_format"`
	Backend       string                     `json:"backend"` // older versions' packing_format
	DataType      string                     `json:"data_type"`
	InputBits     int                        `json:"act_bits"`
	Rotation      any                        `json:"rotation_config"`
	Blocks        any                        `json:"block_name_to_quantize"` // a list, or names with commas between
	Exceptions    map[string]autoRoundModule `json:"extra_config"`           // by name or regular expression
}

// autoRoundModule has the settings in which a module may differ from the rest.
type autoRoundModule struct {
	Bits      int    `json:"bits"`
	GroupSize int    `json:"group_size"`
	Symmetric *bool  `json:"sym"`
	DataType  string `json:"data_type"`
	InputBits int    `json:"act_bits"`
}

func (s *Scheme) parseAutoRound(q quantization) (err error) {
	if q.Rotation != nil {
		return errors.New("rotation_config is set, and shunt implements no transform")
	}
	if s.form, err = (autoRoundModule{}).form(q); err != nil {
		return err
	}
	s.byName = map[string]form{}
	for _, name := range slices.Sorted(maps.Keys(q.Exceptions)) {
		f, err := q.Exceptions[name].form(q)
		if !strings.ContainsAny(name, `*+?^$()[]{}|\`) {
			s.byName[name] = f
		} else if err == nil {
			err = s.addRule("re:.*(?:"+name+")", f)
		}
		if err != nil {
			return fmt.Errorf("extra_config: %s: %w", name, err)
		}
	}
	return addMatchers(&s.only, blockNames(q.Blocks)...)
}

func blockNames(setting any) (names []string) {
	switch setting := setting.(type) {
	case string:
		return strings.FieldsFunc(setting, func(r rune) bool { return r == ',' || r == ' ' })
	case []any:
		for _, entry := range setting {
			names = append(names, blockNames(entry)...)
		}
	}
	return names
}

// form takes what the module does not set from the config. It returns the zero value if the module is not quantised.
func (m autoRoundModule) form(q quantization) (f form, err error) {
	bits, group, symmetric := cmp.Or(m.Bits, q.Bits), cmp.Or(m.GroupSize, q.GroupSize), *cmp.Or(m.Symmetric, q.Symmetric, new(true))
	dataType, inputBits := cmp.Or(m.DataType, q.DataType, "int"), cmp.Or(m.InputBits, q.InputBits, 16)
	switch format := cmp.Or(q.PackingFormat, q.Backend, "auto"); {
	case bits >= 16:
		return f, nil
	case dataType != "int" || inputBits < 16:
		return f, fmt.Errorf("data_type is %q and act_bits is %d, and shunt reads int weights whose inputs are not quantised", dataType, inputBits)
	case format == "auto_round:auto_awq" || format == "auto_round:awq":
		return awqForm(bits, group)
	case format == "auto_round:auto_gptq" || format == "auto_round:gptq" || format == "auto":
		return gptqForm(bits, group, symmetric, true)
	case format == "auto_round:gptqmodel" || format == "auto_round":
		return gptqForm(bits, group, symmetric, false)
	default:
		return f, fmt.Errorf("packing_format is %q, and shunt reads auto_round, alone or with :auto_gptq, :gptqmodel or :auto_awq", format)
	}
}
