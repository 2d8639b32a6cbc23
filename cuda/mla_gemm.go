package cuda

import "github.com/shunt/shunt/ops"

// headRows is a row of BF16 for each token and head.
type headRows struct {
	addr   uint64
	stride int // channels
}

// mlaGEMM multiplies each head's rows by its own matrix of a weight [heads, N, K].
func (p *planner) mlaGEMM(tokens ops.Count, in headRows, weight ops.Tensor, out headRows) {
	const leastTiled = 256 // tokens
	whole := weight.Dim(1)%mlaGEMMSide == 0 && weight.Dim(2)%panelK == 0
	if p.wgmma && !p.deterministic && whole && tokens.Max >= leastTiled {
		p.mlaGEMMWGMMA(tokens, in, weight, out)
	} else {
		p.mlaGEMMMMA(tokens, in, weight, out)
	}
}

// mlaGEMMSide is the tokens of a tile of kernels/mla_gemm_wgmma.cu, and the columns of a pass.
const mlaGEMMSide = 128

func (p *planner) mlaGEMMWGMMA(tokens ops.Count, in headRows, weight ops.Tensor, out headRows) {
	const stages, mostWeights, threads = 6, 64 << 10, 2*warpgroup + 32
	heads, weightN, weightK := weight.Dim(0), weight.Dim(1), weight.Dim(2)
	columns := weightN
	for columns*weightK > mostWeights || weightN%columns != 0 {
		columns -= mlaGEMMSide
	}
	k := newKernel("mla_gemm_wgmma", constants{
		"kHeads": heads, "kK": weightK, "kN": weightN, "kInStride": in.stride, "kOutStride": out.stride,
		"kTileColumns": columns, "kStages": stages,
	})
	k.shared = 2*columns*weightK + stages*mlaGEMMSide*panelRowBytes + panelAlignment
	blocks := heads * weightN / columns
	rows := mapRows(in.addr, tokens.Max, 2*((heads-1)*in.stride+weightK), 2*heads*in.stride, mlaGEMMSide)
	p.add(launch{
		kernel: k, blocks: blocks, blockRows: min(ceilDiv(tokens.Max, mlaGEMMSide), max(1, p.multiprocessors/blocks)), threads: threads,
		args: []any{tokens.Live, rows, mapMatrix(weight, mlaGEMMSide), out.addr},
	})
}

// mlaGEMMMMA plans the kernel that any card can run, of any shape.
func (p *planner) mlaGEMMMMA(tokens ops.Count, in headRows, weight ops.Tensor, out headRows) {
	const warps = 8
	heads, weightN, weightK := weight.Dim(0), weight.Dim(1), weight.Dim(2)
	tiles, columns := ceilDiv(tokens.Max, 16*warps), 128
	if weightK > 128 {
		columns = 64 // as many as shared memory holds for two blocks
	}
	for columns > 16 && (columns/2 >= weightN || heads*ceilDiv(weightN, columns)*tiles < p.multiprocessors/2) {
		columns /= 2
	}
	k := newKernel("mla_gemm", constants{
		"kHeads": heads, "kK": weightK, "kN": weightN, "kInStride": in.stride, "kOutStride": out.stride,
		"kTileColumns": columns, "kWarps": warps,
	})
	k.shared = columns * 64 * (ceilDiv(weightK, 32) | 1)
	if tiles > 0 {
		blocks := heads * ceilDiv(weightN, columns)
		p.add(launch{
			kernel: k, blocks: blocks, blockRows: min(tiles, max(1, 4*p.multiprocessors/blocks)), threads: 32 * warps,
			args: []any{tokens.Live, in.addr, weight, out.addr},
		})
	}
}
