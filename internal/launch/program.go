package launch

import (
	"os"
	"os/exec"
	"slices"
	"strings"

	"github.com/shunt/shunt/internal/cluster"
)

// Program is the running binary, which can be started again as a helper. Its main function must call WorkerProgram.Run if IsWorker.
type Program struct {
	Path string
	// Version and Command must be the same on all nodes.
	Version, Command string
	// Secrets are the texts, such as API keys, that no child process may be given.
	Secrets []string
}

// Child returns a command that runs the program with one more variable, as NAME=value. It gets none of this process's
// arguments, and none of its secrets. The role is only for those who list processes.
func (p *Program) Child(role, variable string) *exec.Cmd {
	cmd := exec.Command(p.image(), role)
	cmd.Args[0] = p.Path
	cmd.Env = append(slices.DeleteFunc(os.Environ(), p.isSecret), variable)
	return cmd
}

// image returns a path to the code that this process runs, even once an upgrade has replaced or removed its file. It
// prefers Path, which gives a child its name in the lists of processes.
func (p *Program) image() string {
	const self = "/proc/self/exe"
	running, err := os.Stat(self)
	if err != nil {
		return p.Path
	}
	if onDisk, err := os.Stat(p.Path); err == nil && os.SameFile(running, onDisk) {
		return p.Path
	}
	return self
}

// secretVariables hold credentials that only the parent uses.
var secretVariables = []string{cluster.TokenVariable, "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "OTEL_EXPORTER_OTLP_HEADERS", "OTEL_EXPORTER_OTLP_TRACES_HEADERS"}

// leastTellingSecret is the length from which a secret is looked for in any variable. A shorter one, such as "1", may be
// there by chance, and counts only under a name that says so.
const leastTellingSecret = 8

func (p *Program) isSecret(variable string) bool {
	name, value, _ := strings.Cut(variable, "=")
	if slices.Contains(secretVariables, name) || strings.HasSuffix(name, "API_KEY") {
		return true
	}
	return !isSetting(name) && slices.ContainsFunc(p.Secrets, func(secret string) bool {
		if len(secret) < leastTellingSecret {
			return value == secret && strings.Contains(name, "KEY")
		}
		return strings.Contains(value, secret)
	})
}

// isSetting reports whether a worker may need a variable, which then stays even if a key is a word of its value.
func isSetting(name string) bool {
	return name == "HOME" || strings.HasSuffix(name, "PATH") || slices.ContainsFunc([]string{"SHUNT_", "CUDA_", "NCCL_", "NVSHMEM_"}, func(prefix string) bool {
		return strings.HasPrefix(name, prefix)
	})
}
