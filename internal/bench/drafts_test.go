package bench

import (
	"testing"

	"github.com/shunt/shunt/engine"
)

func TestForcedAcceptanceIsLabelled(t *testing.T) {
	for _, rate := range []float64{0, 1} {
		config := tinyEngine()
		config.Model, config.RandomWeights, config.DraftLayers, config.ForcedAcceptance = "../../models/testdata/drafts/qwen3_5_moe", true, true, &rate
		r, err := Model(t.Context(), config, ModelCases{Decode: []int{2}, PromptLen: 4, OutputLen: 12, Repeat: 1}, slowCard)
		if err != nil {
			t.Fatal(err)
		}
		expectTable(t, r, "(forced at")
		// The first drafts are made before their cost is known, so there are some however slow they turn out to be.
		if d := r.Results[0].Drafts; d.Drafted == 0 || d.Accepted != rate*d.Drafted {
			t.Errorf("at a rate of %g: %+v", rate, d)
		}
	}
}

// With drafts a request may end while a further step of it is in flight.
func TestAStepOfTheRunBeforeIsNotTimed(t *testing.T) {
	decode, prefill := timedStep{StepInfo: engine.StepInfo{Decodes: 1}}, timedStep{StepInfo: engine.StepInfo{PrefillTokens: 512}}
	steps := []timedStep{decode, prefill, decode, decode, decode}
	if got := decodingTogether(steps, 1, 3); len(got) != 3 || &got[0] != &steps[2] {
		t.Errorf("the timed steps are %v", got)
	}
	if got := decodingTogether(steps, 1, 4); got != nil {
		t.Errorf("four steps in a row are %v", got)
	}
}
