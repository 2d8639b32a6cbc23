package ops

import (
	"os"
	"slices"
	"testing"
)

// TestBlocksDecodeAsGGMLDoes holds each type to the gguf package, by the files of scripts/gguf_fixtures.py.
func TestBlocksDecodeAsGGMLDoes(t *testing.T) {
	const weights = 512
	for _, kind := range BlockTypes() {
		file, err := os.ReadFile("testdata/blocks/" + kind.String() + ".bin")
		if err != nil {
			t.Fatal(err)
		}
		blocks, want := file[:kind.Size(weights)], Elems[float32](slices.Clone(file[kind.Size(weights):]))
		for _, cut := range [][2]int{{0, weights}, {40, 248}, {256, 8}, {504, 8}} {
			b := Blocks{Runs: [4]BlockRun{{BlockQ80, 1}, {kind, 1}}, FirstColumn: cut[0], Columns: cut[1]}
			_, offset, _ := b.Find(1)
			from, to := kind.Span(cut[0], cut[1])
			got := b.row(append(make([]byte, offset), blocks[from:to]...), 1)
			if !slices.Equal(got, want[cut[0]:][:cut[1]]) {
				t.Errorf("%v: %d weights from %d on are %v, want %v", kind, cut[1], cut[0], got, want[cut[0]:][:cut[1]])
			}
		}
	}
}
