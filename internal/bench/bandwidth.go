package bench

import (
	"bytes"
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/shunt/shunt/cpu"
	"github.com/shunt/shunt/ops"
)

// hostProbeBytes is several times the last cache of a large server.
const hostProbeBytes = 2 << 30

// hostBandwidth returns the bytes a second that all cores read at best from so much memory, or 0 if it cannot be had.
// The memory is filled as weights are, and so gets their huge pages.
func hostBandwidth(size int64) (best float64) {
	const piece = 16 << 20
	b := cpu.New(cpu.Options{})
	defer b.Close()
	pieces := max(int(size/piece), 1)
	memory, err := b.Alloc(ops.U8, pieces*piece)
	ones := bytes.Repeat([]byte{1}, piece)
	for i := 0; i < pieces && err == nil; i++ {
		err = b.Write(memory.Slice(i*piece, (i+1)*piece), ones)
	}
	if err != nil {
		return 0
	}
	for range 2 {
		for _, streams := range []int{1, 2, 4} {
			best = max(best, readRate(memory.Host, streams))
		}
	}
	return best
}

// readRate has all cores search memory for a byte that is not there. Each reads some streams in turn, as the CPU
// kernels do, since one may not keep the memory busy.
func readRate(memory []byte, streams int) float64 {
	const stride = 512
	threads := runtime.GOMAXPROCS(0)
	length := len(memory) / (threads * streams * stride) * stride
	memory = memory[:threads*streams*length]
	start := time.Now()
	var readers sync.WaitGroup
	for part := range slices.Chunk(memory, streams*length) {
		readers.Go(func() {
			for at := 0; at < length; at += stride {
				for stream := range streams {
					runtime.KeepAlive(bytes.IndexByte(part[stream*length+at:][:stride], 0))
				}
			}
		})
	}
	readers.Wait()
	return float64(len(memory)) / time.Since(start).Seconds()
}
