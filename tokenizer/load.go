package tokenizer

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"unicode/utf8"

	"github.com/tidwall/gjson"

	"github.com/shunt/shunt/internal/modeldir"
)

// maxID bounds token ids, so that a damaged file cannot ask for gigabytes of tables.
const maxID = 1 << 24

// Load reads a tokenizer.json or Kimi's tiktoken.model, given its path or its folder, or a GGUF file's tokenizer.
// In a folder with both files it takes tokenizer.json. With neither, the error is [fs.ErrNotExist].
func Load(path string) (*Tokenizer, error) {
	if info, err := os.Stat(path); err == nil && info.IsDir() || modeldir.IsGGUF(path) {
		name := "tokenizer.json"
		if !modeldir.Has(path, name) && modeldir.Has(path, kimiFile) {
			name = kimiFile
		}
		path = filepath.Join(path, name)
	}
	if filepath.Base(path) == kimiFile {
		return loadKimi(path)
	}
	text, err := modeldir.ReadJSON(path)
	if err != nil {
		return nil, fmt.Errorf("reading the tokenizer: %w", err)
	}
	t, err := parse(text)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return t, nil
}

// parse walks valid JSON with gjson, which reads a large vocabulary several times faster than encoding/json.
// Truncation and padding are left out: they are not for a language model's prompts.
func parse(text string) (*Tokenizer, error) {
	if !utf8.ValidString(text) {
		return nil, errors.New("the file is not UTF-8")
	}
	file := gjson.Parse(text).Map()
	t := &Tokenizer{added: map[string]int32{}, special: map[int32]bool{}}
	var err error
	if t.model, err = loadModel(file["model"].Map()); err != nil {
		return nil, err
	}
	if t.normalizer, err = loadStages(file["normalizer"], "normalizers", newNormalizer); err != nil {
		return nil, err
	}
	if t.preTokenizer, err = loadStages(file["pre_tokenizer"], "pretokenizers", newPreTokenizer); err != nil {
		return nil, err
	}
	added, err := t.loadAdded(file["added_tokens"])
	if err != nil {
		return nil, err
	}
	if t.spelling, err = newSpelling(stages(file["decoder"], "decoders"), t.names(added)); err != nil {
		return nil, err
	}
	for _, stage := range stages(file["post_processor"], "processors") {
		if err := t.loadPostProcessor(stage); err != nil {
			return nil, err
		}
	}
	return t, nil
}

func unsupported(kind, name string) error {
	return fmt.Errorf("the %s %q is not supported", kind, name)
}

// stages flattens a stage that may be null, or a Sequence with its members under key.
func stages(spec gjson.Result, key string) []gjson.Result {
	switch {
	case spec.Type == gjson.Null:
		return nil
	case spec.Get("type").Str != "Sequence":
		return []gjson.Result{spec}
	}
	var all []gjson.Result
	for _, member := range spec.Get(key).Array() {
		all = append(all, stages(member, key)...)
	}
	return all
}

func loadStages[T any](spec gjson.Result, key string, build func(gjson.Result) (func(T) T, error)) (pipeline[T], error) {
	var p pipeline[T]
	for _, s := range stages(spec, key) {
		stage, err := build(s)
		if err != nil {
			return nil, err
		}
		p = append(p, stage)
	}
	return p, nil
}

// flag reads a boolean that is true unless the file says otherwise.
func flag(spec gjson.Result, key string) bool { return spec.Get(key).Type != gjson.False }

func loadModel(spec map[string]gjson.Result) (*bpe, error) {
	if kind := spec["type"].Str; kind != "BPE" && kind != "" { // the oldest files name no type
		return nil, unsupported("model", kind)
	}
	for _, option := range []string{"dropout", "continuing_subword_prefix", "end_of_word_suffix"} {
		if spec[option].Str != "" || spec[option].Num != 0 {
			return nil, unsupported("BPE option", option)
		}
	}
	if !spec["vocab"].IsObject() || !spec["merges"].IsArray() {
		return nil, errors.New("no BPE model: model.vocab must be an object, and model.merges a list")
	}
	m := &bpe{unknown: none, fuseUnknown: spec["fuse_unk"].Bool(), ignoreMerges: spec["ignore_merges"].Bool()}
	if err := m.loadVocab(spec["vocab"]); err != nil {
		return nil, err
	}
	m.indexChars(spec["byte_fallback"].Bool())
	if unk := spec["unk_token"]; unk.Type == gjson.String {
		m.unknown = m.lookup(unk.Str)
	}
	return m, m.loadMerges(spec["merges"])
}

