package family

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"

	"github.com/tidwall/gjson"
)

// settings is the text model's part of a config.json. It notes the keys that have been read, so that refuseIgnored finds the others.
type settings struct {
	text []byte
	// values has each key of the text, and RoPE's settings as rope_scaling.factor, rope_parameters.full_attention.factor and so on.
	values map[string]gjson.Result
	read   map[string]bool
}

// outerKeys describe a whole checkpoint. For any other key a nested config has the last word, as in transformers.
var outerKeys = []string{"model_type", "architectures", "tie_word_embeddings", "dtype", "torch_dtype", "quantization_config"}

// parseSettings takes the key of the object in which a config may nest its text model's settings.
func parseSettings(text []byte, nestedKey string) (s settings, err error) {
	var outer, nested map[string]json.RawMessage
	if err := decodeJSON(text, &outer); err != nil {
		return s, err
	}
	if raw, ok := outer[nestedKey]; ok && json.Unmarshal(raw, &nested) != nil {
		return s, fmt.Errorf("%s must be a JSON object", nestedKey)
	}
	for key, value := range nested {
		if !slices.Contains(outerKeys, key) || gjson.ParseBytes(outer[key]).Type == gjson.Null {
			outer[key] = value
		}
	}
	s.text, err = json.Marshal(outer)
	s.values, s.read = gjson.ParseBytes(s.text).Map(), map[string]bool{}
	for _, group := range []string{"rope_scaling", "rope_parameters"} {
		for key, value := range s.values[group].Map() {
			s.values[group+"."+key] = value
			for inner, value := range value.Map() {
				s.values[group+"."+key+"."+inner] = value
			}
		}
	}
	return s, err
}

// decode reads settings, such as a family's own, into a struct. Those that are absent keep their values. The caller
// answers for each key of the struct: it implements the setting, or refuses it.
func (s settings) decode(into any) error {
	fields := reflect.ValueOf(into).Elem()
	for _, field := range reflect.VisibleFields(fields.Type()) {
		key := field.Tag.Get("json")
		s.read[key] = true
		// Python's code takes null for false, and not for the default.
		if value := fields.FieldByIndex(field.Index); value.Kind() == reflect.Bool && value.Bool() && s.isNull(key) {
			return fmt.Errorf("%s is null, and must be true or false", key)
		}
	}
	return decodeJSON(s.text, into)
}

// isNull reports whether a key is there, and has no value.
func (s settings) isNull(key string) bool { return s.values[key].Raw == "null" }

// want refuses any of some settings that is there, and has another value than the only one that is implemented. Numbers are float64.
func (s settings) want(only map[string]any) error {
	for _, key := range slices.Sorted(maps.Keys(only)) {
		s.read[key] = true
		if value := s.values[key]; value.Type != gjson.Null && !reflect.DeepEqual(value.Value(), only[key]) {
			return fmt.Errorf("%s is %s, and only %v is implemented for %s", key, value.Raw, cmp.Or(only[key], any("null")), s.values["model_type"])
		}
	}
	return nil
}

func decodeJSON(text []byte, into any) error {
	err := json.Unmarshal(text, into)
	if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		return fmt.Errorf("%s cannot be a JSON %s", cmp.Or(wrong.Field, "the file"), wrong.Value)
	}
	return err
}
