package opstest

import "github.com/shunt/shunt/ops"

const (
	someIndexer    = "Indexer/heads=5_dim=32_top=11/decode/max=2"
	blockIndexer   = "Indexer/heads=3_dim=32_top=4_block=48/decode/max=2"
	someSparse     = "Sparse/heads=3_kv=1_dim=32_window=21_ratio=4_top=300x1_sinks/decode/max=2"
	someSparseMLA  = "Sparse/mla_heads=4_rank=32_rope=16_nope=16_value=16_interleaved_top=150/decode/max=2"
	someCompressor = "Compress/dim=48_ratio=4_series=2/decode/max=2"
	someStreams    = "Streams/streams=4_hidden=72/max=2"
)

var sparseFaults = []faultCase{
	{"NormRoPE keeps the mean", "NormRoPE/layer_norm_cached/max=2", "Cache", before(func(op *ops.NormRoPE) { op.Norm = ops.RMSNorm })},
	{"NormRoPE turns forwards", "NormRoPE/inverse_in_groups/max=2", "Out", before(func(op *ops.NormRoPE) { op.RoPE.Inverse = false })},

	{"Indexer drops its weights' signs", someIndexer, "Picks", before(func(op *ops.Indexer) { op.Weights = unsigned(op.Weights) })},
	{"Indexer gives a tie to the later", someIndexer, "with ties: Indexer: Picks", after(func(op ops.Indexer) {
		if live(op.Batch.Tokens) > 0 && element(op.Queries, 0) == 0 {
			ints(op.Picks)[op.Picks.Dim(2)-1]++
		}
	})},
	{"Indexer has one local block too few", blockIndexer, "Picks", before(func(op *ops.Indexer) { op.Local-- })},

	{"SparseAttention has a narrower window", someSparse, "Out", before(func(op *ops.SparseAttention) { op.Window-- })},
	{"SparseAttention ignores its sinks", someSparse, "Out", before(func(op *ops.SparseAttention) { op.Sinks = ops.Tensor{} })},
	{"SparseAttention ignores its picks", someSparse, "Out", before(func(op *ops.SparseAttention) { op.Picks = ops.Tensor{} })},
	{"MLA ignores its picks", someSparseMLA, "Out", before(func(op *ops.MLA) { op.Picks = ops.Tensor{} })},

	{"Compress shrinks its bias", someCompressor, "Out", before(func(op *ops.Compress) { op.Bias = times(op.Bias, 0.98) })},
	{"HyperConnection stops early", someStreams, "Mixes", before(func(op *ops.HyperConnection) { op.Iterations = 2 })},
	{"HyperConnection leaves its input", someStreams, "In", before(func(op *ops.HyperConnection) { op.In = clone(op.In) })},
	{"HyperConnection has no NormEps", someStreams, "Gains", before(func(op *ops.HyperConnection) { op.NormEps = 0 })},

	{"Route takes sigmoids", "Routing/experts=256_top=6_sigmoid_bias_softplus/max=2", "Weights", before(func(op *ops.Route) { op.Softplus = false })},
	{"Route hashes another rank's tokens", "Routing/experts=61_top=6_sigmoid_load_softplus_hash/max=2", "IDs", before(func(op *ops.Route) { op.Hash.First = 0 })},
	{"Linear does more than clamp", "Linear/swiglu_bf16_n=144_k=136_limit_clamp/max=2", "Out", before(func(op *ops.Linear) { op.ClampOnly = false })},
}
