package reference

import (
	"github.com/shunt/shunt/internal/host"
	"github.com/shunt/shunt/ops"
)

func softplusGate(op ops.SoftplusGate) {
	for t := range host.Live(op.Rows) {
		x, gates := load(op.InOut.At(t)).data, load(op.Gates.At(t)).data
		for i := range x {
			x[i] *= softplus(gates[i/(len(x)/len(gates))])
		}
		store(op.InOut.At(t), x)
	}
}
