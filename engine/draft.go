package engine

import (
	"fmt"

	"github.com/shunt/shunt/engine/internal/protocol"
	"github.com/shunt/shunt/engine/internal/supervisor"
	"github.com/shunt/shunt/models"
	"github.com/shunt/shunt/ops"
)

// Drafter guesses how a sequence goes on. A wrong guess costs time, and changes no output.
type Drafter interface {
	// Draft returns at most n tokens that may follow the given ones, which it must not change. The engine calls it
	// from one goroutine, between steps, and also to learn how often the guesses are right.
	Draft(tokens []int32, n int) []int32
}

// NGram is the Drafter that expects a text to repeat itself.
type NGram struct{}

// Draft finds the longest earlier match of the text's end, the latest among equals, and returns what followed it.
func (NGram) Draft(tokens []int32, n int) []int32 {
	const longEnough = 16
	last, longest, next := len(tokens)-1, 0, 0
	for i := last - 1; i >= 0 && longest < longEnough; i-- {
		length := 0
		for length <= i && length < longEnough && tokens[i-length] == tokens[last-length] {
			length++
		}
		if length > longest {
			longest, next = length, i+1
		}
	}
	if longest == 0 {
		return nil
	}
	draft, period := make([]int32, n), tokens[next:]
	for i := range draft {
		draft[i] = period[i%len(period)]
	}
	return draft
}

// modelDrafter says which drafter runs on the ranks, if any.
func (c Config) modelDrafter() protocol.Drafter {
	return protocol.Drafter{Layers: c.DraftLayers, Model: c.DraftModel}
}

// OpenModel reads the config of the model, with the drafter that runs on its ranks.
func (c Config) OpenModel() (*models.Model, error) {
	return supervisor.OpenConfig(c.Model, c.Overrides, c.modelDrafter(), c.Precision, !c.RandomWeights)
}

func (c Config) checkDrafts() error {
	onRanks := c.DraftLayers || c.DraftModel != ""
	switch rate := c.ForcedAcceptance; {
	case c.DraftLayers && c.DraftModel != "":
		return fmt.Errorf("%s and %s are two drafters: choose one", c.name("DraftLayers"), c.name("DraftModel"))
	case onRanks && c.Drafter != nil:
		return fmt.Errorf("%s cannot be joined with %s or %s", c.name("Drafter"), c.name("DraftLayers"), c.name("DraftModel"))
	case c.DraftTokens < 0 || c.DraftTokens > ops.MaxDraft:
		return fmt.Errorf("%s is %d, and must be from 1 to %d", c.name("DraftTokens"), c.DraftTokens, ops.MaxDraft)
	case c.DraftTokens > 0 && !onRanks && c.Drafter == nil:
		return fmt.Errorf("%s needs a drafter, such as %s", c.name("DraftTokens"), c.name("DraftLayers"))
	case rate != nil && !(*rate >= 0 && *rate <= 1):
		return fmt.Errorf("%s is %g, and must be from 0 to 1", c.name("ForcedAcceptance"), *rate)
	case rate != nil && (!onRanks || !c.RandomWeights):
		return fmt.Errorf("%s needs %s, and %s or %s", c.name("ForcedAcceptance"), c.name("RandomWeights"), c.name("DraftLayers"), c.name("DraftModel"))
	}
	return nil
}
