package launch

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
)

// serveAsHub publishes some files of a folder under every name, and counts the requests for all but the config.
func serveAsHub(t *testing.T, dir string, files ...string) *atomic.Int32 {
	t.Helper()
	var listing []string
	for _, name := range files {
		data, err := os.ReadFile(filepath.Join(dir, name))
		if err != nil {
			t.Fatal(err)
		}
		listing = append(listing, fmt.Sprintf(`{"type": "file", "path": %q, "size": %d, "lfs": {"oid": "%x"}}`, name, len(data), sha256.Sum256(data)))
	}
	downloads := new(atomic.Int32)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch name := path.Base(r.URL.Path); {
		case strings.Contains(r.URL.Path, "/revision/"):
			fmt.Fprintf(w, `{"sha": "%040d"}`, 1)
		case strings.Contains(r.URL.Path, "/tree/"):
			fmt.Fprintf(w, "[%s]", strings.Join(listing, ","))
		case name != "config.json":
			downloads.Add(1)
			fallthrough
		default:
			http.ServeFile(w, r, filepath.Join(dir, name))
		}
	}))
	t.Cleanup(server.Close)
	for name, value := range map[string]string{"HF_ENDPOINT": server.URL, "HF_HOME": t.TempDir(), "HF_HUB_CACHE": t.TempDir(), "HF_HUB_OFFLINE": ""} {
		t.Setenv(name, value)
	}
	return downloads
}

func TestDraftModelIsFetchedOnlyIfItFits(t *testing.T) {
	const fixtures = "../../models/testdata/drafts/"
	downloads, o := serveAsHub(t, fixtures+"eagle3", "config.json", "model.safetensors"), Options{Device: Device{Kind: CPU}, DraftModel: "someone/eagle3"}
	if _, err := Start(t.Context(), tinyModel, o); err == nil || !strings.Contains(err.Error(), "made for another model") || downloads.Load() != 0 {
		t.Errorf("got %v, after %d downloads of weights", err, downloads.Load())
	}
	e, err := Start(t.Context(), fixtures+"qwen3_5_moe", o)
	if err != nil {
		t.Fatal(err)
	}
	if err := e.Close(); err != nil || downloads.Load() == 0 {
		t.Errorf("got %v, after %d downloads of weights", err, downloads.Load())
	}
}

func TestDraftModelOnTheHubIsRefusedForItsMaskEmbedding(t *testing.T) {
	const fixtures, mask = "../../models/testdata/drafts/", "mask_embedding.pt"
	dir := t.TempDir()
	if err := errors.Join(os.CopyFS(dir, os.DirFS(fixtures+"dflash")), os.WriteFile(filepath.Join(dir, mask), []byte("PK"), 0o600)); err != nil {
		t.Fatal(err)
	}
	downloads := serveAsHub(t, dir, "config.json", "model.safetensors", mask)
	_, err := Start(t.Context(), fixtures+"qwen3_5_moe", Options{Device: Device{Kind: CPU}, DraftModel: "someone/dflash"})
	if err == nil || !strings.Contains(err.Error(), mask) || downloads.Load() != 1 {
		t.Errorf("got %v, after %d downloads besides the config", err, downloads.Load())
	}
}
