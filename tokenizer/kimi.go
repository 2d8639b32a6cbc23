package tokenizer

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"unicode"

	"github.com/shunt/shunt/internal/modeldir"
	"github.com/shunt/shunt/internal/wordpattern"
)

// A tiktoken file holds only ranks. The rest of Kimi's tokenizer is in a Python class beside it, and is fixed here.
const (
	kimiFile     = "tiktoken.model"
	kimiConfig   = "tokenizer_config.json"
	kimiClass    = "TikTokenTokenizer"
	kimiReserved = 256 // ids after the ranks, of which the config names some

	kimiBlock = 400_000 // characters that are encoded at once
	kimiRun   = 25_000  // the same, of a run of white space or of anything else
)

// loadKimi reads a tiktoken file and the config beside it.
func loadKimi(path string) (*Tokenizer, error) {
	ranks, err := modeldir.ReadText(path)
	if err != nil {
		return nil, fmt.Errorf("reading the tokenizer: %w", err)
	}
	config, err := modeldir.ReadJSON(filepath.Join(filepath.Dir(path), kimiConfig))
	if err != nil {
		return nil, fmt.Errorf("%s needs its special tokens: %v", path, err) //nolint:errorlint // fs.ErrNotExist would mean no tokenizer
	}
	t, err := parseKimi(ranks, config)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return t, nil
}

func parseKimi(ranks, config string) (*Tokenizer, error) {
	tokens, err := parseRanks(ranks)
	if err != nil {
		return nil, err
	}
	t := &Tokenizer{added: map[string]int32{}, special: map[int32]bool{}}
	if t.model, err = rankedModel(tokens); err != nil {
		return nil, err
	}
	reserved, err := reservedTokens(config, int32(len(tokens)))
	if err != nil {
		return nil, err
	}
	for _, token := range reserved {
		if other, twice := t.added[token.Content]; twice {
			return nil, fmt.Errorf("%s gives the name %.40q to both %d and %d", kimiConfig, token.Content, other, token.id)
		}
		t.added[token.Content], t.special[token.id] = token.id, token.Special
		t.raw.insert(token.Content, token)
		tokens = append(tokens, token.Content)
	}
	for _, token := range tokens {
		t.spelling.add(token)
	}
	words, err := regexPattern(wordpattern.Kimi)
	if err != nil {
		return nil, err
	}
	t.preTokenizer = pipeline[[]word]{splitter{pattern: kimiPieces}.split, splitter{pattern: words}.split, toByteChars}
	return t, nil
}

// reservedTokens returns the tokens from the first id after the ranks on. One that has no name is special.
func reservedTokens(config string, first int32) ([]*addedToken, error) {
	var spec struct {
		Class string               `json:"tokenizer_class"`
		Named map[int32]addedToken `json:"added_tokens_decoder"`
	}
	if err := json.Unmarshal([]byte(config), &spec); err != nil {
		return nil, fmt.Errorf("%s: %w", kimiConfig, err)
	}
	if spec.Class != kimiClass {
		return nil, fmt.Errorf("%s has the tokenizer_class %.40q; a tiktoken file is supported only with Kimi's, %q",
			kimiConfig, spec.Class, kimiClass)
	}
	if len(spec.Named) == 0 {
		return nil, fmt.Errorf("%s names no token in added_tokens_decoder", kimiConfig)
	}
	for _, id := range slices.Sorted(maps.Keys(spec.Named)) {
		if id < first || id >= first+kimiReserved {
			return nil, fmt.Errorf("%s names the id %d, which is not among the %d after this file's %d ranks: "+
				"the file is cut short, or is another model's", kimiConfig, id, kimiReserved, first)
		}
	}
	var tokens []*addedToken
	for id := first; id < first+kimiReserved; id++ {
		named := spec.Named[id] // tiktoken heeds none of its options
		name := cmp.Or(named.Content, fmt.Sprintf("<|reserved_token_%d|>", id))
		tokens = append(tokens, &addedToken{Content: name, Special: named.Special || named.Content == "", id: id})
	}
	return tokens, nil
}

// kimiPieces matches the pieces that Kimi cuts a long text into before it looks for words. As in transformers' chat
// path, they are counted from the last added token, so that no cut falls inside one.
func kimiPieces(text string, match func(start, end int)) {
	start, count, run, wasSpace := 0, 0, 0, false
	for i, r := range text {
		space := unicode.IsSpace(r) || 0x1C <= r && r <= 0x1F // as Python has it
		if space != wasSpace {
			run, wasSpace = 0, space
		}
		if run == kimiRun || count > 0 && count%kimiBlock == 0 {
			match(start, i)
			start, run = i, 0
		}
		count, run = count+1, run+1
	}
	match(start, len(text))
}
