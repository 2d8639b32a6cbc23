package weights

import (
	"encoding/binary"
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

const lfsPointer = "version https://git-lfs.github.com/spec/v1\noid sha256:5af571cb\nsize 269060552\n"

// frame makes a file of a header and data, whatever they hold.
func frame(header string, data []byte) []byte {
	return append(append(binary.LittleEndian.AppendUint64(nil, uint64(len(header))), header...), data...)
}

// encode makes a valid file.
func encode(t testing.TB, tensors ...Tensor) []byte {
	header := map[string]any{"__metadata__": map[string]string{"format": "pt"}}
	var data []byte
	for _, x := range tensors {
		header[x.Name] = map[string]any{
			"dtype": x.DType, "shape": append([]int{}, x.Shape...), "data_offsets": []int{len(data), len(data) + len(x.Data)},
		}
		data = append(data, x.Data...)
	}
	text, err := json.Marshal(header)
	must(t, err)
	return frame(string(text), data)
}

func vector(name string, data ...byte) Tensor {
	return Tensor{Name: name, DType: U8, Shape: []int{len(data)}, Data: data}
}

type folder map[string][]byte

func (f folder) write(t *testing.T) string {
	dir := t.TempDir()
	for name, data := range f {
		must(t, os.WriteFile(filepath.Join(dir, name), data, 0o644))
	}
	return dir
}

func open(t *testing.T, path string) *Checkpoint {
	t.Helper()
	c, err := Open(path)
	must(t, err)
	t.Cleanup(func() { must(t, c.Close()) })
	return c
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, err error, wants ...string) {
	t.Helper()
	for _, want := range wants {
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
}
