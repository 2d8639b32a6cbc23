package engine_test

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/shunt/shunt/engine"
	"github.com/shunt/shunt/ep/peer"
	"github.com/shunt/shunt/internal/backendtest"
	"github.com/shunt/shunt/models"
	"github.com/shunt/shunt/ops"
)

// saturating is a back end in whose FP8 cache the token at one position does not fit while a flag is set.
type saturating struct {
	ops.Backend
	position int32
	now      *atomic.Bool
}

func (s saturating) Record(list ...ops.Op) (ops.Program, error) {
	for i, op := range list {
		if count, ok := op.(ops.CountSaturated); ok {
			return s.Backend.Record(slices.Insert(slices.Clone(list), i, ops.Op(ops.Call{Do: func() { s.saturate(count) }}))...)
		}
	}
	return s.Backend.Record(list...)
}

func (s saturating) saturate(op ops.CountSaturated) {
	positions := ops.Elems[int32](op.Batch.Positions.Host)[:ops.Elems[int32](op.Batch.Tokens.Live.Host)[0]]
	for t, position := range positions {
		if slot := int(ops.Elems[int32](op.Batch.SlotMapping.Host)[t]); position == s.position && s.now.Load() {
			op.Caches[0].At(slot / ops.PageSize).At(0).At(slot % ops.PageSize).Host[0] = byte(ops.RoundFP8(1000))
		}
	}
}

func TestSaturationFailsOnlyItsOwnRequests(t *testing.T) {
	config := engine.Config{Precision: models.Precision{Cache: "fp8"}, MaxNumBatchedTokens: 48, HostCacheBytes: tierBytes}
	short, long := engine.Request{Prompt: text(1, 20), MaxTokens: 60}, engine.Request{Prompt: text(2, 120), MaxTokens: 8}
	want := generate(t, start(t, backendtest.CPU, 1, config), short, long)
	var now atomic.Bool
	e := start(t, func(t *testing.T) ops.Backend { return saturating{backendtest.CPU(t), 90, &now} }, 1, config)

	now.Store(true)
	beside := submit(t.Context(), t, e, short)
	for _, twin := range []engine.Stream{submit(t.Context(), t, e, long), submit(t.Context(), t, e, long)} {
		if got, err := join(twin); !errors.Is(err, engine.ErrSaturated) || len(got.Tokens) > 0 {
			t.Fatalf("got %d tokens and %v", len(got.Tokens), err)
		}
	}
	got, err := join(beside)
	if err != nil {
		t.Fatal(err)
	}
	now.Store(false)
	before := e.Stats().CachedTokens
	wantSame(t, append([]engine.Event{got}, generate(t, e, long)...), want)
	if cached := e.Stats().CachedTokens - before; cached != 80 {
		t.Errorf("%d tokens were cached, want the 80 before the saturated page", cached)
	}
}

// withValueScale returns a copy of the tiny model, with a v_scale in its first layer.
func withValueScale(t *testing.T, scale float32) string {
	dir := t.TempDir()
	path := filepath.Join(dir, "model.safetensors")
	if err := os.CopyFS(dir, os.DirFS(tinyModel)); err != nil {
		t.Fatal(err)
	}
	file, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	end := 8 + binary.LittleEndian.Uint64(file)
	data := file[end:]
	header := fmt.Appendf(nil, `{"model.layers.0.self_attn.v_scale": {"dtype": "F32", "shape": [], "data_offsets": [%d, %d]}, %s`,
		len(data), len(data)+4, file[9:end])
	file = slices.Concat(binary.LittleEndian.AppendUint64(nil, uint64(len(header))), header, data, ops.Bytes([]float32{scale}))
	if err := os.WriteFile(path, file, 0o600); err != nil {
		t.Fatal(err)
	}
	return dir
}

// A scale that is far too small shows that it is applied, and that workers take the precision from their leader.
func TestRanksApplyTheCheckpointsCacheScales(t *testing.T) {
	for scale, want := range map[float32]error{0.1: nil, 0x1p-20: engine.ErrSaturated} {
		local := engine.Config{Model: withValueScale(t, scale), Precision: models.Precision{Cache: "fp8"}, TensorParallelSize: 2}
		all, _ := workers(t, 2, peer.Open)
		all.model = local.Model
		remote := local
		remote.Cluster = all
		for _, e := range []*engine.Engine{start(t, backendtest.CPU, 2, local), start(t, nil, 0, remote)} {
			if _, err := join(submit(t.Context(), t, e, engine.Request{Prompt: text(1, 20), MaxTokens: 2})); !errors.Is(err, want) {
				t.Errorf("with a scale of %g: got %v, want %v", scale, err, want)
			}
		}
	}
}
