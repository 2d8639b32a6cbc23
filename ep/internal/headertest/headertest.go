// Package headertest holds a transport's Go structs and kernels to a library's real headers, with no GPU.
package headertest

import (
	"fmt"
	"os"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/shunt/shunt/cuda"
	"github.com/shunt/shunt/internal/dl"
)

// Library skips the test unless a variable names the library.
func Library(t *testing.T, variable string, load func() (dl.Copy, error)) dl.Copy {
	t.Helper()
	if os.Getenv(variable) == "" {
		t.Skipf("%s names no library; this test also needs its headers, nvcc and NVRTC", variable)
	}
	library, err := load()
	if err != nil {
		t.Fatal(err)
	} else if library.Headers == "" {
		t.Fatalf("no headers lie beside %s", library.Path)
	}
	return library
}

// Compile builds a source for Hopper, checks that it has its kernels, and has the compiler check that some C++
// expressions have their values.
func Compile(t *testing.T, s cuda.Source, values map[string]uintptr) {
	t.Helper()
	t.Setenv("SHUNT_CACHE", t.TempDir())
	text := fmt.Appendf(nil, "#include %q\n", s.Name+".cu")
	for expression, value := range values {
		text = fmt.Appendf(text, "static_assert((%s) == %d, %[1]q);\n", expression, value)
	}
	s.Name, s.Files = "checked", append(s.Files, fstest.MapFS{"kernels/checked.cu": {Data: text}})
	cubin, err := s.Compile(t.Context(), 90, 13)
	if err != nil {
		t.Fatal(err)
	}
	for _, name := range s.Kernels {
		if !strings.Contains(string(cubin), ".text."+name+"\x00") {
			t.Errorf("the cubin has no kernel %s", name)
		}
	}
}
