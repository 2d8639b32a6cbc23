package cuda

import "github.com/shunt/shunt/ops"

// indexerArgs is Indexer in kernels/indexer.cuh.
type indexerArgs struct {
	batchArgs
	queries, weights, keys, scores, picks uint64
	firstToken, roundTokens, scoreStride  int32
}

// mostRoundTokens is the least threads of a kernel that scores, each of which looks up one token.
const mostRoundTokens = 256

// indexer plans two kernels for each round of tokens: their scores, and the top-k of those.
func (p *planner) indexer(op ops.Indexer) {
	b := op.Batch
	shape := p.cacheShape(op.Keys.Tensor, op.Heads(), 1, 0)
	shape["kDim"], shape["kRatio"], shape["kTopK"] = op.Keys.Dim(2), op.Keys.Ratio, op.Picks.Dim(2)
	shape["kBlock"], shape["kLocal"] = op.Block, op.Local
	score := p.indexerScoreMMA(op, shape)
	if p.scoresOnWGMMA(op) {
		score = p.indexerScoreWGMMA(op, shape)
	}
	round, pickers := min(op.Scores.Dim(0), mostRoundTokens), op.Picks.Dim(1)
	cluster := p.selectCluster(min(round, b.Tokens.Max)*pickers, op.Scores.Dim(2))
	selectThreads := 512
	if op.Block > 1 { // rows are many and short, and small blocks all fit the card at once
		selectThreads = 128
	}
	pick := newKernel("indexer_select", shape, constants{"kThreads": selectThreads, "kCluster": cluster, "kMostAlone": mostSelectedAlone})

	for first := 0; first < b.Tokens.Max; first += round {
		tokens := min(round, b.Tokens.Max-first)
		score.args = []any{indexerArgs{
			newBatchArgs(b), op.Queries.Addr, op.Weights.Addr, op.Keys.Addr, op.Scores.Addr, op.Picks.Addr,
			int32(first), int32(tokens), int32(op.Scores.Dim(2)),
		}}
		p.add(score)
		p.add(launch{kernel: pick, blocks: tokens * pickers * cluster, threads: selectThreads, args: score.args})
	}
}

// indexerScoreMMA returns a launch without its arguments, which any card can run, of any shape.
func (t target) indexerScoreMMA(op ops.Indexer, shape constants) launch {
	const threads = mostRoundTokens
	tileTokens := 1 // decodes share no keys
	if op.Batch.Chunks.Max > 0 {
		tileTokens = threads / 32
	}
	blocks := t.multiprocessors
	if op.Heads() <= 8 { // few queries leave the registers for more blocks
		blocks *= 2
	}
	return launch{kernel: newKernel("indexer_score", shape, constants{"kTileTokens": tileTokens, "kThreads": threads}), blocks: blocks, threads: threads}
}

func (t target) scoresOnWGMMA(op ops.Indexer) bool {
	heads := op.Heads()
	return t.wgmma && op.Block == 1 && op.Keys.Dim(2)%panelK == 0 && heads >= 16 && heads == ceilPow2(heads)
}

// indexerScoreWGMMA returns a launch without its arguments.
func (t target) indexerScoreWGMMA(op ops.Indexer, shape constants) launch {
	const tileKeys, mostColumns = 64, 256
	consumers, tokens, stages := 1, 1, 8 // decodes share no keys
	if op.Batch.Chunks.Max > 0 {
		consumers, tokens, stages = 2, mostColumns/op.Heads(), 5
	}
	k := newKernel("indexer_score_wgmma", shape, constants{"kConsumers": consumers, "kTokens": tokens, "kStages": stages})
	k.shared = (consumers*tokens*op.Heads()+stages*tileKeys)*2*op.Keys.Dim(2) + panelAlignment
	return launch{kernel: k, blocks: t.multiprocessors, threads: (consumers + 1) * warpgroup}
}

// mostSelectedAlone is the candidates that a block goes through in the time of a cluster's barriers.
const mostSelectedAlone = 16 << 10

// selectCluster returns how many blocks share a row of picks: several if few long rows would leave the card idle.
func (t target) selectCluster(rows, candidates int) int {
	cluster := 1
	for cluster < t.largestCluster && rows*cluster <= t.multiprocessors && candidates > mostSelectedAlone {
		cluster *= 2
	}
	return cluster
}
