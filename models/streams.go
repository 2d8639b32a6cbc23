package models

import (
	"github.com/shunt/shunt/ops"
	"github.com/shunt/shunt/weights"
)

// connection is a hyper-connection: how one block reads a token's residual streams, and how they take its output.
//
// The streams, their gains and their mixes lie in buffers that last from stage to stage. The pass's residual then holds only one
// block's output, until the next connection takes it and leaves zeros. So blocks add to it as they do in any model.
type connection struct {
	projection, scale, bias *weight

	streams, gains, mixes, logits, scratch buffer
}

// connection declares the tensors whose names start with a prefix. The last one only reads the streams and, without a prefix,
// has no tensors.
func (s scope) connection(prefix string, last bool) *connection {
	n := s.model.arch.Streams.Count
	logits, parts := (2+n)*n, 3
	if last {
		logits, parts = n, 1
	}
	c := &connection{
		streams: s.streams(), gains: s.buffer("streams' gains", ops.F32, n), mixes: s.buffer("streams' mixes", ops.F32, n*n),
		logits: s.buffer("streams' logits", ops.F32, logits), scratch: s.buffer("scratch", ops.BF16, n*s.model.Hidden),
	}
	if prefix != "" {
		c.projection = s.matrix(c.streams.width, weights.Whole(prefix+"fn", logits))
		c.scale, c.bias = s.vector(weights.Whole(prefix+"scale", parts)), s.vector(weights.Whole(prefix+"base", logits))
	}
	return c
}

// byStream returns a buffer whose rows have a part for each stream.
func (p *pass) byStream(b buffer) ops.Tensor {
	t, n := p.buffer(b), p.model.arch.Streams.Count
	return t.View(0, b.dtype, t.Dim(0), n, b.width/n)
}

// connect adds the connection's operation. The norm may be nil.
func (c *connection) connect(p *pass, norm *weight, out ops.Tensor) {
	d := p.model.arch.Streams
	op := ops.HyperConnection{
		Rows: p.own, Streams: p.byStream(c.streams), Gains: p.buffer(c.gains), Mixes: p.byStream(c.mixes),
		Weight: p.tensor(c.projection), Scale: p.tensor(c.scale), Bias: p.tensor(c.bias), Norm: p.tensor(norm),
		Eps: d.Eps, NormEps: p.model.arch.NormEps, Iterations: d.Iterations,
		Scratch: p.buffer(c.scratch), Logits: p.buffer(c.logits), Out: out,
	}
	if p.unmixed {
		op.In = p.residual
	}
	p.add(op)
}

// hyperConnected is the stage of a model with several residual streams.
type hyperConnected struct {
	*preNorm
	*connection
}

func (s hyperConnected) record(p *pass) {
	s.connect(p, s.norm, p.owned)
	s.block.record(p)
	p.unmixed = true
}

// joinStreams comes after the last layer's stages, and leaves a weighted sum of the streams in the residual, for the head.
type joinStreams struct{ *connection }

func (s joinStreams) record(p *pass) {
	s.connect(p, nil, p.residual)
	p.unmixed = false
}

func (joinStreams) attentionFLOPs(float64) float64 { return 0 }
