package cuda

import (
	"crypto/sha256"
	"os"
	"path/filepath"
	"testing"
	"time"
)

func TestCacheDropsOnlyUnusedCubins(t *testing.T) {
	const day = 24 * time.Hour
	folder, key := t.TempDir(), sha256.Sum256(nil)
	stale, used, recent := cachedName("stale", key), cachedName("used", key), cachedName("recent", key)
	earlier := diskCache{folder: folder}
	for name, age := range map[string]time.Duration{stale: 31 * day, used: 31 * day, recent: 29 * day, "mine.cu": 31 * day} {
		earlier.write(name, []byte("cubin"))
		if err := os.Chtimes(filepath.Join(folder, name), time.Time{}, time.Now().Add(-age)); err != nil {
			t.Fatal(err)
		}
	}
	check := func(when string, want map[string]bool) {
		t.Helper()
		for name, kept := range want {
			if _, err := os.Stat(filepath.Join(folder, name)); (err == nil) != kept {
				t.Errorf("%s, %s is kept: %t, want %t", when, name, err == nil, kept)
			}
		}
	}

	restarted := diskCache{folder: folder}
	if _, ok := restarted.read(used); !ok {
		t.Fatal("an old cubin was not found")
	}
	check("after a start that compiled nothing", map[string]bool{stale: true})

	upgraded, added := diskCache{folder: folder}, cachedName("added", key)
	upgraded.write(added, []byte("cubin"))
	check("after one that did", map[string]bool{stale: false, used: true, recent: true, added: true, "mine.cu": true})
}
