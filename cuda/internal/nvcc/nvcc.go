// Package nvcc runs the toolkit's compiler, for kernels that include headers which NVRTC cannot compile.
package nvcc

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
)

// Variable names the environment variable that gives the compiler's path, in place of a search.
const Variable = "SHUNT_NVCC"

// Compiler is one installed nvcc.
type Compiler struct {
	Path, Version string
}

var release = regexp.MustCompile(`V((\d+)\.\d+\.\d+)`)

// Find returns the first compiler of no newer CUDA major than the given one.
func Find(ctx context.Context, newestMajor int) (Compiler, error) {
	if path := os.Getenv(Variable); path != "" {
		c, err := open(ctx, path, newestMajor)
		if err != nil {
			return Compiler{}, fmt.Errorf("%s: %w", Variable, err)
		}
		return c, nil
	}
	rejected := ""
	for _, path := range []string{under("CUDA_HOME"), under("CONDA_PREFIX"), "nvcc", "/usr/local/cuda/bin/nvcc", "/opt/cuda/bin/nvcc"} {
		path, err := exec.LookPath(path)
		if err != nil {
			continue
		}
		c, err := open(ctx, path, newestMajor)
		if err == nil {
			return c, nil
		}
		rejected += err.Error() + ".\n"
	}
	return Compiler{}, fmt.Errorf("found no nvcc, which compiles the kernels that send between nodes.\n%s"+
		"Install it with `conda install -c conda-forge cuda-nvcc cuda-version=%d`, or point %s at one", rejected, newestMajor, Variable)
}

func under(variable string) string {
	if root := os.Getenv(variable); filepath.IsAbs(root) {
		return filepath.Join(root, "bin", "nvcc")
	}
	return ""
}

func open(ctx context.Context, path string, newestMajor int) (Compiler, error) {
	out, err := exec.CommandContext(ctx, path, "--version").Output()
	if err != nil {
		return Compiler{}, fmt.Errorf("running %s: %w", path, err)
	}
	found := release.FindStringSubmatch(string(out))
	if found == nil {
		return Compiler{}, fmt.Errorf("%s does not tell its version as nvcc does", path)
	}
	if major, _ := strconv.Atoi(found[2]); major > newestMajor {
		return Compiler{}, fmt.Errorf("%s is nvcc %s, and the driver supports CUDA %d at most", path, found[1], newestMajor)
	}
	path, err = filepath.Abs(path)
	return Compiler{path, found[1]}, err
}

// Compile returns the cubin of a source, which may include the headers by their keys, and those in a folder. If
// archive names a static library, the source is linked with its device code.
func (c Compiler) Compile(ctx context.Context, source string, headers map[string]string, folder, archive, architecture string) ([]byte, error) {
	scratch, err := os.MkdirTemp("", "shunt-nvcc-")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(scratch)
	err = os.WriteFile(filepath.Join(scratch, "module.cu"), []byte(source), 0o600)
	for name, text := range headers {
		err = errors.Join(err, os.WriteFile(filepath.Join(scratch, name), []byte(text), 0o600))
	}
	if err != nil {
		return nil, err
	}
	compile := []string{"--std=c++17", "--expt-relaxed-constexpr", "--include-path=" + folder, "module.cu"}
	steps := [][]string{append(compile, "--output-file=module.cubin")}
	if archive != "" {
		steps = [][]string{
			append(compile, "--relocatable-device-code=true", "--output-file=part.cubin"),
			{"--device-link", "part.cubin", archive, "--output-file=module.cubin"},
		}
	}
	for _, step := range steps {
		run := exec.CommandContext(ctx, c.Path, append(step, "--cubin", "--gpu-architecture="+architecture)...)
		run.Dir = scratch
		if out, err := run.CombinedOutput(); err != nil {
			return nil, fmt.Errorf("%s: %w:\n%s", c.Path, err, out)
		}
	}
	return os.ReadFile(filepath.Join(scratch, "module.cubin"))
}
