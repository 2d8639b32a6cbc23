// Package cli is shunt's command line: flags, help, and what each command prints. Package launch does the starting.
package cli

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"maps"
	"os"
	"runtime/debug"
	"slices"
	"strings"
	"syscall"

	"github.com/alecthomas/kong"
	"golang.org/x/term"

	"github.com/shunt/shunt/chat"
	"github.com/shunt/shunt/internal/dialect"
	"github.com/shunt/shunt/internal/inventory"
	"github.com/shunt/shunt/internal/launch"
	"github.com/shunt/shunt/internal/sizing"
)

// defaultModel is small enough for a laptop, and has experts.
const defaultModel = "ibm-granite/granite-3.1-1b-a400m-instruct"

// The exit statuses.
const (
	exitDone     = 0
	exitFailed   = 1
	exitUsage    = 2
	exitNoReader = 128 + int(syscall.SIGPIPE) // what a shell shows for any filter whose reader has gone
)

// root is the whole command line. A command has a method Run(context.Context, *environment) error, whose context ends
// at the first SIGINT or SIGTERM.
type root struct {
	Serve  serveCmd  `cmd:"" help:"Serve a model over OpenAI's and Anthropic's HTTP APIs."`
	Batch  batchCmd  `cmd:"" help:"Run a file of requests, and write a file of results."`
	Chat   chatCmd   `cmd:"" help:"Talk to a model in the terminal."`
	Doctor doctorCmd `cmd:"" help:"Check this host, and say what to do about what is wrong."`
	Plan   planCmd   `cmd:"" help:"Size a cluster for a model, from its config alone."`
	Bench  benchCmd  `cmd:"" help:"Measure speed."`

	Pull pullCmd `cmd:"" help:"Download a model into the hub's cache, or bring it up to date."`
	List listCmd `cmd:"" help:"List the models in the hub's cache."`
	Rm   rmCmd   `cmd:"" help:"Delete models from the hub's cache."`

	Explain     helpCmd       `cmd:"" name:"help" help:"Show a command's flags and examples."`
	ShowVersion versionCmd    `cmd:"" name:"version" help:"Print the version."`
	Completion  completionCmd `cmd:"" help:"Print the script with which a shell completes shunt's commands."`
	Complete    completeCmd   `cmd:"" hidden:"" name:"__complete"`

	LogLevel  slog.Level       `default:"info" placeholder:"info" help:"The least that is logged: debug, info, warn or error."`
	LogFormat string           `default:"text" enum:"text,json" help:"How logs are written: text or json."`
	Version   kong.VersionFlag `env:"-" help:"Print the version."`
}

// environment is what a command has of the outside world. Results go to stdout; logs and progress go to stderr.
type environment struct {
	stdin          io.Reader
	stdout, stderr io.Writer
	// log and progress never wait for the reader of stderr, and lose lines instead. Only a bar on a terminal may.
	log      *slog.Logger
	progress io.Writer

	program *launch.Program
	// follow, if the command's flags have set it, runs in the command's place: every node but the first only runs workers.
	follow func(context.Context) error
}

// options returns the part of launch.Options that no flag sets.
func (e *environment) options() launch.Options {
	return launch.Options{Program: e.program, FieldNames: flagNames, Log: e.log, Progress: e.progress}
}

// fetchConfig returns the folder of a model, of which it downloads no weights.
func (e *environment) fetchConfig(ctx context.Context, model string, checkpoint checkpointFlags) (dir string, err error) {
	o := checkpoint.addTo(e.options())
	o.RandomWeights = true
	return launch.Fetch(ctx, model, o)
}

// report writes a command's result, as text or as JSON.
func (e *environment) report(r interface{ Print(io.Writer) error }, asJSON bool) error {
	if !asJSON {
		return r.Print(e.stdout)
	}
	encoder := json.NewEncoder(e.stdout)
	encoder.SetIndent("", "  ")
	return encoder.Encode(r)
}

// newParser returns a parser that fills line. It calls answered once it has printed the help or the version.
func newParser(ctx context.Context, line *root, env *environment, answered func()) *kong.Kong {
	return kong.Must(line,
		kong.Name("shunt"),
		kong.Description("Serve Mixture-of-Experts language models. Each flag can also be set as SHUNT_<FLAG>. vLLM's and SGLang's spellings work too."),
		kong.DefaultEnvars("SHUNT"),
		kong.Vars{
			"model": defaultModel, "version": version(), "gpus": strings.Join(slices.Sorted(maps.Keys(sizing.Cards)), ","),
			"transports":   strings.Join(inventory.TransportNames(), ","),
			"call_parsers": strings.Join(chat.ToolCallParsers(), ","), "reasoning_parsers": strings.Join(chat.ReasoningParsers(), ","),
		},
		kong.Writers(env.stdout, env.stderr),
		kong.Exit(func(int) { answered() }),
		kong.Bind(env),
		kong.BindTo(ctx, (*context.Context)(nil)),
	)
}

