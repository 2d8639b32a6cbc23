package tier

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/shunt/shunt/models"
)

// Folder is the files of the tier on disk, which one process has at a time.
type Folder struct {
	Resets *Resets // used only on the leader's node

	shelves map[models.CacheKind]*shelf
	files   []*os.File
}

// OpenFolder makes the folder and its files, if it has to. It changes none that exist.
func OpenFolder(path string) (*Folder, error) {
	f := &Folder{shelves: map[models.CacheKind]*shelf{}}
	if err := f.open(path); err != nil {
		return nil, errors.Join(err, f.Close())
	}
	return f, nil
}

func (f *Folder) open(path string) (err error) {
	if err := os.MkdirAll(path, 0o700); err != nil {
		return err
	}
	for kind, name := range [...]string{models.Paged: "kv-pages", models.Window: "kv-windows", models.State: "kv-snapshots"} {
		s := &shelf{punchHole: punchHole}
		if s.index, err = f.openPrivate(filepath.Join(path, name+".index")); err != nil {
			return err
		}
		if s.data, err = f.openPrivate(filepath.Join(path, name+".data")); err != nil {
			return err
		}
		f.shelves[models.CacheKind(kind)] = s
	}
	if err := unix.Flock(int(f.files[0].Fd()), unix.LOCK_EX|unix.LOCK_NB); errors.Is(err, unix.EWOULDBLOCK) {
		return fmt.Errorf("another process uses %s; give each server a folder of its own", path)
	} else if err != nil {
		return fmt.Errorf("%s cannot be locked, so use a local disk: %w", path, err)
	}
	resets, err := f.openPrivate(filepath.Join(path, "kv-resets"))
	if err == nil {
		f.Resets, err = readResets(resets)
	}
	return err
}

// openPrivate refuses a file that another user could read or could have filled, since a KV cache gives its prompts away.
func (f *Folder) openPrivate(path string) (*os.File, error) {
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE|unix.O_NOFOLLOW, 0o600)
	if err != nil {
		return nil, err
	}
	f.files = append(f.files, file)
	info, err := file.Stat()
	if err != nil {
		return nil, err
	}
	if stat, ok := info.Sys().(*syscall.Stat_t); !ok || !info.Mode().IsRegular() || int(stat.Uid) != os.Geteuid() {
		return nil, fmt.Errorf("%s is not a plain file of this user; remove it, or use another folder", path)
	}
	return file, file.Chmod(0o600)
}

// Close lets another process have the folder. It does nothing for a nil Folder.
func (f *Folder) Close() (err error) {
	if f == nil {
		return nil
	}
	for _, file := range f.files {
		err = errors.Join(err, file.Close())
	}
	return err
}