func (m *bpe) loadVocab(vocab gjson.Result) error {
	m.vocab = make(map[string]int32, strings.Count(vocab.Raw, `":`))
	text := strings.Clone(vocab.Raw) // the keys point into it, and should not keep the whole file alive
	for token, id := range gjson.Parse(text).ForEach {
		if id.Type != gjson.Number || id.Num < 0 || id.Num >= maxID || id.Num != float64(int32(id.Num)) {
			return fmt.Errorf("token %q has the id %s, and ids must be whole numbers from 0 to %d", token.Str, id.Raw, maxID-1)
		}
		m.vocab[token.Str] = int32(id.Num)
	}
	return nil
}

// loadMerges reads merges written as "a b" or as ["a", "b"].
func (m *bpe) loadMerges(merges gjson.Result) error {
	m.merges = make(map[pair]merge, len(m.vocab))
	var rank int32
	for _, entry := range merges.ForEach {
		left, right, _ := strings.Cut(entry.Str, " ")
		if entry.IsArray() {
			for _, part := range entry.ForEach {
				left, right = right, part.Str
			}
		} else if strings.HasPrefix(entry.Str, "#version") {
			continue
		}
		p, id := pair{m.lookup(left), m.lookup(right)}, m.lookup(left+right)
		if p.left == none || p.right == none || id == none {
			return fmt.Errorf("the merge of %q and %q needs a token that is not in the vocabulary", left, right)
		}
		m.merges[p] = merge{rank, id}
		rank++
	}
	return nil
}

// loadAdded numbers the added tokens as Hugging Face does, whatever ids the file gives them: a token keeps
// its id in the vocabulary, and the others follow the vocabulary in order.
func (t *Tokenizer) loadAdded(spec gjson.Result) ([]*addedToken, error) {
	var listed []addedToken
	if spec.Exists() {
		if err := json.Unmarshal([]byte(spec.Raw), &listed); err != nil {
			return nil, fmt.Errorf("added_tokens: %w", err)
		}
	}
	var tokens []*addedToken
	next := int32(len(t.model.vocab))
	for _, token := range listed {
		if token.Content == "" {
			continue
		}
		var known bool
		token.id, known = t.ID(token.Content)
		if !known {
			token.id = next
		}
		next = max(next, token.id+1)
		t.added[token.Content] = token.id
		t.special[token.id] = token.Special
		if token.Normalized {
			t.normalized.insert(t.normalizer.apply(token.Content), &token)
		} else {
			t.raw.insert(token.Content, &token)
		}
		tokens = append(tokens, &token)
	}
	return tokens, nil
}

// names lists the tokens by id, as the decoder receives them. An id that has no token gets "".
func (t *Tokenizer) names(added []*addedToken) []string {
	names := make([]string, 0, len(t.model.vocab)+len(added))
	set := func(id int32, name string) {
		names = append(names, make([]string, max(0, int(id)+1-len(names)))...)
		names[id] = name
	}
	for name, id := range t.model.vocab {
		set(id, name)
	}
	for _, token := range added {
		if token.Normalized {
			set(token.id, t.normalizer.apply(token.Content))
		} else {
			set(token.id, token.Content)
		}
	}
	return names
}

func (t *Tokenizer) loadPostProcessor(spec gjson.Result) error {
	switch kind := spec.Get("type").Str; kind {
	case "ByteLevel": // it changes only offsets
		return nil
	case "TemplateProcessing":
	default:
		return unsupported("post-processor", kind)
	}
	var before, after []int32
	side := &before
	tokens := spec.Get("special_tokens").Map()
	for _, item := range spec.Get("single").Array() {
		if item.Get("Sequence").Exists() {
			side = &after
			continue
		}
		name := item.Get("SpecialToken.id").Str
		if !tokens[name].Exists() {
			return fmt.Errorf("the post-processor adds %q, and gives no id for it", name)
		}
		for _, id := range tokens[name].Get("ids").Array() {
			if id.Int() < 0 || id.Int() >= int64(t.Size()) {
				return fmt.Errorf("the post-processor adds the id %s, which is not in the vocabulary", id.Raw)
			}
			*side = append(*side, int32(id.Int()))
		}
	}
	t.prefix, t.suffix = append(before, t.prefix...), append(t.suffix, after...)
	return nil
}
