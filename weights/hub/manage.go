package hub

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"text/tabwriter"
)

// Revision is one snapshot of a model in the cache.
type Revision struct {
	Model  string   `json:"model"`
	Commit string   `json:"commit"`
	Refs   []string `json:"refs"` // the branches and tags that point to it
	// Bytes counts all of its files, though revisions share those that are the same.
	Bytes int64 `json:"bytes"`
	// Complete says that it has a config and all its safetensors, or all parts of a GGUF file, whether or not shunt serves that kind of model.
	Complete bool   `json:"complete"`
	Folder   string `json:"folder"`
}

// Contents are the revisions in a cache, by model.
type Contents struct {
	Cache     string     `json:"cache"`
	Revisions []Revision `json:"revisions"`
}

// List returns the models in the cache, whichever program put them there. It uses no network.
func List() (Contents, error) {
	s, err := readSettings()
	if err != nil {
		return Contents{}, err
	}
	entries, err := os.ReadDir(s.cache)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return Contents{}, err
	}
	all := Contents{Cache: s.cache, Revisions: []Revision{}}
	for _, e := range entries {
		folder, isModel := strings.CutPrefix(e.Name(), "models--")
		if name := strings.ReplaceAll(folder, "--", "/"); isModel && validName(name) {
			all.Revisions = append(all.Revisions, cache{root: s.cache, name: name}.revisions()...)
		}
	}
	return all, nil
}

// shortCommit is how many of a commit's digits are shown.
const shortCommit = 12

// Print writes a table.
func (c Contents) Print(out io.Writer) error {
	if len(c.Revisions) == 0 {
		_, err := fmt.Fprintf(out, "%s holds no model.\n", c.Cache)
		return err
	}
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "MODEL\tCOMMIT\tREFS\tSIZE\tWEIGHTS")
	for _, r := range c.Revisions {
		weights := "missing"
		if r.Complete {
			weights = "complete"
		}
		fmt.Fprintf(table, "%s\t%s\t%s\t%s\t%s\n", r.Model, r.Commit[:shortCommit], strings.Join(r.Refs, ","), formatSize(r.Bytes), weights)
	}
	return table.Flush()
}

func (c cache) revisions() (all []Revision) {
	refs := filesUnder(c.path("refs"))
	snapshots, _ := os.ReadDir(c.path("snapshots"))
	for _, snapshot := range snapshots {
		commit := snapshot.Name()
		if !sha1Pattern.MatchString(commit) {
			continue
		}
		r := Revision{Model: c.name, Commit: commit, Refs: []string{}, Complete: c.judge(commit, false) != incomplete, Folder: c.snapshot(commit)}
		r.Complete = r.Complete || c.holdsGGUF(commit)
		for _, ref := range refs {
			if checkRevision(ref) == nil && c.resolve(ref) == commit {
				r.Refs = append(r.Refs, ref)
			}
		}
		for _, name := range filesUnder(r.Folder) {
			r.Bytes += max(0, sizeOf(filepath.Join(r.Folder, name)))
		}
		all = append(all, r)
	}
	return all
}

// filesUnder returns the relative paths of the files and links in a tree, as far as it can be read.
func filesUnder(dir string) (names []string) {
	_ = fs.WalkDir(os.DirFS(dir), ".", func(name string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			names = append(names, name)
		}
		return nil
	})
	return names
}

// Removal is what Remove has done.
type Removal struct {
	Model string
	// Commit is empty if the whole model has gone.
	Commit string
	// Freed is the bytes deleted. Linked is those of files elsewhere that it only had links to, which stay.
	Freed, Linked int64
}

// String describes the removal in a line.
func (r Removal) String() string {
	what := r.Model
	if r.Commit != "" {
		what += " at " + r.Commit[:shortCommit]
	}
	text := fmt.Sprintf("Removed %s, which freed %s.", what, formatSize(r.Freed))
	if r.Linked > 0 {
		text += fmt.Sprintf(" It had links to another %s outside its folder; `hf cache prune` frees the shared blobs that nothing uses.", formatSize(r.Linked))
	}
	return text
}