// parse takes shunt's flags, vLLM's and SGLang's. The notes say how those were understood.
func parse(parser *kong.Kong, args []string) (command *kong.Context, notes []string, err error) {
	translated, err := dialect.Translate(parser.Model.Node, args)
	if err != nil {
		return nil, nil, err
	}
	command, err = parser.Parse(translated.Args)
	return command, translated.Notes, err
}

func run(ctx context.Context, args []string, env *environment) int {
	queue := newLogQueue(env.stderr)
	defer queue.Flush(logPatience)
	dropServiceLinks()

	var line root
	answered := false
	parser := newParser(ctx, &line, env, func() { answered = true })
	if len(args) == 0 {
		parser.Stdout = queue
		_, _ = parser.Parse([]string{"--help"}) // its error is that the command is missing
		return exitUsage
	}
	command, notes, err := parse(parser, args)
	if answered {
		return exitDone
	} else if err != nil {
		fmt.Fprintf(queue, "shunt: %v\nRun %s --help for the usage.\n", err, dialect.Command(parser.Model.Node, args).FullPath())
		return exitUsage
	}

	env.log, env.progress = line.newLog(queue), queue
	if isTerminal(env.stderr) {
		env.progress = env.stderr
	}
	queue.OnDrop(func(lines int) {
		env.log.Error("lines of this log were dropped, since they were not read", "lines", lines)
	})
	for _, note := range notes {
		env.log.Info(note)
	}

	err = execute(ctx, command, env)
	switch {
	case errors.Is(context.Cause(ctx), errNoReader):
		return exitNoReader
	case err == nil:
		return exitDone
	case ctx.Err() != nil && errors.Is(err, context.Canceled):
		fmt.Fprintln(queue, "shunt: interrupted")
	default:
		fmt.Fprintln(queue, "shunt:", err)
	}
	return exitFailed
}

func (r *root) newLog(out io.Writer) *slog.Logger {
	options := &slog.HandlerOptions{Level: r.LogLevel}
	if r.LogFormat == "json" {
		return slog.New(slog.NewJSONHandler(out, options))
	}
	return slog.New(slog.NewTextHandler(out, options))
}

func execute(ctx context.Context, command *kong.Context, env *environment) error {
	// A host without /proc has no answer. Only starting a worker needs one, and says so then.
	self, _ := os.Executable()
	env.program = &launch.Program{Path: self, Version: build(), Command: command.Selected().Path()}
	for _, flag := range command.Flags() {
		if keys, ok := command.FlagValue(flag).([]string); ok && flag.Name == "api-key" {
			env.program.Secrets = strings.FieldsFunc(strings.Join(keys, "\n"), func(r rune) bool { return r == '\n' || r == '\r' })
		}
	}
	if env.follow != nil {
		return env.follow(ctx)
	}
	return command.Run()
}

// release is the version that scripts/release.sh stamps in, and empty in any other build.
var release string

// version is the release's, or else the module's, which the go command takes from the repository's tags.
func version() string {
	if release != "" {
		return release
	}
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" {
		return info.Main.Version
	}
	return "(devel)"
}

// build tells builds apart, where they have no version of their own.
func build() string {
	if info, ok := debug.ReadBuildInfo(); ok && version() == "(devel)" {
		if i := slices.IndexFunc(info.Settings, func(s debug.BuildSetting) bool { return s.Key == "vcs.revision" }); i >= 0 {
			return info.Settings[i].Value
		}
	}
	return version()
}

// await abandons read when ctx ends, since nothing can interrupt a read of standard input. The process is then
// about to exit.
func await[T any](ctx context.Context, read func() (T, error)) (T, error) {
	var value, none T
	done := make(chan error, 1)
	go func() {
		var err error
		value, err = read()
		done <- err
	}()
	select {
	case err := <-done:
		return value, err
	case <-ctx.Done():
		return none, ctx.Err()
	}
}

func isTerminal(stream any) bool {
	f, ok := stream.(*os.File)
	return ok && term.IsTerminal(int(f.Fd()))
}
