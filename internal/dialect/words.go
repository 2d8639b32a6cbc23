package dialect

import (
	"encoding/json"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/agext/levenshtein"
	"github.com/alecthomas/kong"
)

// isFlag is false for -, which is standard input, and for a negative number.
func isFlag(word string) bool {
	_, err := strconv.ParseFloat(word, 64)
	return len(word) > 1 && word[0] == '-' && err != nil
}

func hyphenate(name string) string { return strings.ReplaceAll(name, "_", "-") }

// respell only puts hyphens for the underscores in a command's own flags.
func respell(command *kong.Node, args []string) []string {
	args = slices.Clone(args)
	for i := 0; i < len(args) && args[i] != "--"; i++ {
		if name, _, _ := strings.Cut(args[i], "="); own(command, hyphenate(name)) != nil {
			args[i] = hyphenate(name) + args[i][len(name):]
		}
	}
	return args
}

// namesFlag is one of the flags that take all the words up to the next flag. Given again, it starts afresh.
const namesFlag = "--served-model-name"

var listFlags = []string{namesFlag, keyFlag}

// readWords takes a command line's flags and arguments.
func (t *translation) readWords(words []string) {
	dotted := map[string]bool{}
	for len(words) > 0 {
		word := words[0]
		words = words[1:]
		if word == "--" {
			t.arguments = append(t.arguments, words...)
			break
		} else if !isFlag(word) {
			t.arguments = append(t.arguments, word)
			continue
		}

		spelled, value, joined := strings.Cut(word, "=")
		if short := own(t.command, word[:2]); short != nil && !short.IsBool() && len(spelled) > 2 {
			spelled, value, joined = word[:2], word[2:], true // -iFILE
		}
		name, key, isDotted := strings.Cut(spelled, ".")
		s := setting{name: t.canonical(name), origin: spelled}
		if joined {
			s.values = []string{value}
		}
		for !joined && len(words) > 0 && !isFlag(words[0]) && len(s.values) < t.mostWords(s.name) {
			s.values, words = append(s.values, words[0]), words[1:]
		}
		if isDotted {
			s.values, dotted[s.name] = []string{dottedObject(key, s.value())}, true
		}
		if s.name == namesFlag {
			t.remove(namesFlag)
		}
		t.settings = append(t.settings, s)
	}
	for name := range dotted {
		t.mergeObjects(name)
	}
}

// mostWords returns how many of the words after a flag are its values. One that will be refused takes them all, so that
// they cause no second error.
func (t *translation) mostWords(name string) int {
	const all = 1 << 20
	switch flag, r := t.known(name), find(name); {
	case flag != nil && flag.IsBool():
		return 0
	case slices.Contains(listFlags, name), flag == nil && r == nil:
		return all
	case flag != nil:
		return 1
	case r.isSwitch:
		return 0
	case r.isAbsent():
		return all
	}
	return 1
}

// placeModel makes --model the command's argument. If nothing else names a model, the last word of a list does, as in
// --served-model-name NAME MODEL.
func (t *translation) placeModel() {
	switch named := t.lastOf(modelFlag); {
	case named.name == "" && len(t.arguments) == 0:
		t.takeModelFromList()
	case named.name == "":
	case len(named.values) != 1:
		t.refuse(named.origin, "it takes one model")
	case len(t.arguments) == 0:
		t.arguments = named.values
	case !named.inFile && t.arguments[0] != named.value():
		t.refuse(named.origin, "the model is also given as %q; give it once", t.arguments[0])
	}
	t.remove(modelFlag)
}

func (t *translation) takeModelFromList() {
	for i, s := range t.settings {
		last := len(s.values) - 1
		if last < 1 || s.inFile || !slices.Contains(listFlags, s.name) {
			continue
		}
		// A wrong guess would send a key to the hub as a model's name, and print it in the error.
		if t.arguments != nil || s.name == keyFlag && !looksLikeModel(s.values[last]) {
			t.refuse(s.origin, "it is not clear which word is the model; name the model first")
		}
		t.settings[i].values, t.arguments = s.values[:last], s.values[last:]
	}
}

// hubName matches owner/model, which a GGUF quantisation may follow.
var hubName = regexp.MustCompile(`^[\w.-]+/[\w.-]+(:.+)?$`)

func looksLikeModel(word string) bool {
	_, err := os.Stat(word)
	return err == nil || hubName.MatchString(word)
}

// dottedObject returns the JSON that --flag.a.b VALUE stands for. As in vLLM, a value that is no JSON is a string, and one
// after a key that ends in + is a list with commas.
func dottedObject(keys, text string) string {
	var value any = text
	if list, isList := strings.CutSuffix(keys, "+"); isList {
		keys, value = list, strings.Split(text, ",")
	} else if json.Valid([]byte(text)) {
		value = json.RawMessage(text)
	} else if count, err := ParseCount(text); err == nil {
		value = count
	}
	for _, key := range slices.Backward(strings.Split(keys, ".")) {
		value = map[string]any{key: value}
	}
	object, _ := json.Marshal(value) // it is plain data
	return string(object)
}

// mergeObjects joins all the settings of a flag whose values are JSON objects. Later keys win, and the command line's over
// the file's.
func (t *translation) mergeObjects(name string) {
	merged := setting{name: name}
	for _, inFile := range []bool{true, false} {
		for _, s := range t.settings {
			if s.name != name || s.inFile != inFile {
				continue
			}
			if !json.Valid([]byte(s.value())) {
				t.refuse(s.origin, `it takes a JSON object, such as '{"key": "value"}'`)
				continue
			}
			s.values = []string{string(mergeJSON([]byte(merged.value()), []byte(s.value())))}
			merged = s
		}
	}
	t.remove(name)
	if merged.values != nil {
		t.settings = append(t.settings, merged)
	}
}

// mergeJSON returns over, unless both are objects.
func mergeJSON(under, over json.RawMessage) json.RawMessage {
	var a, b map[string]json.RawMessage
	if json.Unmarshal(under, &a) != nil || json.Unmarshal(over, &b) != nil || a == nil || b == nil {
		return over
	}
	for key, value := range b {
		a[key] = mergeJSON(a[key], value)
	}
	merged, _ := json.Marshal(a) // its values have been parsed
	return merged
}

// suggest says what to do about a flag that nobody has.
func (t *translation) suggest(name string) string {
	const mostEdits = 2
	advice, least := "remove it", mostEdits+1
	for _, f := range slices.Concat(t.command.AllFlags(true)...) {
		if edits := levenshtein.Distance(name, "--"+f.Name, nil); edits < least {
			advice, least = "did you mean --"+f.Name+"?", edits
		}
	}
	return advice
}
