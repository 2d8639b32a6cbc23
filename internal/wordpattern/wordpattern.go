// Package wordpattern has the regular expressions with which byte-level tokenizers split a text into words, for the files that
// do not hold theirs: GGUF, tiktoken, and a tokenizer.json that only names ByteLevel. The syntax is Oniguruma's, as in the last.
package wordpattern

// The pieces that the patterns share.
const (
	ending = `(?i:'s|'t|'re|'ve|'m|'ll|'d)`
	lead   = `[^\r\n\p{L}\p{N}]?`
	spaces = `|\s*[\r\n]+|\s+(?!\S)|\s+`
	upper  = `\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}`
	lower  = `\p{Ll}\p{Lm}\p{Lo}\p{M}`
	notHan = `&&[^\p{Han}]`
)

// The patterns, by the model that introduced each. GPT2 is also the one built into the ByteLevel pre-tokenizer.
const (
	GPT2   = `'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+`
	Llama3 = ending + `|` + lead + `\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*` + spaces
	Qwen2  = ending + `|` + lead + `\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*` + spaces
	Qwen35 = ending + `|` + lead + `[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*` + spaces
	O200k  = lead + `[` + upper + `]*[` + lower + `]+` + ending + `?|` + lead + `[` + upper + `]+[` + lower + `]*` + ending +
		`?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*` + spaces
	Kimi = `[\p{Han}]+|` + lead + `[` + upper + notHan + `]*[` + lower + notHan + `]+` + ending + `?|` +
		lead + `[` + upper + notHan + `]+[` + lower + notHan + `]*` + ending + `?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*` + spaces
	DeepSeekV3 = `[!-/:-@\[-` + "`" + `{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*` + spaces
	Tekken     = lead + `[` + upper + `]*[` + lower + `]+|` + lead + `[` + upper + `]+[` + lower + `]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*` + spaces
)
