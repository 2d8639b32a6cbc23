package models

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/shunt/shunt/internal/backendtest"
	"github.com/shunt/shunt/models/internal/arch"
	"github.com/shunt/shunt/ops"
)

// drafts is the folder of testdata that scripts/tiny_mtp.py and tiny_draft_models.py write. Extended counts the rows of their
// logits that come of Extend, and draftTarget is the model of the draft models.
const drafts, extended, draftTarget = "drafts", 3, "testdata/drafts/qwen3_5_moe"

func draftFixtures() (names []string) {
	for _, entry := range must(os.ReadDir(filepath.Join("testdata", drafts))) {
		names = append(names, entry.Name())
	}
	return names
}

func openWithDrafter(name string) (m *Model, dir string) {
	dir = filepath.Join("testdata", drafts, name)
	drafter := ""
	if strings.HasPrefix(name, "eagle3") || strings.HasPrefix(name, "dflash") {
		drafter, dir = dir, draftTarget
	}
	return must(must(Open(dir, Precision{})).WithDrafter(drafter)), dir
}

// loadDrafter applies any mistake to a copy of the drafter's description.
func loadDrafter(t *testing.T, name string, mistake func(arch.Drafter) arch.Drafter, backends ...ops.Backend) *fixture {
	t.Helper()
	m, dir := openWithDrafter(name)
	if a := *m.arch; mistake != nil {
		a.Drafter = mistake(a.Drafter)
		m = build(&a, m.formats, wholeModel)
	}
	return loadModel(t, m, filepath.Join(drafts, name), dir, backends)
}

// follow runs the model over tokens start to end-1, and then its drafter. It returns the drafter's logits, unless cacheOnly.
func (f *fixture) follow(start, end int, cacheOnly bool) []float32 {
	return f.runOnAll(end-start, func(r loaded) []ops.Op {
		step, all := f.step(r, start, end)
		next, _ := f.step(r, start+1, end+1)
		list := must(r.shard.Forward(step))
		if start%2 == 1 { // a step need not score anything
			head, _ := r.shard.Logits(step.Batch.Tokens, all)
			list = append(list, head...)
		}
		step.Tokens = next.Tokens
		if list = append(list, must(r.shard.Follow(step, cacheOnly))...); cacheOnly {
			return list
		}
		head, _ := r.shard.DraftLogits(step.Batch.Tokens, all)
		return append(list, head...)
	})
}

// extend returns the drafter's logits at a position, from its own state in a row of the last pass.
func (f *fixture) extend(position, row int) []float32 {
	return f.runOnAll(1, func(r loaded) []ops.Op {
		step, first := f.step(r, position, position+1)
		next, _ := f.step(r, position+1, position+2)
		step.Tokens = next.Tokens
		keep, _ := r.shard.DraftLogits(step.Batch.Tokens, must(ops.Upload(r.backend, ops.I32, []int32{int32(row)}, 1)))
		head, _ := r.shard.DraftLogits(step.Batch.Tokens, first)
		return slices.Concat(keep, must(r.shard.Extend(step)), head)
	})
}

// draftBlock returns the logits of a block that starts with the token at a position.
func (f *fixture) draftBlock(position int) []float32 {
	d := f.shard.model.Draft
	return f.runOnAll(d.Block, func(r loaded) []ops.Op {
		step, all := f.step(r, position, position+d.Block)
		must(0, r.backend.Write(step.Tokens.Slice(1, d.Block), ops.Bytes(slices.Repeat([]int32{d.Mask}, d.Block-1))))
		head, _ := r.shard.DraftLogits(step.Batch.Tokens, all)
		return append(must(r.shard.Extend(step)), head...)
	})
}

// draftErrorRatio is errorRatio for the drafter. It first fills only its caches, then takes a decode and a chunk, and then goes on alone.
// A drafter of blocks drafts two, and the context then overwrites the first.
func (f *fixture) draftErrorRatio() float64 {
	const cached = 5
	followed := len(f.tokens) - 1 - extended
	f.follow(0, cached, true)
	if f.shard.model.Draft.Block > 0 {
		const firstBlock = 14
		f.follow(cached, cached+1, true)
		f.follow(cached+1, firstBlock, true)
		got := f.draftBlock(firstBlock)
		f.follow(firstBlock, followed, true)
		return f.ratioOf(append(got, f.draftBlock(followed)...), f.logits)
	}
	got := slices.Concat(f.follow(cached, cached+1, false), f.follow(cached+1, followed, false), f.extend(followed, followed-cached-2))
	for i := 1; i < extended; i++ {
		got = append(got, f.extend(followed+i, 0)...)
	}
	return f.ratioOf(got, f.logits[cached*f.shard.model.Vocab:])
}

