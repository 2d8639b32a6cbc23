package dl_test

import (
	"crypto/rand"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/shunt/shunt/internal/dl"
	"github.com/shunt/shunt/internal/dl/dltest"
)

const sought = "libsought.so.1"

func TestInstalledOrder(t *testing.T) {
	root := filepath.Join(t.TempDir(), "my [own] files")
	for variable, folder := range map[string]string{
		"CUDA_HOME": "toolkit", "CONDA_PREFIX": "conda", "VIRTUAL_ENV": "venv", "PYTHONPATH": "target", "PATH": "python/bin", "HOME": "home",
	} {
		t.Setenv(variable, filepath.Join(root, folder))
	}
	var want []string
	for _, folder := range []string{
		"toolkit/lib64", "conda/lib", "conda/lib/python3.12/site-packages/nvidia/nccl/lib",
		"venv/lib/python3.12/site-packages/nvidia/cu13/lib", "target/nvidia/nccl/lib",
		"python/lib/python3.11/dist-packages/nvidia/nvshmem/lib", "home/.local/lib/python3.12/site-packages/nvidia/nccl/lib",
	} {
		want = append(want, dltest.Write(t, filepath.Join(root, folder, sought), ""))
	}
	if err := os.Symlink("lib64", filepath.Join(root, "toolkit/lib")); err != nil {
		t.Fatal(err)
	}
	if got := dl.Installed(sought); !slices.Equal(got, want) {
		t.Errorf("got\n%s\nwant\n%s", strings.Join(got, "\n"), strings.Join(want, "\n"))
	}
}

func TestTheWorkingFolderIsNotSearched(t *testing.T) {
	t.Chdir(t.TempDir())
	dltest.Write(t, "lib/"+sought, "")
	t.Setenv("CUDA_HOME", "")
	t.Setenv("CONDA_PREFIX", ".")
	if got := dl.Installed(sought); got != nil {
		t.Errorf("found %v", got)
	}
}

func TestSearch(t *testing.T) {
	toolkit, conda, venv := t.TempDir(), t.TempDir(), t.TempDir()
	build := func(path, cuda string) string {
		return dltest.Build(t, path, `const char *f(void) { return "1.2.3+cuda`+cuda+`"; }`)
	}
	newer := build(filepath.Join(conda, "lib", sought), "13.0")
	older := build(filepath.Join(venv, "lib", sought+".2.3"), "12.9")
	if err := os.Symlink(older, filepath.Join(venv, "lib", sought)); err != nil {
		t.Fatal(err)
	}
	broken := dltest.Write(t, filepath.Join(toolkit, "lib", sought), "half a download")

	search := dl.Search{Variable: "SOUGHT", Name: sought}
	if _, err := search.Open(); !errors.Is(err, dl.ErrAbsent) {
		t.Errorf("with no copy, got %v", err)
	}
	t.Setenv("CUDA_HOME", toolkit)
	t.Setenv("CONDA_PREFIX", conda)
	t.Setenv("VIRTUAL_ENV", venv)
	expect := func(want string) {
		t.Helper()
		var api struct {
			F dl.Func `c:"f"`
		}
		l, err := search.Open()
		dltest.Expect(t, err)
		dltest.Expect(t, l.Bind(&api))
		if got := l.PathOf(api.F); got != want {
			t.Errorf("mapped %s, want %s", got, want)
		}
	}
	expect(newer)
	search.NewestCUDA = 12
	expect(older)
	search.NewestCUDA = 11
	_, err := search.Open()
	dltest.Expect(t, err, broken, newer+" was built for CUDA 13", "built for CUDA 12")

	search.NewestCUDA = 0
	t.Setenv("SOUGHT", older)
	expect(older)
	for path, says := range map[string]string{venv: "is a folder", venv + "/absent": "no such file", "absent.so": "not on the loader's path"} {
		t.Setenv("SOUGHT", path)
		_, err := search.Open()
		dltest.Expect(t, err, "SOUGHT: "+path, says)
	}
}

func TestLoadExplainsTheLoader(t *testing.T) {
	dir := t.TempDir()
	g := "g" + rand.Text() // a shared symbol stays for the life of the process, and so for the test's next run
	caller := "int " + g + "(void); int f(void) { return " + g + "(); }"
	lacking := dltest.Build(t, dir+"/lacking.so", caller)
	_, err := dl.Load(lacking)
	if dltest.Expect(t, err, lacking+" needs "+g+","); strings.Contains(err.Error(), "undefined symbol") {
		t.Error(err)
	}
	provider := dltest.Build(t, dir+"/provider.so", "int "+g+"(void) { return 1; }", "-Wl,-soname,lib"+g+".so.1")
	_, err = dl.Load(dltest.Build(t, dir+"/dependent.so", caller, provider))
	dltest.Expect(t, err, "dependent.so needs lib"+g+".so.1")

	l, err := dl.Load(provider)
	if dltest.Expect(t, err); !l.Share() {
		t.Fatal("the symbols were not shared")
	}
	_, err = dl.Load(lacking)
	dltest.Expect(t, err)
}

func TestFindHeaders(t *testing.T) {
	for _, c := range []struct{ library, include string }{
		{"lib", "include"}, {"lib/x86_64-linux-gnu", "include"}, {"lib/x86_64-linux-gnu/nvshmem/12", "include/nvshmem_12"},
	} {
		root := t.TempDir()
		dltest.Write(t, filepath.Join(root, c.include, "v.h"), "#define A 2\r\n#define B\t30\r\n#define C 7 // patch\r\n")
		for v, want := range map[dl.Version]string{{2, 30, 7}: filepath.Join(root, c.include), {2, 30, 6}: ""} {
			if got := dl.FindHeaders(filepath.Join(root, c.library, sought), v, "v.h", [3]string{"A", "B", "C"}); got != want {
				t.Errorf("%v in %s: got %q, want %q", v, c.library, got, want)
			}
		}
	}
}
