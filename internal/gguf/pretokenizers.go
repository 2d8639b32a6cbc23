package gguf

import "github.com/shunt/shunt/internal/wordpattern"

// preTokenizer is the part of a byte-level tokenizer that a file only names.
type preTokenizer struct {
	patterns   []string // each splits the pieces that those before it have left
	nfc        bool     // the text is normalised first
	wholeWords bool     // a piece that is a token is not merged from its bytes
	bos        bool     // a text starts with BOS, unless the file says otherwise
}

// casedLetters are those that DeepSeek-V2's tokenizer lists. They are fewer than today's Unicode has.
const casedLetters = "A-Za-z\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373\u0376\u0377\u037b-\u037d" +
	"\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5" +
	"\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45" +
	"\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3" +
	"\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d" +
	"\u212f-\u2134\u2139\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d" +
	"\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a" +
	"\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2\U00010cc0-\U00010cf2\U000118a0-\U000118df" +
	"\U0001e900-\U0001e943"

var (
	deepseekV2 = preTokenizer{patterns: []string{
		`[\r\n]`, `\s?[` + casedLetters + `]+`, "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+", `\s+$`, "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+", `\p{N}`,
	}}
	deepseekV3 = preTokenizer{patterns: []string{`\p{N}{1,3}`, `[一-龥぀-ゟ゠-ヿ]+`, wordpattern.DeepSeekV3}}
	glm4       = preTokenizer{patterns: []string{wordpattern.Llama3}, wholeWords: true}
	tekken     = preTokenizer{patterns: []string{wordpattern.Tekken}, wholeWords: true, bos: true}
)

// preTokenizers has the values of tokenizer.ggml.pre that the families use.
var preTokenizers = map[string]preTokenizer{
	"dbrx":             {patterns: []string{wordpattern.Llama3}},
	"deepseek-llm":     deepseekV2,
	"deepseek-r1-qwen": {patterns: []string{wordpattern.Qwen2}, nfc: true},
	"deepseek-v3":      deepseekV3,
	"glm4":             glm4,
	"glm5":             glm4,
	"gpt-2":            {patterns: []string{wordpattern.GPT2}},
	"gpt-4o":           {patterns: []string{wordpattern.O200k}, wholeWords: true},
	"joyai-llm":        deepseekV3,
	"kimi-k2":          {patterns: []string{wordpattern.Kimi}, wholeWords: true},
	"llama-bpe":        {patterns: []string{wordpattern.Llama3}, wholeWords: true, bos: true},
	"minimax-m2":       {patterns: []string{wordpattern.O200k}, nfc: true},
	"olmo":             {patterns: []string{wordpattern.GPT2}, nfc: true},
	"pixtral":          tekken,
	"qwen2":            {patterns: []string{wordpattern.Qwen2}, nfc: true},
	"qwen35":           {patterns: []string{wordpattern.Qwen35}, nfc: true},
	"refact":           {patterns: []string{`\p{N}`, wordpattern.GPT2}},
	"smollm":           {patterns: []string{`\p{N}`, wordpattern.GPT2}},
	"tekken":           tekken,
}
