package bench

import (
	"cmp"
	"fmt"
	"math"

	"github.com/shunt/shunt/engine"
	"github.com/shunt/shunt/ops"
)

// Drafts is what came of the drafts in some steps, as means over their decodes.
type Drafts struct {
	Drafted  float64 `json:"drafted_tokens"`
	Accepted float64 `json:"accepted_tokens"`
	// ForcedAcceptance, unless nil, says that the drafts were not judged: each token counted as right with this chance.
	ForcedAcceptance *float64 `json:"forced_acceptance,omitempty"`
}

// longestDraft returns the most tokens that an engine drafts for a sequence in a step, or 0 if it drafts none.
func longestDraft(c engine.Config) (int, error) {
	if c.Drafter != nil {
		return cmp.Or(c.DraftTokens, ops.MaxDraft), nil
	}
	m, err := c.OpenModel()
	if err != nil {
		return 0, err
	}
	return cmp.Or(c.DraftTokens, m.Draft.Tokens), nil
}

// stepTokens returns the tokens that a sequence needs for each step that it is to last.
func stepTokens(longestDraft int, forced *float64) int {
	if forced == nil {
		return 1 + longestDraft
	}
	return 1 + int(math.Ceil(float64(longestDraft)**forced))
}

func meanDrafts(steps []timedStep, forced *float64) *Drafts {
	d, decodes := &Drafts{ForcedAcceptance: forced}, 0.0
	for _, s := range steps {
		d.Drafted, d.Accepted, decodes = d.Drafted+float64(s.DraftedTokens), d.Accepted+float64(s.AcceptedTokens), decodes+float64(s.Decodes)
	}
	d.Drafted, d.Accepted = d.Drafted/decodes, d.Accepted/decodes
	return d
}

// cell returns a further cell of a table's row, or nothing without drafts.
func (d *Drafts) cell() string {
	switch {
	case d == nil:
		return ""
	case d.ForcedAcceptance != nil:
		return fmt.Sprintf("%.2f of %.2f (forced at %g)\t", d.Accepted, d.Drafted, *d.ForcedAcceptance)
	}
	return fmt.Sprintf("%.2f of %.2f\t", d.Accepted, d.Drafted)
}
