package wire

import (
	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/ops"
)

// Traffic is every batch that a rank will send, at its largest. The tensors have shapes but no memory.
type Traffic struct {
	Batches []ep.Batch
	Staging int // the bytes of ep.Link.Staging
}

// Survey returns the traffic of a rank that can map only the windows of one domain.
func Survey(c ep.Config, rank int, mapped ep.Domain) (Traffic, error) {
	var a ops.Arena
	x := ep.NewExchange(&a, surveyLink(c, rank, mapped))
	return Traffic{x.Batches(), x.StagingSize()}, a.Err
}

// surveyLink has a wire that is never called.
func surveyLink(c ep.Config, rank int, mapped ep.Domain) ep.Link {
	link, window := ep.Link{Config: c, Rank: rank, Windows: make([]ops.Tensor, c.Placement.Ranks()), Wire: Puts{}}, Memory(0, c.WindowSize())
	for _, peer := range mapped.Ranks() {
		link.Windows[peer] = window
	}
	return link
}
