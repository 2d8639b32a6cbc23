// Package dialect turns a command line that was written for vLLM or SGLang, and a file of flags, into shunt's own flags.
//
// A foreign flag is rewritten as shunt's, dropped because it asks for what shunt does anyway, or refused with advice. None
// is ignored. table.go has them all.
package dialect

import (
	"cmp"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/alecthomas/kong"
)

// Line is a command line in shunt's own words.
type Line struct {
	Args []string
	// Notes tell the user where the translation is more than a spelling. They hold no secret.
	Notes []string
}

// A setting is one use of a flag.
type setting struct {
	name   string // with its dashes, after aliases
	origin string // how the user wrote it, and where
	values []string
	inFile bool
}

// value returns the only value, or "" if there is none.
func (s setting) value() string { return strings.Join(s.values, " ") }

// The flags that the translation itself knows.
const (
	configFlag    = "--config" // the commands that have it run a model, and take foreign flags
	modelFlag     = "--model"  // which becomes the command's argument
	overridesFlag = "--hf-overrides"
	keyFlag       = "--api-key"
)

// translation is the state of one call of Translate.
type translation struct {
	command, serve *kong.Node
	settings       []setting
	arguments      []string
	notes, faults  []string
}

// Translate rewrites the arguments of a program that kong parses. Its error names every flag that cannot be honoured, each
// with what to do. Faults that have nothing to do with another engine are left for kong to find.
func Translate(program *kong.Node, args []string) (Line, error) {
	command, path, rest := findCommand(program, args)
	if own(command, configFlag) == nil {
		return Line{Args: respell(command, args)}, nil
	}
	t := &translation{command: command, serve: child(program, "serve")}
	t.readWords(rest)
	if t.has("--help") || t.has("--version") {
		return Line{Args: append(path, t.lastOf("--help", "--version").name)}, nil
	}
	if file := t.lookUp(configFlag); file != "" {
		t.readFile(file)
	}
	t.placeModel()
	t.adoptKey()
	t.convert()
	t.placeRanks()
	t.mergeObjects(overridesFlag)
	args = slices.Concat(path, t.ownArgs())
	if len(t.faults) > 0 {
		return Line{}, fmt.Errorf("some flags cannot be used (docs/migrating.md lists what is absent):\n  %s", strings.Join(t.faults, "\n  "))
	}
	return Line{Args: args, Notes: t.notes}, nil
}

// Command returns the command that args name, as far as they name one.
func Command(program *kong.Node, args []string) *kong.Node {
	command, _, _ := findCommand(program, args)
	return command
}

// findCommand separates the words that name a command from all others. Flags of the whole program may stand before them.
func findCommand(command *kong.Node, args []string) (_ *kong.Node, path, rest []string) {
	for len(args) > 0 && !command.Leaf() {
		next, flag, words := child(command, args[0]), own(command, hyphenate(args[0])), 1
		if next != nil {
			command, path, args = next, append(path, args[0]), args[1:]
			continue
		} else if !isFlag(args[0]) {
			break
		} else if flag != nil && !flag.IsBool() {
			words = min(2, len(args))
		}
		rest, args = append(rest, args[:words]...), args[words:]
	}
	return command, path, append(rest, args...)
}

func child(command *kong.Node, name string) *kong.Node {
	if i := slices.IndexFunc(command.Children, func(n *kong.Node) bool { return n.Name == name }); i >= 0 {
		return command.Children[i]
	}
	return nil
}

// own returns the command's flag of some name, or nil.
func own(command *kong.Node, name string) *kong.Flag {
	bare, long := strings.CutPrefix(name, "--")
	for _, f := range slices.Concat(command.AllFlags(false)...) {
		negated := f.Tag.Negatable != "" && bare == "no-"+f.Name
		if long && (bare == f.Name || negated || slices.Contains(f.Aliases, bare)) || f.Short != 0 && name == "-"+string(f.Short) {
			return f
		}
	}
	return nil
}

// known returns the flag of some name that this command has, or else the one that serve has, or nil.
func (t *translation) known(name string) *kong.Flag {
	return cmp.Or(own(t.command, name), own(t.serve, name))
}

// canonical returns the one name under which all spellings of a flag are kept.
func (t *translation) canonical(name string) string {
	name = hyphenate(name)
	if f := t.known(name); f != nil && name != "--no-"+f.Name {
		return "--" + f.Name
	} else if r := find(name); f == nil && r != nil && r.alias {
		return r.names[0]
	}
	return name
}

func (t *translation) has(name string) bool { return t.lastOf(name).name != "" }

