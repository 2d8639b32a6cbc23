package hub

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/shunt/shunt/internal/modeldir"
)

// withTwoRevisions caches commitA as main, and commitB, which has another config, as refs/pr/1.
func withTwoRevisions(t *testing.T) *mock {
	m := newMock(t)
	m.mustFetch(Options{})
	m.commit, m.files[modeldir.ConfigName] = commitB, []byte(`{"model_type": "qwen3"}`)
	m.mustFetch(Options{Revision: "refs/pr/1"})
	return m
}

func TestRevisions(t *testing.T) {
	m := withTwoRevisions(t)
	_ = m.mustFail(Options{Revision: "v9"}, "no such branch, tag or commit")
	m.forget()
	for revision, commit := range map[string]string{"": commitA, "main": commitA, commitA: commitA, "refs/pr/1": commitB, commitB: commitB} {
		if dir, err := m.fetch(Options{Revision: revision}); dir != m.path("snapshots", commit) || err != nil {
			t.Errorf("%q gives %s (%v), want %s", revision, dir, err, commit)
		}
	}
	for _, revision := range []string{"..", "../../x", "/x", ".", "a\nb", "a/"} {
		_ = m.mustFail(Options{Revision: revision}, "not the name of a branch")
	}
	_, err := Fetch(t.Context(), m.home, Options{Revision: "v1"})
	wantError(t, err, "is a folder", "v1")
	if n := len(m.seen()); n > 0 {
		t.Errorf("%d requests", n)
	}

	m.mustFetch(Options{Refresh: true})
	if ref, _ := os.ReadFile(m.path("refs", "main")); string(ref) != commitB {
		t.Errorf("after a refresh, main is %q", ref)
	}
	m.wantRanges()
}

// hf download --revision writes a ref for a tag, none for a commit, and in neither case refs/main.
func TestRevisionThatPythonCachedWorksOffline(t *testing.T) {
	m := newMock(t)
	t.Setenv("HF_HUB_OFFLINE", "1")
	write(t, m.path("refs", "v1.0"), []byte(commitA))
	for _, name := range []string{modeldir.ConfigName, modeldir.WeightsName} {
		write(t, m.path("snapshots", commitA, name), m.files[name])
		write(t, m.path("snapshots", commitB, name), m.files[name])
	}
	m.mustFetch(Options{Revision: "v1.0"}, modeldir.ConfigName, modeldir.WeightsName)
	m.mustFetch(Options{Revision: commitB, Refresh: true}, modeldir.ConfigName, modeldir.WeightsName)
	_ = m.mustFail(Options{}, "revision main", "v1.0, "+commitA+", "+commitB)
}

func TestList(t *testing.T) {
	m := withTwoRevisions(t)
	write(t, filepath.Join(m.home, "hub", "datasets--acme--words", "snapshots", commitA, "a"), nil)
	write(t, filepath.Join(m.home, "hub", "models--planned", "snapshots", commitA, modeldir.ConfigName), []byte("{}"))
	contents, err := List()
	must(t, err)
	var out strings.Builder
	must(t, contents.Print(&out))
	const want = `MODEL      COMMIT        REFS       SIZE      WEIGHTS
acme/tiny  aaaaaaaaaaaa  main       100.0 KB  complete
acme/tiny  bbbbbbbbbbbb  refs/pr/1  100.0 KB  complete
planned    aaaaaaaaaaaa             2.0 b     missing
`
	if out.String() != want {
		t.Errorf("got\n%swant\n%s", &out, want)
	}
}

func TestRemoveOneRevision(t *testing.T) {
	for _, revision := range []string{"main", commitA, commitA[:shortCommit]} {
		m := withTwoRevisions(t)
		write(t, m.path("headers", commitA, "m.gguf"), []byte("GGUF"))
		write(t, m.path("headers", commitB, "m.gguf"), []byte("GGUF"))
		removal, err := Remove(modelName, revision)
		if headers := namesIn(m.path("headers")); !slices.Equal(headers, []string{commitB}) {
			t.Errorf("the headers of %q are left", headers)
		}
		if err != nil || removal.Commit != commitA || removal.Freed <= 0 || removal.Freed > 10_000 {
			t.Errorf("%s: got %+v and %v", revision, removal, err)
		}
		if blobs, refs := namesIn(m.path("blobs")), filesUnder(m.path("refs")); len(blobs) != 4 || !slices.Equal(refs, []string{"refs/pr/1"}) {
			t.Errorf("the blobs %q and the refs %q are left", blobs, refs)
		}
		t.Setenv("HF_HUB_OFFLINE", "1")
		m.mustFetch(Options{Revision: "refs/pr/1"})
		_ = m.mustFail(Options{Revision: commitA}, "HF_HUB_OFFLINE")
	}
}

func TestRemoveTouchesNothingElse(t *testing.T) {
	m := withTwoRevisions(t)
	hub, outside := filepath.Join(m.home, "hub"), filepath.Join(m.home, "outside")
	for _, path := range []string{outside, filepath.Join(hub, "models--acme--tiny2"), filepath.Join(hub, "blobs", "aa")} {
		write(t, filepath.Join(path, commitB), []byte("precious"))
	}
	must(t, os.Symlink(outside, filepath.Join(hub, "models--acme--linked")))
	must(t, os.Symlink(outside, m.path("snapshots", commitA, "folder")))
	must(t, os.Symlink(filepath.Join(outside, commitB), m.path("snapshots", commitA, "file")))
	must(t, os.Symlink(filepath.Join(hub, "blobs", "aa", commitB), m.path("blobs", commitA)))
	before := filesUnder(m.home)

	for _, c := range [][3]string{
		{"", "", "not a name"}, {"..", "", "not a name"}, {outside, "", "not a name"}, {"acme/*", "", "not a name"},
		{"acme", "", "does not hold"}, {"acme/linked", "", "is a link"},
		{modelName, "a", "names 0"}, {modelName, "../refs/main", "names 0"},
	} {
		_, err := Remove(c[0], c[1])
		wantError(t, err, c[2])
	}
	lock, err := tryLock(filepath.Join(hub, ".locks", "models--acme--tiny", filepath.Base(m.blob(modeldir.WeightsName))+".lock"))
	must(t, err)
	_, err = Remove(modelName, "")
	wantError(t, err, "is downloading")
	must(t, lock.Close())
	if after := filesUnder(m.home); !slices.Equal(after, before) {
		t.Fatalf("refusals changed the files from %q to %q", before, after)
	}

	_, err = Remove(modelName, "main")
	must(t, err)
	removal, err := Remove(modelName, "")
	if err != nil || removal.Freed < 100_000 || removal.Linked != int64(len("precious")) {
		t.Errorf("got %+v and %v", removal, err)
	}
	want := slices.DeleteFunc(before, func(name string) bool { return strings.HasPrefix(name, "hub/models--acme--tiny/") })
	if after := filesUnder(m.home); !slices.Equal(after, want) {
		t.Errorf("the files are %q, want %q", after, want)
	}
}
