package cuda

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"sync"
	"time"
)

// diskCache keeps cubins for the next start. Any processes and builds may share its folder. A file is a cubin and then
// its SHA-256, since the driver would run a damaged one, and its time of modification is that of its last use.
//
// The cache only saves time, so a file that cannot be read, written or removed is no error.
type diskCache struct {
	folder string // "" for no cache
	pruned sync.Once
}

const cubinLifetime = 30 * 24 * time.Hour // since the last use

// cacheFolder returns where compiled kernels are kept, or "" if the user has no cache folder.
func cacheFolder() string {
	if folder := os.Getenv("SHUNT_CACHE"); folder != "" {
		return filepath.Join(folder, "kernels")
	}
	folder, err := os.UserCacheDir()
	if err != nil {
		return ""
	}
	return filepath.Join(folder, "shunt", "kernels")
}

func cachedName(stem string, key [sha256.Size]byte) string {
	return fmt.Sprintf("%s-%x", stem, key[:16])
}

// cachedNames matches what cachedName returns. Other files in the folder are the user's.
var cachedNames = regexp.MustCompile(`-[0-9a-f]{32}$`)

func (c *diskCache) read(name string) ([]byte, bool) {
	if c.folder == "" {
		return nil, false
	}
	path := filepath.Join(c.folder, name)
	data, err := os.ReadFile(path)
	size := len(data) - sha256.Size
	if err != nil || size <= 0 {
		return nil, false
	}
	_ = os.Chtimes(path, time.Time{}, time.Now())
	sum := sha256.Sum256(data[:size])
	return data[:size], bytes.Equal(sum[:], data[size:])
}

// write also prunes the folder, the first time. A start that compiles nothing prunes nothing, so a server that has run
// for months finds its kernels when it restarts.
func (c *diskCache) write(name string, cubin []byte) {
	if c.folder == "" || os.MkdirAll(c.folder, 0o700) != nil {
		return
	}
	c.pruned.Do(c.prune)
	sum := sha256.Sum256(cubin)
	_ = os.WriteFile(filepath.Join(c.folder, name), slices.Concat(cubin, sum[:]), 0o600)
}

// prune removes the cubins that have outlived cubinLifetime. Running processes hold theirs in memory, and one that is
// starting compiles again what it misses.
func (c *diskCache) prune() {
	entries, _ := os.ReadDir(c.folder)
	for _, entry := range entries {
		info, err := entry.Info()
		if err == nil && cachedNames.MatchString(entry.Name()) && time.Since(info.ModTime()) > cubinLifetime {
			_ = os.Remove(filepath.Join(c.folder, entry.Name()))
		}
	}
}
