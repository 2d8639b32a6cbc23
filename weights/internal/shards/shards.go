// Package shards reads the index of a checkpoint that is cut into several files.
package shards

import (
	"bytes"
	"encoding/json"
	"fmt"
	"path/filepath"
)

// Parse returns the file of each tensor. Errors call the index by the given name.
func Parse(name string, text []byte) (map[string]string, error) {
	var index struct {
		WeightMap map[string]string `json:"weight_map"`
	}
	if err := json.Unmarshal(bytes.TrimPrefix(text, []byte("\ufeff")), &index); err != nil {
		return nil, fmt.Errorf("%s is not a valid index: %w", name, err)
	}
	if len(index.WeightMap) == 0 {
		return nil, fmt.Errorf("%s lists no tensor under \"weight_map\"", name)
	}
	for tensor, file := range index.WeightMap {
		if !filepath.IsLocal(file) {
			return nil, fmt.Errorf("%s places tensor %q in %q, which is outside the model's folder", name, tensor, file)
		}
	}
	return index.WeightMap, nil
}