// Remove deletes a model from the cache or, unless revision is empty, one of its snapshots with the blobs that no other
// uses. The revision may be the start of a commit. Nothing outside the model's folder in the cache is touched.
func Remove(name, revision string) (Removal, error) {
	if !validName(name) {
		return Removal{}, fmt.Errorf("%q is not a name on the hub, which has the form owner/model", name)
	}
	s, err := readSettings()
	if err != nil {
		return Removal{}, err
	}
	c := cache{root: s.cache, name: name}
	switch info, err := os.Lstat(c.path()); {
	case errors.Is(err, fs.ErrNotExist):
		return Removal{}, fmt.Errorf("%s does not hold %s", c.root, name)
	case err != nil:
		return Removal{}, err
	case !info.IsDir():
		return Removal{}, fmt.Errorf("%s is a link or a file, and shunt deletes only what lies in the cache", c.path())
	case c.downloading():
		return Removal{}, fmt.Errorf("another process is downloading %s; stop that first", name)
	}

	removal := Removal{Model: name}
	own, linked := c.usage()
	if revision == "" {
		err = os.RemoveAll(c.path())
	} else {
		removal.Commit, err = c.removeRevision(revision)
	}
	ownNow, linkedNow := c.usage()
	removal.Freed, removal.Linked = own-ownNow, linked-linkedNow
	return removal, err
}

// usage returns the bytes in the model's folder, and those of its blobs that are links, as into huggingface_hub's store of
// the blobs that models share.
func (c cache) usage() (own, linked int64) {
	for _, name := range filesUnder(c.path()) {
		if info, err := os.Lstat(c.path(name)); err == nil && info.Mode().IsRegular() {
			own += info.Size()
		} else if filepath.Dir(name) == "blobs" {
			linked += max(0, sizeOf(c.path(name)))
		}
	}
	return own, linked
}

func (c cache) removeRevision(revision string) (commit string, err error) {
	const leastDigits = 7
	all := c.revisions()
	named := slices.DeleteFunc(slices.Clone(all), func(r Revision) bool { return !slices.Contains(r.Refs, revision) })
	if len(named) == 0 && len(revision) >= leastDigits {
		named = slices.DeleteFunc(slices.Clone(all), func(r Revision) bool { return !strings.HasPrefix(r.Commit, revision) })
	}
	if len(named) != 1 {
		return "", fmt.Errorf("%q names %d of the cached revisions of %s, and must name one", revision, len(named), c.name)
	}
	doomed := named[0]
	if len(all) == 1 {
		return doomed.Commit, os.RemoveAll(c.path())
	}

	// The refs go first, so that an interrupted removal leaves no branch that points to half a snapshot.
	var paths []string
	for _, ref := range doomed.Refs {
		paths = append(paths, filepath.Join("refs", ref))
	}
	paths = append(paths, "trees/"+doomed.Commit+".json", ".no_exist/"+doomed.Commit, "headers/"+doomed.Commit, "snapshots/"+doomed.Commit)
	var kept []string
	for _, r := range all {
		if r.Commit != doomed.Commit {
			kept = append(kept, c.blobsOf(r)...)
		}
	}
	paths = append(paths, slices.DeleteFunc(c.blobsOf(doomed), func(blob string) bool { return slices.Contains(kept, blob) })...)

	root, err := os.OpenRoot(c.path()) // which follows no link out of the folder
	if err != nil {
		return "", err
	}
	defer root.Close()
	for _, path := range paths {
		if err := root.RemoveAll(path); err != nil {
			return "", err
		}
	}
	return doomed.Commit, nil
}

// blobsOf returns the blobs that a snapshot links to, as paths within the model's folder.
func (c cache) blobsOf(r Revision) (blobs []string) {
	for _, name := range filesUnder(r.Folder) {
		target, _ := os.Readlink(filepath.Join(r.Folder, name))
		if hash := filepath.Base(target); sha1Pattern.MatchString(hash) || sha256Pattern.MatchString(hash) {
			blobs = append(blobs, filepath.Join("blobs", hash))
		}
	}
	return blobs
}
