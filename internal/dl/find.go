package dl

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// Search describes a library that users install in many ways.
type Search struct {
	Variable string // the environment variable that gives its path, in place of a search; may be empty
	Name     string // as the loader knows it, such as libnccl.so.2
	// NewestCUDA, unless 0, passes over a copy that was built for a later CUDA major.
	NewestCUDA int
}

// ErrAbsent is the error of a search that found no copy at all.
var ErrAbsent = errors.New("not on the loader's path, nor in CUDA_HOME, a conda prefix or pip's nvidia/ folders")

// Open loads the first copy that the loader takes. If there is none, its error is ErrAbsent, or says what is wrong
// with each.
func (s Search) Open() (Library, error) {
	if path := os.Getenv(s.Variable); path != "" {
		l, err := s.try(path)
		if errors.Is(err, ErrAbsent) {
			err = fmt.Errorf("%s is not on the loader's path", path)
		}
		if err != nil {
			return Library{}, fmt.Errorf("%s: %w", s.Variable, err)
		}
		return l, nil
	}
	var rejected []error
	for _, path := range append([]string{s.Name}, Installed(s.Name)...) {
		l, err := s.try(path)
		if err == nil {
			return l, nil
		}
		if !errors.Is(err, ErrAbsent) {
			rejected = append(rejected, err)
		}
	}
	if rejected == nil {
		return Library{}, fmt.Errorf("%s is %w", s.Name, ErrAbsent)
	}
	return Library{}, errors.Join(rejected...)
}

// try judges a file before it is mapped, since no library is ever closed. What the loader finds by name can be
// judged only afterwards, by the caller.
func (s Search) try(path string) (Library, error) {
	if major := CUDAMajor(path); s.NewestCUDA != 0 && major > s.NewestCUDA {
		return Library{}, fmt.Errorf("%s was built for CUDA %d, and the driver supports CUDA %d at most", path, major, s.NewestCUDA)
	}
	return Load(path)
}

// Load is Open with the loader's errors in plain words. A bare name that is not on the loader's path gives ErrAbsent.
func Load(path string) (Library, error) {
	if info, err := os.Stat(path); strings.Contains(path, "/") && err != nil {
		return Library{}, fmt.Errorf("%s: %w", path, errors.Unwrap(err))
	} else if err == nil && info.IsDir() {
		return Library{}, fmt.Errorf("%s is a folder, not a library", path)
	}
	l, err := Open(path)
	if err == nil {
		return l, nil
	}
	file, cause, _ := strings.Cut(err.Error(), ": ")
	missing := strings.Contains(cause, "No such file")
	switch symbol, undefined := strings.CutPrefix(cause, "undefined symbol: "); {
	case undefined:
		return l, fmt.Errorf("%s needs %s, which the libraries that it depends on lack: they come from different installations", file, symbol)
	case missing && file == path:
		return l, ErrAbsent
	case missing:
		return l, fmt.Errorf("%s needs %s, which is not on the loader's path", path, file)
	}
	return l, err
}

// systemRoots are searched after the roots that the environment names.
var systemRoots = []string{"/usr/local/cuda", "/usr/local/cuda-*", "/opt/cuda", "/opt/conda", "/usr/local", "/usr"}

// Installed returns the copies of a library in the places where the toolkit, conda, pip and NVIDIA's system packages
// put them. What the environment names comes first.
func Installed(name string) (paths []string) {
	var patterns []string
	under := func(root string) {
		for _, folder := range []string{"lib64", "lib", "lib*/python3*/*-packages/nvidia/*/lib", "lib/*-linux-gnu/nvshmem/*", "lib64/nvshmem/*"} {
			patterns = append(patterns, filepath.Join(root, folder))
		}
	}
	for _, variable := range []string{"CUDA_HOME", "CONDA_PREFIX", "VIRTUAL_ENV"} {
		under(literal(os.Getenv(variable)))
	}
	for _, folder := range filepath.SplitList(os.Getenv("PYTHONPATH")) {
		patterns = append(patterns, filepath.Join(literal(folder), "nvidia/*/lib"))
	}
	// A Python that was never activated is still known by its place on PATH.
	for _, bin := range filepath.SplitList(os.Getenv("PATH")) {
		patterns = append(patterns, filepath.Join(literal(bin), "../lib*/python3*/*-packages/nvidia/*/lib"))
	}
	under(filepath.Join(literal(os.Getenv("HOME")), ".local"))
	for _, root := range systemRoots {
		under(root)
	}

	seen := map[string]bool{}
	for _, pattern := range patterns {
		if !filepath.IsAbs(pattern) { // code is never loaded from wherever the user happens to be
			continue
		}
		found, _ := filepath.Glob(filepath.Join(pattern, name)) // the patterns are well formed
		for _, path := range slices.Backward(found) {           // higher versions first
			if file, err := filepath.EvalSymlinks(path); err == nil && !seen[file] {
				seen[file], paths = true, append(paths, path)
			}
		}
	}
	return paths
}

// literal returns a pattern that matches only the given path.
var literal = strings.NewReplacer(`\`, `\\`, `*`, `\*`, `?`, `\?`, `[`, `\[`).Replace
