package cli

import (
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"os/exec"
	"reflect"
	"runtime/debug"
	"slices"
	"strings"
	"time"

	"github.com/shunt/shunt/internal/cluster"
)

// node is this host's part of a cluster.
type node struct {
	cluster.Config
	onCPU bool
}

// leastPatience keeps a short --ep-timeout from taking a busy host for a lost one.
const leastPatience = time.Second

// newNode describes the workers for a model's folder. The function gives the facts that are the command's own.
func (f *rankFlags) newNode(model string, facts func(model string) (map[string]string, error), log *slog.Logger) (*node, error) {
	count := max(f.nodes.Count, 1)
	slots, err := f.Devices.deal((int(f.EPSize)+count-1-f.nodes.Rank)/count, log)
	if err != nil {
		return nil, err
	}
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	n := &node{onCPU: slots[0].onCPU(), Config: cluster.Config{
		Ranks: len(slots), Patience: max(f.EPTimeout, leastPatience), Nodes: f.nodes, Token: os.Getenv(cluster.TokenVariable), Log: log,
		Output: func(rank int, line string) { passOn(log, rank, line) },
		Command: func(i int) *exec.Cmd {
			text, _ := json.Marshal(job{model, slots[i]}) // it is plain data
			cmd := exec.Command(self, os.Args[1:]...)
			cmd.Env = slices.DeleteFunc(os.Environ(), func(v string) bool { return strings.HasPrefix(v, cluster.TokenVariable+"=") })
			cmd.Env = append(cmd.Env, jobVariable+"="+string(text))
			return cmd
		},
	}}
	if count == 1 {
		return n, nil
	}
	if n.Facts, err = facts(model); err != nil {
		return nil, err
	}
	maps.Copy(n.Facts, flagFacts(map[string]any{
		"shunt's version": build(), "the command": f.command, "the device": map[bool]string{true: "cpu", false: "cuda"}[n.onCPU],
		"--deterministic": f.Devices.Deterministic, "--portable-kernels": f.Devices.PortableKernels,
		"--ep-size": f.EPSize, "--ep-transport": f.EPTransport, "--ep-domain-size": f.EPDomainSize, "--ep-timeout": f.EPTimeout,
	}))
	return n, nil
}

// flagFacts leaves out the flags that are not set.
func flagFacts(values map[string]any) map[string]string {
	facts := map[string]string{}
	for name, value := range values {
		if !reflect.ValueOf(value).IsZero() {
			facts[name] = fmt.Sprint(value)
		}
	}
	return facts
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

// passOn writes a worker's log record as it is. Any other line, such as a library's or a panic's, becomes one at any log level.
func passOn(log *slog.Logger, rank int, line string) {
	if strings.HasPrefix(line, "time=") || strings.HasPrefix(line, `{"time":`) {
		fmt.Fprintln(os.Stderr, line)
	} else if line != "" {
		record := slog.NewRecord(time.Now(), slog.LevelWarn, line, 0)
		record.Add("rank", rank)
		_ = log.Handler().Handle(context.Background(), record) // there is nowhere else to say it
	}
}