// TestDrafters holds each drafter to its oracle's logits, alone and in attention groups.
func TestDrafters(t *testing.T) {
	check := func(t *testing.T, open backendtest.Open, mostRanks int) {
		for _, name := range draftFixtures() {
			m, _ := openWithDrafter(name)
			for ranks := 1; ranks <= min(m.MostRanks(), mostRanks); ranks++ {
				t.Run(fmt.Sprint(ranks, "/", name), func(t *testing.T) {
					var backends []ops.Backend
					for range ranks {
						backends = append(backends, open(t))
					}
					ratio := loadDrafter(t, name, nil, backends...).draftErrorRatio()
					if t.Logf("the error is %.2f times that of the oracle in BF16", ratio); !(ratio <= bound) {
						t.Fail()
					}
				})
			}
		}
	}
	t.Run("reference", func(t *testing.T) { check(t, openReference, 1) })
	backendtest.Each(t, false, func(t *testing.T, open backendtest.Open) { check(t, open, 3) })
}

func TestDraftLayersRoundALargeHead(t *testing.T) {
	for shape, want := range map[string]bool{"../scripts/shapes/qwen3.5-35b-a3b": true, draftTarget: false} {
		m := must(must(Open(shape, Precision{})).WithDrafter(""))
		if got := m.drafter.head.packing.Format == ops.QuantInt8; got != want || m.head.packing.Format != ops.Unquantized {
			t.Errorf("%s: the drafter's head is %v, and the model's %v", shape, m.drafter.head.packing.Format, m.head.packing.Format)
		}
	}

	rounding := mistakeIn(func(d *arch.MTP) { d.RoundsHead = true })
	backendtest.Each(t, false, func(t *testing.T, open backendtest.Open) {
		for _, name := range []string{"qwen3_5_moe", "deepseek_v4-fp4"} {
			for _, backends := range [][]ops.Backend{{open(t)}, {open(t), open(t)}} {
				f := loadDrafter(t, name, rounding, backends...)
				ratio := f.draftErrorRatio()
				t.Logf("%s: the error is %.2f times that of the oracle in BF16", name, ratio)
				if !(ratio <= bound) || f.shard.model.drafter.head.packing.Format != ops.QuantInt8 {
					t.Fail()
				}
			}
		}
	})
}

// mistakeIn returns a mistake in one kind of drafter.
func mistakeIn[D arch.Drafter](change func(*D)) func(arch.Drafter) arch.Drafter {
	return func(description arch.Drafter) arch.Drafter {
		d := description.(D)
		change(&d)
		return d
	}
}

func attentionMistake(layer int, change func(*arch.Attention)) func(arch.Drafter) arch.Drafter {
	return mistakeIn(func(d *arch.DFlash) {
		a := d.Layers[layer][0].Block.(arch.Attention)
		change(&a)
		d.Layers[layer][0].Block = a
	})
}

func TestDraftersShowMistakes(t *testing.T) {
	swappedNorms := mistakeIn(func(d *arch.MTP) { d.EmbeddingNorm, d.HiddenNorm = d.HiddenNorm, d.EmbeddingNorm })
	otherState := mistakeIn(func(d *arch.MTP) { d.FeedsRawState = !d.FeedsRawState })
	swappedProjections := mistakeIn(func(d *arch.MTP) { d.Projection, d.HiddenProjection = d.HiddenProjection, d.Projection })
	for _, c := range []struct {
		name, mistake string
		change        func(arch.Drafter) arch.Drafter
	}{
		{"deepseek_v3", "swapped norms", swappedNorms},
		{"qwen3_5_moe", "swapped norms", swappedNorms},
		{"deepseek_v4-fp4", "swapped norms", swappedNorms},
		{"deepseek_v3", "the state before its norm", otherState},
		{"qwen3_5_moe", "the state before its norm", otherState},
		{"minimax_m3_vl", "the state after its norm", otherState},
		{"deepseek_v4-fp4", "swapped projections", swappedProjections},
		{"qwen4_exp_text", "swapped projections", swappedProjections},
		{"nemotron_h", "another final norm", mistakeIn(func(d *arch.MTP) { d.FinalNorm = "1.norm" })},
		{"eagle3", "the layers' inputs", mistakeIn(func(d *arch.EAGLE3) { d.Taps = []int{0, 1, 0} })},
		{"eagle3", "a normalised residual", mistakeIn(func(d *arch.EAGLE3) { d.NormedResidual = true })},
		{"eagle3", "the state after its norm", mistakeIn(func(d *arch.EAGLE3) { d.FeedsNormedState = true })},
		{"eagle3-speculators", "the state before its norm", mistakeIn(func(d *arch.EAGLE3) { d.FeedsNormedState = false })},
		{"eagle3-speculators", "a raw residual", mistakeIn(func(d *arch.EAGLE3) { d.NormedResidual = false })},
		{"eagle3-speculators", "the target's embedding", mistakeIn(func(d *arch.EAGLE3) { d.OwnEmbedding = false })},
		{"dflash", "the layers' inputs", mistakeIn(func(d *arch.DFlash) { d.Taps = []int{0, 1} })},
		{"dflash", "another mask", mistakeIn(func(d *arch.DFlash) { d.Mask++ })},
		{"dflash", "a causal block", attentionMistake(1, func(a *arch.Attention) { a.Bidirectional = false })},
		{"dflash", "a window that is not causal", attentionMistake(0, func(a *arch.Attention) { a.Bidirectional = true })},
		{"dflash", "a wider window", attentionMistake(0, func(a *arch.Attention) { a.Window++ })},
		{"dflash-speculators", "a causal block", attentionMistake(0, func(a *arch.Attention) { a.Bidirectional = false })},
	} {
		if ratio := loadDrafter(t, c.name, c.change, backendtest.CPU(t)).draftErrorRatio(); ratio <= 2*bound {
			t.Errorf("%s: the check passes with %s, at %.2f", c.name, c.mistake, ratio)
		}
	}
	for _, name := range draftFixtures() {
		f := loadDrafter(t, name, nil, backendtest.CPU(t))
		for expert := range f.shard.model.Experts * f.shard.model.Draft.SparseLayers {
			f.without(expert, func() {
				if ratio := f.draftErrorRatio(); ratio <= bound {
					t.Errorf("%s: the check passes without expert %d of the draft layer, at %.2f", name, expert, ratio)
				}
			})
		}
	}
}

