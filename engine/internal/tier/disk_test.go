package tier

import (
	"bytes"
	"context"
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/shunt/shunt/engine/internal/kvcache"
	"github.com/shunt/shunt/ops"
)

// rig is a disk below a cache whose swaps copy nothing. Package engine tests what the files hold.
type rig struct {
	*Disk
	drive *Drive
	cache *kvcache.Cache
	woken chan struct{}
	log   bytes.Buffer
}

func newRig(t *testing.T) *rig {
	r, layout := &rig{woken: make(chan struct{}, 9)}, kvcache.Layout{{Entries: 2, Parts: []int64{100}}}
	memory, err := NewMemory(200, false)
	if err != nil {
		t.Fatal(err)
	}
	folder, err := OpenFolder(t.TempDir())
	if err != nil {
		t.Fatal(err)
	}
	tiers := kvcache.NewTiers(layout)
	r.cache = kvcache.New([]kvcache.Spec{{}}, kvcache.Capacity{Pages: 1, Sequences: 1}, tiers)
	r.drive, err = NewDrive(folder, DriveConfig{Memory: memory, Host: layout, Disk: layout.Sized(1 << 20), Log: slog.New(slog.NewTextHandler(&r.log, nil))})
	if err != nil {
		t.Fatal(err)
	}
	tiers.AddDisk(r.drive.Disk, make([][]kvcache.Stored, 1))
	r.Disk = &Disk{Tiers: tiers, Drivers: []Driver{driver{r.drive}}, Patience: time.Millisecond, Wake: func() { r.woken <- struct{}{} }}
	t.Cleanup(func() {
		r.Close()
		_, _ = folder.Close(), memory.Close() // a test may have closed a file
	})
	return r
}

type driver struct{ *Drive }

func (d driver) Read(moves []kvcache.DiskMove, within time.Duration) []kvcache.Outcome {
	ctx, cancel := context.WithTimeout(context.Background(), within)
	defer cancel()
	return d.Drive.Read(ctx, moves)
}

func (d driver) Write(moves []kvcache.DiskMove) []kvcache.Outcome {
	return d.Drive.Write(context.Background(), moves)
}

func page(token int32) []int32 { return slices.Repeat([]int32{token}, ops.PageSize) }

// store computes a page, and returns when its write has ended.
func (r *rig) store(token int32) {
	s := &kvcache.Seq{}
	r.cache.Admit(s, &kvcache.Prefix{}, ops.PageSize)
	r.cache.Publish(s, page(token))
	r.cache.Free(s, ops.PageSize)
	r.cache.Swaps()
	r.cache.Swapped(true)
	r.await()
}

func (r *rig) await() {
	r.Begin()
	<-r.woken
	r.Collect()
}

func TestWritesThatFailCostOnlyTheirEntries(t *testing.T) {
	r := newRig(t)
	r.store(0)
	r.drive.shelves[0].data.Close()
	r.store(1)
	r.store(2)
	if host, disk := r.Tiers.Usage(0); host != 2 || disk != 1 || r.Tiers.Filling() || strings.Count(r.log.String(), "WARN") != 1 {
		t.Errorf("host memory has %d entries and the disk %d, after the log %s", host, disk, &r.log)
	}
}

func TestErasingLeavesNoBytes(t *testing.T) {
	for name, punch := range map[string]func(*os.File, int64, int64) error{
		"with holes": punchHole, "without": func(*os.File, int64, int64) error { return errors.ErrUnsupported },
	} {
		s := newRig(t).drive.shelves[0]
		s.punchHole = punch
		for entry, tenant := range []string{"a", "b", "a"} {
			if err := s.write(int32(entry), kvcache.Key{Owner: kvcache.OwnerOf(tenant)}, []byte(strings.Repeat(tenant, 100))); err != nil {
				t.Fatal(err)
			}
		}
		err := s.erase(func(r record) bool { return r.Key.Owner == kvcache.OwnerOf("a") })
		if left, _ := os.ReadFile(s.data.Name()); err != nil || string(bytes.Trim(left, "\x00")) != strings.Repeat("b", 100) {
			t.Errorf("%s: the file holds %q (%v)", name, left, err)
		}
	}
}

func TestNobodyWaitsLongForADiskThatHangs(t *testing.T) {
	r, hang := newRig(t), make(chan struct{})
	for token := range int32(3) {
		r.store(token)
	}
	recall := func(s *kvcache.Seq) bool { return r.cache.Recall(s, s.Keys(page(0)), &kvcache.Prefix{}) }
	r.reads.Add(func() { <-hang })
	first := &kvcache.Seq{}
	if !recall(first) || !first.Recalling() {
		t.Error("the page is not recalled")
	}
	r.await()
	if first.Recalling() || recall(&kvcache.Seq{}) {
		t.Error("a sequence waits for a disk that hangs")
	}
	close(hang)
	r.await()
	if !recall(&kvcache.Seq{}) {
		t.Error("the disk is not used again once it answers")
	}
}

func TestFolderFollowsNoLink(t *testing.T) {
	dir := t.TempDir()
	target := filepath.Join(dir, "notes")
	if err := os.Symlink(target, filepath.Join(dir, "kv-pages.data")); err != nil {
		t.Fatal(err)
	}
	if _, err := OpenFolder(dir); err == nil || !strings.Contains(err.Error(), "kv-pages.data") {
		t.Errorf("got %v", err)
	} else if _, err := os.Stat(target); err == nil {
		t.Error("the link's target was made")
	}
}

func TestHandleOpensOnlyItsOwnMemory(t *testing.T) {
	own, err := NewMemory(4096, true)
	if err != nil {
		t.Skip(err)
	}
	defer own.Close()
	other, err := own.Handle.Open()
	if err != nil {
		t.Fatal(err)
	}
	defer other.Close()
	if own.bytes[9] = 7; other.bytes[9] != 7 {
		t.Error("the memory is not shared")
	}
	own.Handle.Name += "on another node"
	if _, err := own.Handle.Open(); err == nil {
		t.Error("another file was taken for it")
	}
}
