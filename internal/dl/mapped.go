package dl

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

type mapping struct {
	start, end uintptr
	path       string
}

func mappings() (all []mapping) {
	maps, _ := os.ReadFile("/proc/self/maps") // without /proc nothing is known to be mapped
	for line := range strings.Lines(string(maps)) {
		var m mapping
		if _, err := fmt.Sscanf(line, "%x-%x", &m.start, &m.end); err == nil && strings.Contains(line, " /") {
			m.path = strings.TrimSuffix(line[strings.Index(line, " /")+1:], "\n")
			m.path = strings.TrimSuffix(m.path, " (deleted)")
			all = append(all, m)
		}
	}
	return all
}

// Mapped returns the paths of the files in this process's memory whose names match.
func Mapped(name *regexp.Regexp) (paths []string) {
	for _, m := range mappings() {
		if name.MatchString(filepath.Base(m.path)) && !slices.Contains(paths, m.path) {
			paths = append(paths, m.path)
		}
	}
	return paths
}

// PathOf returns the file in which one of the library's functions lies, or failing that the name it was opened by.
func (l Library) PathOf(f Func) string {
	for _, m := range mappings() {
		if m.start <= f.addr && f.addr < m.end {
			return m.path
		}
	}
	return l.Name
}