// TestDrafterLeavesTheModelAlone compares bits, with the checkpoint's weights and with random ones.
func TestDrafterLeavesTheModelAlone(t *testing.T) {
	for _, name := range draftFixtures() {
		with := loadDrafter(t, name, nil, backendtest.CPU(t))
		_, dir := openWithDrafter(name)
		without := loadModel(t, must(Open(dir, Precision{})), filepath.Join(drafts, name), dir, []ops.Backend{backendtest.CPU(t)})
		for _, weights := range []string{"its", "random"} {
			with.follow(0, 7, with.shard.model.Draft.Block > 0)
			without.run(0, 7)
			if !slices.Equal(with.run(7, 20), without.run(7, 20)) {
				t.Errorf("%s with %s weights: the drafter changes the model's logits", name, weights)
			}
			must(0, errors.Join(with.shard.Randomize(t.Context(), with.backend), without.shard.Randomize(t.Context(), without.backend)))
		}
	}
}

func TestAbsentDraftLayers(t *testing.T) {
	if _, err := must(Open("testdata/qwen3_moe", Precision{})).WithDrafter(""); !errors.Is(err, ErrNoDraftLayers) {
		t.Errorf("a family without draft layers gives %v", err)
	}
	_, err := must(must(Open("testdata/qwen3_next", Precision{})).WithDrafter("")).OpenCheckpoint("testdata/qwen3_next")
	if !errors.Is(err, ErrNoDraftLayers) || !strings.Contains(err.Error(), "mtp.fc.weight") {
		t.Errorf("a checkpoint that was saved without its draft layer gives %v", err)
	}
}

// draftModelWith returns a folder with a fixture's weights, and its config changed.
func draftModelWith(t *testing.T, name string, changes object) string {
	t.Helper()
	dir := edited(t, filepath.Join(drafts, name), changes)
	must(0, os.Symlink(must(filepath.Abs(filepath.Join("testdata", drafts, name, "model.safetensors"))), filepath.Join(dir, "model.safetensors")))
	return dir
}

