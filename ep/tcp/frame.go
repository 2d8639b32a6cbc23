package tcp

import (
	"bufio"
	"encoding/binary"
	"fmt"
	"io"
	"sync/atomic"

	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/ep/internal/picks"
	"github.com/shunt/shunt/ops"
)

// A frame is a verb, then an offset in the receiver's window and a value, each of 8 bytes. The window bounds its size.
const (
	verbPut     = iota + 1 // the value is the number of bytes that follow
	verbSignal             // the value is a flag's
	verbGoodbye            // the connection's end is no failure

	headerSize = 17
)

func appendHeader(out []byte, verb byte, offset int, value uint64) []byte {
	return binary.LittleEndian.AppendUint64(binary.LittleEndian.AppendUint64(append(out, verb), uint64(offset)), value)
}

// appendMessage adds a put for each run of picked bytes, and then the signal.
func appendMessage(out []byte, m *ep.Message) []byte {
	for segment, run := range picks.Runs(m) {
		out = append(appendHeader(out, verbPut, run.To, uint64(run.End-run.Start)), segment.Data.Host[run.Start:run.End]...)
	}
	return appendHeader(out, verbSignal, m.FlagOffset, picks.Flag(m))
}

// deliver writes frames to a window, up to a goodbye.
func deliver(window []byte, from io.Reader) error {
	in, size := bufio.NewReaderSize(from, 32<<10), uint64(len(window))
	var header [headerSize]byte
	for {
		if _, err := io.ReadFull(in, header[:]); err != nil {
			return err
		}
		switch verb, offset, value := header[0], binary.LittleEndian.Uint64(header[1:]), binary.LittleEndian.Uint64(header[9:]); {
		case verb == verbPut && offset <= size && value <= size-offset:
			if _, err := io.ReadFull(in, window[offset:][:value]); err != nil {
				return err
			}
		case verb == verbSignal && offset <= size-8 && offset%8 == 0:
			ops.Elems[atomic.Uint64](window[offset:])[0].Store(value)
		case verb == verbGoodbye:
			return nil
		default:
			return fmt.Errorf("a malformed frame came: verb %d with %d at byte %d of %d", verb, value, offset, size)
		}
	}
}