// lastOf returns the zero setting if none of the flags is given.
func (t *translation) lastOf(names ...string) setting {
	for _, s := range slices.Backward(t.settings) {
		if slices.Contains(names, s.name) {
			return s
		}
	}
	return setting{}
}

// lookUp returns a flag's value, which for one of shunt's may come from its variable.
func (t *translation) lookUp(name string) string {
	if f := t.known(name); f != nil && len(f.Envs) > 0 && !t.has(name) {
		return os.Getenv(f.Envs[0])
	}
	return t.lastOf(name).value()
}

func (t *translation) remove(name string) {
	t.settings = slices.DeleteFunc(t.settings, func(s setting) bool { return s.name == name })
}

func (t *translation) refuse(origin, format string, args ...any) {
	if fault := origin + ": " + fmt.Sprintf(format, args...); !slices.Contains(t.faults, fault) {
		t.faults = append(t.faults, fault)
	}
}

// adoptKey keeps a server that vLLM's variable has guarded from starting open.
func (t *translation) adoptKey() {
	const variable = "VLLM_API_KEY"
	_, ownIsSet := os.LookupEnv(own(t.serve, keyFlag).Envs[0])
	if key := os.Getenv(variable); key != "" && t.command == t.serve && !t.has(keyFlag) && !ownIsSet {
		t.settings = append(t.settings, setting{name: keyFlag, origin: variable, values: []string{key}})
		t.notes = append(t.notes, "clients must send the key in "+variable)
	}
}

// convert replaces each foreign setting by shunt's own, except those that placeRanks takes together.
func (t *translation) convert() {
	var converted []setting
	for _, s := range t.settings {
		switch flag, r := t.known(s.name), find(s.name); {
		case flag != nil:
			converted = append(converted, t.respellValue(s, flag, r))
		case r == nil:
			t.refuse(s.origin, "shunt has no such flag; %s", t.suggest(s.name))
		case r.ofRanks && (!r.isSwitch || r.allows(s)):
			converted = append(converted, s)
		case r.convert != nil:
			replacements, err := r.convert(s.value())
			if err != nil {
				t.refuse(s.origin, "%v", err)
			}
			for pair := range slices.Chunk(replacements, 2) {
				converted = append(converted, setting{name: pair[0], origin: s.origin, values: pair[1:], inFile: s.inFile})
			}
		case !r.allows(s):
			t.refuse(s.origin, "%s", cmp.Or(r.advice, "it takes no value"))
		}
	}
	// Where two spellings have become one flag, the command line's comes last, and so wins.
	fromFile := slices.DeleteFunc(slices.Clone(converted), func(s setting) bool { return !s.inFile })
	t.settings = slices.Concat(fromFile, slices.DeleteFunc(converted, func(s setting) bool { return s.inFile }))
}

// respellValue puts shunt's word for a value of one of its own flags, and refuses a value that the flag's list lacks.
func (t *translation) respellValue(s setting, flag *kong.Flag, r *row) setting {
	if r == nil {
		r = new(row)
	}
	if value, foreign := r.values[strings.ToLower(s.value())]; foreign {
		s.values = []string{value}
	}
	if flag.Enum != "" && len(s.values) > 0 && !flag.EnumMap()[s.value()] {
		t.refuse(s.origin, "%.40q is none of %s%s", s.value(), strings.Join(flag.EnumSlice(), ", "), r.advice)
	}
	return s
}

// ownArgs returns the settings, which are all shunt's by now, as arguments. A file that was written for serve may be given to
// any command, and so may its whole command line to those that only judge it.
func (t *translation) ownArgs() (args []string) {
	judges := t.command.Name == "plan" || t.command.Name == "doctor"
	var leftOut []string
	for _, s := range t.settings {
		switch flag := own(t.command, s.name); {
		case flag == nil && (s.inFile || judges):
			leftOut = append(leftOut, s.name)
		case flag == nil:
			t.refuse(s.origin, "it is for shunt serve, and not for %s", t.command.FullPath())
		case len(s.values) > 1 && !flag.IsCumulative():
			t.refuse(s.origin, "it takes one value, and has %d", len(s.values))
		case len(s.values) == 0 && !flag.IsBool():
			t.refuse(s.origin, "it needs a value; write one that begins with a dash as %s=VALUE", s.name)
		case len(s.values) == 0:
			args = append(args, s.name)
		default:
			for _, value := range s.values {
				args = append(args, s.name+"="+value)
			}
		}
	}
	if leftOut != nil {
		t.notes = append(t.notes, t.command.FullPath()+" takes no account of "+strings.Join(leftOut, ", "))
	}
	if len(t.arguments) > 0 {
		args = append(append(args, "--"), t.arguments...)
	}
	return args
}
