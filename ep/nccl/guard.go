package nccl

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"

	"github.com/shunt/shunt/internal/dl"
)

// builtFor is the version of the NCCL headers that a release was built for, and empty in a build from source:
//
//	go build -ldflags "-X github.com/shunt/shunt/ep/nccl.builtFor=2.30.7" ./cmd/shunt
var builtFor string

const suppressVariable = "EP_SUPPRESS_NCCL_CHECK"

// guard refuses an NCCL that would otherwise fail later, as a missing symbol or a kernel that misreads its structs.
type guard struct {
	builtFor   string
	suppressed bool
}

func hostGuard() guard {
	suppressed, _ := strconv.ParseBool(os.Getenv(suppressVariable)) // anything else leaves the guard on
	return guard{builtFor, suppressed}
}

func (g guard) unlessSuppressed(refusal error) error {
	if g.suppressed {
		return nil
	}
	return fmt.Errorf("%w, or set %s=1 to try anyway", refusal, suppressVariable)
}

// libraryFile matches NCCL itself, and neither its plugins (libnccl-net.so) nor its shared memory (nccl-XXXXXX).
// Python wheels that bundle it add a hash to the name.
var libraryFile = regexp.MustCompile(`^libnccl(-[0-9a-f]{8})?\.so(\.\d+)*$`)

func (g guard) check(c dl.Copy) error {
	if g.suppressed {
		return nil
	}
	if g.builtFor != "" {
		least, err := dl.ParseVersion(g.builtFor)
		if err != nil {
			return g.unlessSuppressed(fmt.Errorf("this build's record of its NCCL is damaged: %w.\nBuild it again", err))
		}
		if c.Version.Before(least) {
			return g.unlessSuppressed(fmt.Errorf("NCCL %v (%s) is older than %v, which this build was made for.\n%sInstall NCCL %[3]v or newer, point %[5]s at one",
				c.Version, c.Path, least, otherCopies(c.Path), libraryVariable))
		}
	}
	return g.checkAlone(c)
}

func (g guard) checkAlone(c dl.Copy) error {
	for _, other := range dl.Mapped(libraryFile) {
		if other != c.Path {
			return g.unlessSuppressed(fmt.Errorf("this process has two NCCLs: %s, which shunt opened, and %s.\nTake the second out of LD_PRELOAD, point %s at it",
				c.Path, other, libraryVariable))
		}
	}
	return nil
}

// otherCopies names the files that the search did not reach. Asking their versions would map a second NCCL.
func otherCopies(mapped string) string {
	var others []string
	for _, path := range dl.Installed(libraryName) {
		if file, _ := filepath.EvalSymlinks(path); file != mapped {
			others = append(others, path)
		}
	}
	if others == nil {
		return ""
	}
	return "This host also has " + strings.Join(others, " and ") + ".\n"
}
