package nccl

import (
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/shunt/shunt/internal/dl/dltest"
)

// TestGuardChild is the process of one case of TestGuard, since a library stays mapped for good.
func TestGuardChild(t *testing.T) {
	record, isChild := os.LookupEnv("GUARD_RECORD")
	if !isChild {
		t.Skip("run by TestGuard")
	}
	builtFor = record
	c, err := loadLibrary(12, hostGuard())
	if err != nil {
		fmt.Printf("refused: %v\n", err)
	} else {
		fmt.Printf("passed: %v at %s, headers in %q\n", c.Version, c.Path, c.Headers)
	}
}

func TestGuard(t *testing.T) {
	dir := t.TempDir()
	build := func(path, source string) string {
		return dltest.Build(t, dir+"/"+path, source, "-Wl,-soname,"+path[strings.LastIndex(path, "/")+1:])
	}
	reporting := func(code, status int) string {
		return fmt.Sprintf("int ncclGetVersion(int *v) { *v = %d; return %d; }", code, status)
	}
	release := func(code int) string { return build(fmt.Sprint(code, "/lib/", libraryName), reporting(code, 0)) }
	old, equal, ancient := release(22809), release(23007), release(2804)
	dltest.Write(t, dir+"/23007/include/nccl.h", "#define NCCL_MAJOR 2\n#define NCCL_MINOR 30\n#define NCCL_PATCH 7\n")
	mute, failing := build("mute/"+libraryName, "int other;"), build("failing/"+libraryName, reporting(23007, 3))
	cuda13 := build("cuda13/"+libraryName, reporting(23007, 0)+`const char *f(void) { return "NCCL version 2.30.7+cuda13.0"; }`)
	const suppress = suppressVariable + "=1"

	for _, c := range []struct {
		name, record, library string
		env                   []string
		says                  string
	}{
		{"old", "2.30.7", old, nil, "refused: NCCL 2.28.9 (" + old + ") is older than 2.30.7, which this build was made for.\n"},
		{"remedy", "2.30.7", old, nil, "Install NCCL 2.30.7 or newer, point SHUNT_NCCL_LIBRARY at one, or set EP_SUPPRESS_NCCL_CHECK=1 to try anyway"},
		{"older by a patch", "2.30.8", equal, nil, "refused: NCCL 2.30.7"},
		{"equal", "2.30.7", equal, nil, "passed: 2.30.7 at " + equal + `, headers in "` + dir + `/23007/include"`},
		{"new", "2.30.7", release(23100), nil, "passed: 2.31.0"},
		{"old encoding", "2.30.7", ancient, nil, "refused: NCCL 2.8.4"},
		{"old encoding, equal", "2.8.4", ancient, nil, "passed: 2.8.4"},
		{"across the encodings", "2.8.4", release(20900), nil, "passed: 2.9.0"},
		{"no record", "", old, nil, "passed: 2.28.9"},
		{"damaged record", "2.30", equal, nil, "refused: this build's record"},
		{"suppressed", "2.30.7", old, []string{suppress}, "passed: 2.28.9"},
		{"not suppressed", "2.30.7", old, []string{suppressVariable + "=0"}, "refused: NCCL 2.28.9"},
		{"missing symbol", "2.30.7", mute, nil, "refused: " + mute + " does not tell its version: it has no ncclGetVersion"},
		{"failing call", "2.30.7", failing, nil, "refused: " + failing + " does not tell its version: ncclGetVersion failed with status 3"},
		{"failing call, suppressed", "2.30.7", failing, []string{suppress}, "passed"},
		{"the loader's copy", "2.30.7", "", []string{"LD_LIBRARY_PATH=" + dir + "/22809/lib", "CONDA_PREFIX=" + dir + "/23007"}, "made for.\nThis host also has " + equal},
		{"what is really mapped", "2.30.7", "", []string{"LD_PRELOAD=" + old, "LD_LIBRARY_PATH=" + dir + "/23007/lib"}, "refused: NCCL 2.28.9 (" + old},
		{"two", "", equal, []string{"LD_PRELOAD=" + old}, "refused: this process has two NCCLs: " + equal + ", which shunt opened, and " + old},
		{"two, suppressed", "", equal, []string{"LD_PRELOAD=" + old, suppress}, "passed: 2.30.7"},
		{"a plugin and shared memory", "", equal, []string{"LD_PRELOAD=" + build("libnccl-net.so", "int a;") + ":" + build("nccl-Ab12Cd", "int b;")}, "passed"},
		{"too new for the driver", "", "", []string{"LD_LIBRARY_PATH=" + dir + "/cuda13", suppress}, "(" + cuda13 + ") was built for CUDA 13, and the driver supports CUDA 12"},
	} {
		child := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^TestGuardChild$")
		child.Env = append([]string{"GUARD_RECORD=" + c.record, libraryVariable + "=" + c.library}, c.env...)
		output, err := child.CombinedOutput()
		if err != nil || !strings.Contains(string(output), c.says) || strings.Contains(string(output), "undefined symbol") {
			t.Errorf("%s: got %v and\n%s\nwant %s", c.name, err, output, c.says)
		}
	}
}
