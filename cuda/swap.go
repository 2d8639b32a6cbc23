package cuda

import (
	"cmp"

	"github.com/shunt/shunt/cuda/internal/driver"
	"github.com/shunt/shunt/ops"
)

// swapper moves a cache's entries on streams of its own. Each lane takes them a buffer at a time:
//
//	tensors  <- kernel ->  buffer on the card  <- copy engine ->  pinned buffer  <- the caller's thread ->  host memory
//
// Pinning the host memory itself would save the last copy. But at the start that would take many seconds and commit all of it, and
// later it could wait for a kernel that waits for another rank.
type swapper struct {
	backend *Backend
	kernel  *driver.Kernel
	lanes   chan *swapLane
}

type swapLane struct {
	stream   driver.Stream
	device   uint64
	up, down driver.Pinned
	table    driver.Pinned // room for lanePieces
	done     driver.Event

	// What the buffers hold, or will.
	pieces []swapPiece // in table
	host   [][]byte
	used   int
}

// swapPiece is Piece of kernels/swap.cu.
type swapPiece struct{ to, from, bytes uint64 }

const lanePieces, pieceBytes, swapPieceSize = 2048, 32 << 10, 24

// swapStreams are shared by the lanes. Several keep the bus busy while one waits for its kernel. None waits for another, since
// streams share hardware queues, in which such a wait could hold up the signal that another rank's kernel is waiting for.
const swapStreams = 4

func swapKernel() kernel { return newKernel("swap") }

// OpenSwapper implements ops.SwapOpener.
func (b *Backend) OpenSwapper(staging ops.Tensor) (_ ops.Swapper, err error) {
	s := &swapper{backend: b, lanes: make(chan *swapLane, ops.SwapLanes)}
	if s.kernel, err = b.card.load(swapKernel()); err != nil {
		return nil, b.explain(err)
	}
	// They are urgent, because a step's large kernels fill every multiprocessor, and the next is queued before one ends.
	var streams [swapStreams]driver.Stream
	for i := range streams {
		if streams[i], err = b.card.NewUrgentStream(); err != nil {
			return nil, b.explain(err)
		}
		b.cleanups = append(b.cleanups, streams[i].Destroy)
	}
	for i := range ops.SwapLanes {
		lane, err := b.newSwapLane(streams[i%swapStreams], staging.At(i))
		if err != nil {
			return nil, b.explain(err)
		}
		s.lanes <- lane
	}
	return s, nil
}

func (b *Backend) newSwapLane(stream driver.Stream, buffer ops.Tensor) (*swapLane, error) {
	down, err := b.newStaging(ops.SwapLaneBytes + lanePieces*swapPieceSize)
	if err != nil {
		return nil, err
	}
	up, err := b.card.AllocWriteCombined(ops.SwapLaneBytes)
	if err != nil {
		return nil, err
	}
	b.cleanups = append(b.cleanups, func() error { return b.card.FreePinned(up) })
	return &swapLane{stream: stream, device: buffer.Addr, up: up, down: down.memory, table: down.memory[ops.SwapLaneBytes:], done: down.done}, nil
}

func (s *swapper) SwapOut(e ops.Entries) error { return s.swap(e, s.download) }

func (s *swapper) SwapIn(e ops.Entries) error { return s.swap(e, s.upload) }

// swap lists pieces as going from the tensors to a lane's buffer, and calls move whenever that is full.
func (s *swapper) swap(e ops.Entries, move func(*swapLane) error) error {
	lane := <-s.lanes
	defer func() { s.lanes <- lane }()
	lane.clear()
	for entry, host := range e.Pieces() {
		for done := 0; done < len(host); done += pieceBytes {
			piece := host[done:min(done+pieceBytes, len(host))]
			if len(lane.pieces) == lanePieces || lane.used+len(piece) > ops.SwapLaneBytes {
				if err := move(lane); err != nil {
					return s.backend.explain(err)
				}
				lane.clear()
			}
			lane.pieces = append(lane.pieces, swapPiece{lane.device + uint64(lane.used), entry.Addr + uint64(done), uint64(len(piece))})
			lane.host, lane.used = append(lane.host, piece), lane.used+ceilDiv(len(piece), 16)*16
		}
	}
	if lane.used == 0 {
		return nil
	}
	return s.backend.explain(move(lane))
}

func (l *swapLane) clear() {
	l.pieces, l.host, l.used = ops.Elems[swapPiece](l.table)[:0], l.host[:0], 0
}

func (s *swapper) download(l *swapLane) error {
	if err := cmp.Or(s.launch(l), l.stream.Download(l.down[:l.used], l.device), l.stream.Mark(l.done), l.done.Wait()); err != nil {
		return err
	}
	for i, p := range l.pieces {
		copy(l.host[i], l.down[p.to-l.device:])
	}
	return nil
}

func (s *swapper) upload(l *swapLane) error {
	for i, p := range l.pieces {
		copy(l.up[p.to-l.device:], l.host[i])
		l.pieces[i] = swapPiece{p.from, p.to, p.bytes}
	}
	return cmp.Or(l.stream.Upload(l.device, l.up[:l.used]), s.launch(l), l.stream.Mark(l.done), l.done.Wait())
}

func (s *swapper) launch(l *swapLane) error {
	table := ops.Bytes([]uint64{l.table.Addr()})
	return l.stream.Launch(s.kernel, driver.Launch{Grid: [2]int{len(l.pieces), 1}, Threads: 128, Args: [][]byte{table}})
}
