// Package dltest builds small shared libraries for tests.
package dltest

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/shunt/shunt/internal/dl"
)

// Build compiles C into a library at path, and returns that. It skips the test where none can be built or opened.
func Build(t *testing.T, path, source string, flags ...string) string {
	t.Helper()
	if _, err := dl.Open("libc.so.6"); err != nil {
		t.Skip(err)
	}
	if _, err := exec.LookPath("cc"); err != nil {
		t.Skip(err)
	}
	Write(t, path, "")
	cc := exec.Command("cc", append([]string{"-shared", "-fPIC", "-o", path, "-x", "c", "-", "-x", "none"}, flags...)...)
	cc.Stdin = strings.NewReader(source)
	if output, err := cc.CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, output)
	}
	return path
}

// Write makes a file and the folders above it, and returns its path.
func Write(t *testing.T, path, text string) string {
	t.Helper()
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		t.Fatal(err)
	}
	if err := os.WriteFile(path, []byte(text), 0o644); err != nil {
		t.Fatal(err)
	}
	return path
}

// Expect fails the test unless err says all of the texts, or is nil if there are none.
func Expect(t *testing.T, err error, texts ...string) {
	t.Helper()
	if (err == nil) != (len(texts) == 0) {
		t.Fatalf("got the error %v, want %q", err, texts)
	}
	for _, text := range texts {
		if !strings.Contains(err.Error(), text) {
			t.Errorf("the error lacks %q:\n%v", text, err)
		}
	}
}
