package hub

import (
	"cmp"
	"crypto/sha1"
	"crypto/sha256"
	"errors"
	"fmt"
	"hash"
	"path"
	"regexp"
	"slices"

	"github.com/shunt/shunt/internal/modeldir"
)

// Commits and hashes become the names of files.
var (
	sha1Pattern   = regexp.MustCompile(`^[0-9a-f]{40}$`)
	sha256Pattern = regexp.MustCompile(`^[0-9a-f]{64}$`)
)

// file describes a file on the hub. Its JSON is that of huggingface_hub's cached listings.
type file struct {
	name    string
	Size    int64  `json:"size"`
	GitHash string `json:"blob_id"`
	LFSHash string `json:"lfs_sha256,omitempty"`
	LFSSize int64  `json:"lfs_size,omitempty"`
	XetHash string `json:"xet_hash,omitempty"`
}

// digest is the hash of the file's content, and the name of its blob in the cache.
func (f file) digest() string { return cmp.Or(f.LFSHash, f.GitHash) }

// newHash returns the hash whose sum, after the content, is digest.
func (f file) newHash() hash.Hash {
	if f.LFSHash != "" {
		return sha256.New()
	}
	h := sha1.New()
	fmt.Fprintf(h, "blob %d\x00", f.Size)
	return h
}

func (f file) check() error {
	if f.Size < 0 || !sha256Pattern.MatchString(f.LFSHash) && (f.LFSHash != "" || !sha1Pattern.MatchString(f.GitHash)) {
		return fmt.Errorf("the hub lists %q with no usable size and hash (%d, %.70q)", f.name, f.Size, f.digest())
	}
	return nil
}

func totalSize(files []file) (size int64) {
	for _, f := range files {
		size += f.Size
	}
	return size
}

// listing holds every file of one revision, by name.
type listing map[string]file

// pick returns those of the named files that exist.
func (l listing) pick(names ...string) ([]file, error) {
	var files []file
	for _, name := range names {
		if f, ok := l[name]; ok {
			f.name = name
			if err := f.check(); err != nil {
				return nil, err
			}
			files = append(files, f)
		}
	}
	return files, nil
}

func (l listing) has(name string) bool {
	_, ok := l[name]
	return ok
}

// leading returns the files to fetch before all others: the configs, which show whether the hub grants access and
// whether shunt serves the model, and the index, which names the shards. It refuses a model that shunt could not load.
func (l listing) leading(skipWeights bool) ([]file, error) {
	configs := append([]string{modeldir.ConfigName, modeldir.MaskEmbeddingName}, modeldir.QuantConfigNames()...)
	switch {
	case (!skipWeights || !l.has(modeldir.ConfigName) && l.ggufModels() != nil) && !l.has(modeldir.WeightsName) && !l.has(modeldir.IndexName):
		return nil, l.explainNoWeights()
	case !l.has(modeldir.ConfigName):
		return nil, errors.New("it has no " + modeldir.ConfigName + ", so it is not a model in transformers' layout")
	case skipWeights || l.has(modeldir.WeightsName):
		return l.pick(configs...)
	}
	return l.pick(append(configs, modeldir.IndexName)...)
}

func (l listing) explainNoWeights() error {
	kinds := map[string]bool{}
	for name := range l {
		kinds[path.Ext(name)] = true
	}
	switch {
	case kinds[".gguf"]:
		return fmt.Errorf("its weights are GGUF files, so add a colon and one of %s to its name", l.quantisations())
	case kinds[".bin"] && !kinds[".safetensors"]:
		return errors.New("its weights are PyTorch pickles; shunt reads safetensors, " +
			"so load the model in transformers and write it with save_pretrained")
	}
	return fmt.Errorf("it has neither %s nor %s", modeldir.WeightsName, modeldir.IndexName)
}

// needed returns all the files that shunt reads. The leading ones must be in dir.
func (l listing) needed(dir string, skipWeights bool) ([]file, error) {
	if skipWeights {
		return l.pick(modeldir.SmallFiles()...)
	}
	weights, err := weightFiles(dir, l.has(modeldir.WeightsName))
	if err != nil {
		return nil, err
	}
	for _, name := range weights {
		if !l.has(name) {
			return nil, fmt.Errorf("%s names the shard %q, which the hub does not list", modeldir.IndexName, name)
		}
	}
	return l.pick(slices.Concat(modeldir.SmallFiles(), weights)...)
}

// weightFiles returns the names of the single file of weights, or else of the index in dir and its shards.
func weightFiles(dir string, single bool) ([]string, error) {
	if single {
		return []string{modeldir.WeightsName}, nil
	}
	index, err := modeldir.ReadIndex(dir)
	return append(index.Shards(), modeldir.IndexName), err
}
