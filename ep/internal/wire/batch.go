package wire

import (
	"embed"

	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/ops"
)

// Kernels holds the headers that a transport's kernels include.
//
//go:embed kernels
var Kernels embed.FS

// Module makes operations of kernels, as a *cuda.Module does.
type Module interface {
	Launch(name string, grid [2]int, threads int, args ...any) ops.Op
}

// blockWarps is the twin of kBlockWarps in kernels/batch.cuh.
const blockWarps = 8

// message and segment are the twins of those in kernels/batch.cuh.
type message struct {
	count, flag, flagOffset uint64
	box                     uint64 // the address of its slab, or the offset of its part of the outbox
	peer, segments          int32
	segment                 [ep.MostSegments]segment
}

type segment struct {
	data, choices, offset uint64
	width, topK, pick, _  int32
}

func describe(m ep.Message, box uint64) message {
	d := message{count: m.Count.Addr, flag: m.Flag.Addr, flagOffset: uint64(m.FlagOffset), box: box, peer: int32(m.Peer), segments: int32(len(m.Segments))}
	for i, from := range m.Segments {
		d.segment[i] = segment{
			data: from.Data.Addr, choices: from.Choices.Addr, offset: uint64(from.Offset),
			width: int32(from.Data.Dim(-1) * from.Data.DType.Size()), pick: int32(from.Pick),
		}
		if from.Pick != ep.EveryRow {
			d.segment[i].topK = int32(from.Choices.Dim(-1))
		}
	}
	return d
}

// rankTable lays out ranks for a kernel.
func rankTable(ranks []int) []byte {
	table := make([]int32, len(ranks))
	for i, rank := range ranks {
		table[i] = int32(rank)
	}
	return ops.Bytes(table)
}

// grid gives each of some messages a row of blocks, with a warp for each 4 KiB if the budget allows.
func grid(c ep.Config, batch ep.Batch, messages int) [2]int {
	messages = max(messages, 1)
	budget := 256
	if c.Multiprocessors > 0 && batch.MaxRows > c.LowLatencyRows {
		budget = c.Multiprocessors
	}
	return [2]int{max(1, min(batch.MaxRows*batch.RowBytes/(blockWarps<<12), budget/messages)), messages}
}

func roundUp(n, unit int) int { return (n + unit - 1) / unit * unit }
