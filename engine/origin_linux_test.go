package engine

import (
	"crypto/sha256"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

// A copy of this test's binary replaces its own file, as an upgrade does, and then hashes its program.
func TestProgramIsHashedAsItRuns(t *testing.T) {
	const variable = "SHUNT_TEST_UPGRADE"
	check := func(err error) {
		if t.Helper(); err != nil {
			t.Fatal(err)
		}
	}
	if upgrade := os.Getenv(variable); upgrade != "" {
		check(os.Rename(upgrade, os.Args[0]))
		sum, err := hashProgram()
		check(err)
		fmt.Printf("%x\n", sum)
		return
	}
	build, err := os.ReadFile("/proc/self/exe")
	check(err)
	path := filepath.Join(t.TempDir(), "shunt")
	check(os.WriteFile(path, build, 0o700))
	check(os.WriteFile(path+".new", []byte("the next build"), 0o600))
	program := exec.CommandContext(t.Context(), path, "-test.run=^"+t.Name()+"$")
	program.Env = append(os.Environ(), variable+"="+path+".new")
	if out, err := program.CombinedOutput(); err != nil || !strings.Contains(string(out), fmt.Sprintf("%x", sha256.Sum256(build))) {
		t.Errorf("the hash is not that of the running build (%v):\n%s", err, out)
	}
}
