package cuda

import (
	"cmp"
	"slices"
	"testing"

	"github.com/shunt/shunt/ops"
)

// opstest has no context that is long enough for a cluster to share its row of picks. Here each page comes many times in a
// context, so that ties cross the blocks' slices.
func TestQuickSelectFromLongRows(t *testing.T) {
	const context, pages = mostSelectedAlone + 3*ops.PageSize, 23
	b := openOrSkip(t, Options{})
	a := &ops.Arena{Backend: b}
	l := newLayer(a, load{2, 1, context})
	built, _ := lightningIndexer(l, ops.BF16)
	op, tables, positions := built.(ops.Indexer), make([]int32, l.pages()), []int32{context - 6, context / 3}
	for i := range tables {
		tables[i] = int32(i % pages)
	}
	a.Fill(op.Batch.BlockTables, ops.Bytes(tables))
	a.Fill(op.Batch.Positions, ops.Bytes(positions))
	if err := cmp.Or(a.Err, ops.Run(b, append(l.fills, op)...)); err != nil {
		t.Fatal(err)
	}
	for token, position := range positions {
		scores, scoresErr := ops.Download[uint32](b, op.Scores.At(token))
		got, err := ops.Download[int32](b, op.Picks.At(token))
		if err := cmp.Or(scoresErr, err); err != nil {
			t.Fatal(err)
		}
		want := make([]int32, position+1)
		for i := range want {
			want[i] = int32(i)
		}
		slices.SortStableFunc(want, func(x, y int32) int { return cmp.Compare(scores[y], scores[x]) })
		if want = slices.Sorted(slices.Values(want[:len(got)])); !slices.Equal(got, want) {
			t.Errorf("the picks at position %d are not the best of its scores", position)
		}
	}
}