func TestDraftModelsThatDoNotFitAreRefused(t *testing.T) {
	for _, c := range []struct {
		name    string
		changes object
		want    string
	}{
		{"eagle3", object{"vocab_size": 128256}, "vocab_size is 128256, and this qwen3_5_moe model has 67"},
		{"eagle3", object{"hidden_size": 64}, "hidden_size) is 64, and this qwen3_5_moe model has 32"},
		{"eagle3", object{"hidden_size": 64, "target_hidden_size": 32}, "only the target's own, 32"},
		{"eagle3", object{"eagle_config": nil}, "reads its target after [2 1 -1] layers"},
		{"eagle3", object{"eagle_aux_hidden_state_layer_ids": []int{0, 1}}, "fc.weight has shape [32 96]"},
		{"eagle3", object{"draft_vocab_size": 68}, "draft_vocab_size is 68"},
		{"eagle3", object{"architectures": []string{"Eagle3DeepseekV2ForCausalLM"}}, "EAGLE-3 and DFlash"},
		{"eagle3", object{"architectures": []string{"LlamaForCausalLM"}, "draft_vocab_size": nil}, "describes a LlamaForCausalLM model"},
		{"eagle3", object{"use_parallel_residual": true}, "use_parallel_residual is set"},
		{"eagle3-speculators", object{"fc_norm": false}, "does not use the checkpoint's tensor fc_norm.0.weight"},
		{"eagle3-speculators", object{"speculators_model_type": "dspark"}, "describes a dspark speculator"},
		{"dflash", object{"num_target_layers": 36}, "num_target_layers is 36"},
		{"dflash", object{"dflash_config": object{"target_layer_ids": []int{0, 1}}}, "mask_token_id is missing"},
		{"dflash", object{"block_size": 1}, "block_size is 1"},
		{"dflash-speculators", object{"sample_from_anchor": true}, "sample_from_anchor"},
	} {
		m, err := must(Open(draftTarget, Precision{})).WithDrafter(draftModelWith(t, c.name, c.changes))
		if err == nil {
			_, err = m.OpenCheckpoint(draftTarget)
		}
		if err == nil || !strings.Contains(err.Error(), c.want) || !strings.Contains(err.Error(), "the draft model") {
			t.Errorf("%s with %v gives %v, want %q", c.name, c.changes, err, c.want)
		}
	}
	for _, d2t := range [][]int64{{1, 0}, {-1, 0}, {0, 4}} {
		if _, err := spreadColumns(d2t, 5); err == nil {
			t.Errorf("a d2t of %v is accepted for 5 tokens", d2t)
		}
	}
}

// TestDefaultTaps has the depths that vLLM gives EAGLE-3 and that DFlash's authors' build_target_layer_ids gives, for 48 layers.
func TestDefaultTaps(t *testing.T) {
	target := must(Open("../scripts/shapes/qwen3-30b-a3b", Precision{}))
	taps := func(name string, changes object) arch.Drafter {
		changes["vocab_size"], changes["hidden_size"] = target.Vocab, target.Hidden
		return must(target.WithDrafter(draftModelWith(t, name, changes))).arch.Drafter
	}
	if got := taps("eagle3", object{"eagle_config": nil}).(arch.EAGLE3).Taps; !slices.Equal(got, []int{2, 24, 45}) {
		t.Errorf("EAGLE-3 reads after %v layers", got)
	}
	fiveLayers := object{"num_hidden_layers": 5, "layer_types": nil, "num_target_layers": 48, "dflash_config": object{"mask_token_id": 0}}
	if got := taps("dflash", fiveLayers).(arch.DFlash).Taps; !slices.Equal(got, []int{2, 13, 24, 35, 46}) {
		t.Errorf("DFlash reads after %v layers", got)
	}
}

// TestDraftLayersExpertsMove loses one and moves it back, in a checkpoint whose other experts have another format.
func TestDraftLayersExpertsMove(t *testing.T) {
	const name, layer, expert = "qwen3_next", 1, 2
	f := loadDrafter(t, name, nil, backendtest.CPU(t))
	m, a := f.shard.model, &ops.Arena{Backend: f.backend}
	if own, drafts := m.moes[0].down.weight.packing.Format, m.moes[layer].down.weight.packing.Format; own != ops.QuantFP8 || drafts != ops.Unquantized {
		t.Fatalf("the model's experts are %v, and the draft layer's %v", own, drafts)
	}
	staging, checkpoint := f.shard.NewStaging(a), must(m.OpenCheckpoint(filepath.Join("testdata", drafts, name)))
	defer checkpoint.Close()
	f.without(expert, func() {
		must(0, errors.Join(a.Err, staging.Prepare(f.backend), staging.Load(f.backend, checkpoint, layer, expert, expert), staging.Put(f.backend, layer, expert)))
		if ratio := f.draftErrorRatio(); !(ratio <= bound) {
			t.Errorf("the error is %.2f times that of the oracle in BF16", ratio)
		}
	})
}

// A drafter fills its cache in every step, so that must cost little whatever the context.
func TestFillingTheDraftersCacheReadsNoContext(t *testing.T) {
	for _, name := range draftFixtures() {
		f := loadDrafter(t, name, nil, backendtest.CPU(t))
		f.runOnAll(1, func(r loaded) []ops.Op {
			step, _ := f.step(r, 0, 1)
			reads := false // in the last layer, whose output no other needs
			for _, op := range must(r.shard.Follow(step, true)) {
				switch op := op.(type) {
				case ops.Attention:
					reads = op.Window != 1
				case ops.MLA:
					reads = reads || op.Queries.Present()
				case ops.SparseAttention, ops.Indexer:
					reads = true
				}
			}
			if reads {
				t.Errorf("%s attends", name)
			}
			return must(r.shard.Forward(step))
		})
	}
}
