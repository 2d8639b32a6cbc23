// Package reference is the back end that defines what the operations compute. It works in float64 on
// gorgonia and gonum, rounds only where package ops says so, and is written to be read, not to be fast.
//
// Wherever ops asks for a BF16 activation, it also takes an F32 one. An F32 output shows a result before
// its last rounding, which lets a test hold another back end to half a unit in the last place.
package reference

import (
	"fmt"

	"github.com/shunt/shunt/internal/host"
	"github.com/shunt/shunt/ops"
)

// New returns a reference back end.
func New() ops.Backend { return &backend{} }

type backend struct{ host.Device }

func (*backend) Info() ops.Info {
	return ops.Info{Device: "cpu", Name: "float64 reference", Host: true}
}

func (b *backend) Record(list ...ops.Op) (ops.Program, error) { return b.Program(list, bind) }

func bind(op ops.Op) (func(), error) {
	switch op := op.(type) {
	case ops.Embed:
		return func() { embed(op) }, nil
	case ops.Norm:
		return func() { norm(op) }, nil
	case ops.Linear:
		return func() { linear(op) }, nil
	case ops.Repack:
		return func() {}, nil
	case ops.TransferPanels:
		return func() { transferPanels(op) }, nil
	case ops.Random:
		return func() { random(op) }, nil
	case ops.Attention:
		return func() { attention(op) }, nil
	case ops.NormRoPE:
		return func() { normRoPE(op) }, nil
	case ops.Indexer:
		return func() { indexer(op) }, nil
	case ops.SparseAttention:
		return func() { sparseAttention(op) }, nil
	case ops.Compress:
		return func() { compress(op) }, nil
	case ops.HyperConnection:
		return func() { hyperConnection(op) }, nil
	case ops.MLA:
		return func() { mla(op) }, nil
	case ops.GatedDeltaRule:
		return func() { gatedDelta(op) }, nil
	case ops.Convolution:
		return func() { convolution(op) }, nil
	case ops.StateSpaceScan:
		return func() { stateSpaceScan(op) }, nil
	case ops.DeltaScan:
		return func() { deltaScan(op) }, nil
	case ops.GatedNorm:
		return func() { gatedNorm(op) }, nil
	case ops.SoftplusGate:
		return func() { softplusGate(op) }, nil
	case ops.Blend:
		return func() { blend(op) }, nil
	case ops.Inject:
		return func() { inject(op) }, nil
	case ops.NGramEmbed:
		return func() { nGramEmbed(op) }, nil
	case ops.NGramMatch:
		return func() { nGramMatch(op) }, nil
	case ops.NGramAdd:
		return func() { nGramAdd(op) }, nil
	case ops.CopyRows:
		return func() { copyRows(op) }, nil
	case ops.SpreadLogits:
		return func() { spreadLogits(op) }, nil
	case ops.AddNorm:
		return func() { addNorm(op) }, nil
	case ops.Route:
		return func() { route(op) }, nil
	case ops.Experts:
		return func() { experts(op) }, nil
	case ops.Combine:
		return func() { combine(op) }, nil
	case ops.Sample:
		return func() { sample(op) }, nil
	}
	return nil, fmt.Errorf("the reference back end has no operation %T", op)
}
