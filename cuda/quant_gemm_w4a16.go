package cuda

import (
	"cmp"
	"slices"

	"github.com/shunt/shunt/ops"
)

const w4a16StepK = 256 // the channels in a stage of weights

// w4a16Tiling is the shape of a block of quant_gemm_w4a16.
type w4a16Tiling struct {
	tileRows, groups, splits int
	inputPanels, stagePanels int // in the ring of inputs, and in each of its stages
	nanoseconds              int // for a stage of weights, as measured on an H200
}

// w4a16Tilings is sorted by tileRows. Wide tiles do the most in a given time, and narrow ones spread a small GEMM over the card.
var w4a16Tilings = []w4a16Tiling{
	{8, 2, 2, 32, 4, 600},
	{32, 4, 1, 16, 4, 1150},
	{32, 2, 2, 16, 4, 680},
	{32, 1, 2, 16, 4, 380},
	{64, 3, 1, 8, 2, 1400}, // four groups are up to 5% faster, but spill registers with a bias
	{64, 2, 2, 12, 4, 1000},
	{64, 1, 2, 12, 4, 520},
	{128, 3, 1, 8, 2, 2300},
	{128, 1, 2, 8, 4, 900},
	{192, 3, 1, 6, 2, 3400},
	{256, 2, 1, 4, 1, 3400},
}

// readsW4A16 reports whether quant_gemm_w4a16 can read a matrix that has some rows for each output.
func (t target) readsW4A16(m ops.Matrix, rowsPerOutput int) bool {
	return t.wgmma && bundled(m) && m.Rows()/rowsPerOutput%bundleRows == 0
}

// takesW4A16 reports whether a GEMM goes to quant_gemm_w4a16. For a few rows quant_gemm_stream starts sooner, and loses only if
// there are enough experts' weights to fill the card twice.
func (t target) takesW4A16(g gemm) bool {
	long := g.grouped && g.typicalTiles*g.columnTiles(128) >= 2*t.multiprocessors
	return t.readsW4A16(g.weight, g.weightRows()/g.outputs(g.weightRows())) && (long || !t.streams(g.workload))
}

// tallerW4A16 returns the height of a tile that holds the rows of a typical expert, give or take a tenth, if they would need two
// of mostTileRows. Each weight is then unpacked once. Otherwise it returns 0.
func (t target) tallerW4A16(op ops.Experts, typical int) int {
	popular := typical + typical/10
	i := slices.IndexFunc(w4a16Tilings, func(s w4a16Tiling) bool { return s.tileRows >= popular })
	if popular <= mostTileRows || i < 0 || !t.readsW4A16(op.GateUp, 2) || !t.readsW4A16(op.Down, 1) {
		return 0
	}
	return w4a16Tilings[i].tileRows
}

// tileW4A16 returns the tiling that should be fastest. A dense layer's rows can be cut anew, but the experts' tiles are given.
func (t target) tileW4A16(g gemm) w4a16Tiling {
	choices := w4a16Tilings
	if g.grouped {
		least := choices[slices.IndexFunc(choices, func(s w4a16Tiling) bool { return s.tileRows >= g.tileRows })].tileRows
		choices = slices.DeleteFunc(slices.Clone(choices), func(s w4a16Tiling) bool { return s.tileRows != least })
	}
	// Where rows of weights begin within a line of the L2 cache, as gpt-oss's do, an H100 reads the widest tiles a tenth more slowly.
	if g.grouped && g.tileRows <= 32 && g.k()%w4a16StepK != 0 {
		choices = slices.DeleteFunc(choices, func(s w4a16Tiling) bool { return s.groups > 2 })
	}
	cost := func(s w4a16Tiling) int {
		rowTiles := g.typicalTiles
		if !g.grouped {
			rowTiles = ceilDiv(g.inRows, s.tileRows)
		}
		return ceilDiv(rowTiles*g.columnTiles(64*s.groups), t.multiprocessors) * s.nanoseconds
	}
	best := slices.MinFunc(choices, func(a, b w4a16Tiling) int { return cmp.Compare(cost(a), cost(b)) })
	if t.deterministic {
		best.splits = 1
	}
	if best.tileRows > mostTileRows && !g.gather {
		best.stagePanels = 1 // larger stages only save a gather some arithmetic on addresses
	}
	return best
}

// heightStep returns kHeightStep. Every height is a copy of the kernel's loop, and a dense layer has one ragged tile at most.
func (s w4a16Tiling) heightStep(g gemm) int {
	switch {
	case s.tileRows <= 64:
		return 16
	case g.grouped:
		return 32
	}
	return 64
}

// weightRing returns the stages of weights that are worth having and fit beside the rest, and all the block's shared memory.
func (s w4a16Tiling) weightRing(m ops.Matrix, blockTiles int) (stages, shared int) {
	const room, mostStages = 226 << 10, 16
	columns := 64 * s.groups
	group, entryBytes := scaleEntry(m)
	if m.Zeros.Present() {
		entryBytes++
	}
	scales := w4a16StepK / min(group&-group, w4a16StepK)
	stageBytes := columns * (w4a16StepK/2 + scales*entryBytes)
	rest := panelAlignment + s.inputPanels*s.tileRows*panelRowBytes + (s.splits-1)*columns*s.tileRows*4
	stages = min((room-rest)/stageBytes, mostStages, max(blockTiles*ceilDiv(m.K(), w4a16StepK), 2))
	return stages, rest + stages*stageBytes
}

func (p *planner) quantGEMMW4A16(g gemm) {
	s := p.tileW4A16(g)
	g.tileRows = s.tileRows
	if !g.grouped {
		g.mostTiles = ceilDiv(g.inRows, s.tileRows)
	}
	columns, short := 64*s.groups, s.tileRows <= 32
	tiles := g.mostTiles * g.columnTiles(columns)
	stages, shared := s.weightRing(g.weight, ceilDiv(tiles, p.multiprocessors))
	k := newKernel("quant_gemm_w4a16", g.shape(), g.quantShape(), constants{
		"kGroups": s.groups, "kSplits": s.splits, "kWeightStages": stages,
		"kInputStages": s.inputPanels / s.stagePanels, "kStagePanels": s.stagePanels, "kTmaInputs": !g.grouped || !g.gather && !short,
		"kHeightStep": s.heightStep(g), "kFewRows": short && !p.deterministic, "kRowsFirst": g.rowsFirst(),
	})
	k.shared = shared
	in := mapRows(g.args.in, max(g.inRows, 1), g.inRowBytes(), g.inRowBytes(), s.tileRows)
	p.add(launch{
		kernel: k, blocks: min(tiles, p.multiprocessors), threads: warpgroup * (s.groups*s.splits + 1),
		args: []any{g.args, mapMatrix(g.weight.Tensor, g.outputs(columns)), in},
	})
}
