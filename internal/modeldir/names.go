package modeldir

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"github.com/tidwall/gjson"
)

// The names of a model's files.
const (
	ConfigName   = "config.json"
	WeightsName  = "model.safetensors"
	ModelOptName = "hf_quant_config.json"
	IndexName    = "model.safetensors.index.json" // lists the shards of a model that has no WeightsName
	// MaskEmbeddingName is a file of some DFlash drafters, which shunt must see in order to refuse them.
	MaskEmbeddingName = "mask_embedding.pt"
)

// QuantConfigNames returns the files in which ModelOpt, AutoGPTQ and AutoAWQ describe their quantisation.
func QuantConfigNames() []string {
	return []string{ModelOptName, "quantize_config.json", "quant_config.json"}
}

// configFiles decide, with the weights, what the model computes from token ids.
var configFiles = append([]string{ConfigName}, QuantConfigNames()...)

// SmallFiles returns the names of all that shunt reads besides the weights. A model need not have them all.
func SmallFiles() []string {
	return append(slices.Clone(configFiles),
		"generation_config.json",
		"tokenizer.json",
		"tokenizer_config.json",
		"tiktoken.model",
		"special_tokens_map.json",
		"chat_template.jinja",
		"chat_template.json",
		"additional_chat_templates/tool_use.jinja",
		MaskEmbeddingName,
	)
}

// Index gives the name of the shard that holds each tensor.
type Index map[string]string

// ReadIndex reads a folder's IndexName.
func ReadIndex(dir string) (Index, error) {
	path := filepath.Join(dir, IndexName)
	text, err := ReadJSON(path)
	if err != nil {
		return nil, err
	}
	index, shards := Index{}, map[string]bool{}
	if weightMap := gjson.Get(text, "weight_map"); weightMap.IsObject() { // gjson is several times faster on 90,000 tensors
		for tensor, shard := range weightMap.ForEach {
			if !shards[shard.Str] && !filepath.IsLocal(shard.Str) {
				return nil, fmt.Errorf("%s places tensor %q in %s, which is outside the model's folder", path, tensor.Str, shard.Raw)
			}
			index[tensor.Str], shards[shard.Str] = shard.Str, true
		}
	}
	if len(index) == 0 {
		return nil, fmt.Errorf("%s lists no tensor under \"weight_map\"", path)
	}
	return index, nil
}

// Shards returns the names of the shards, sorted.
func (x Index) Shards() []string {
	shards := map[string]bool{}
	for _, shard := range x {
		shards[shard] = true
	}
	return slices.Sorted(maps.Keys(shards))
}

// Has reports whether a folder has a file. A dangling link counts, so that opening it names the file that is gone.
func Has(dir, name string) bool {
	if IsGGUF(dir) {
		return ggufFiles[name] != nil
	}
	_, err := os.Lstat(filepath.Join(dir, name))
	return !errors.Is(err, fs.ErrNotExist)
}
