package driver

import (
	"cmp"
	"time"
	"unsafe"
)

// Stream is a queue of work on a device.
type Stream struct {
	c      *Context
	handle uintptr
}

// NewStream returns a stream that waits for no other.
func (c *Context) NewStream() (Stream, error) { return c.newStream(0) }

// NewUrgentStream returns one whose blocks take a multiprocessor that comes free before those of other streams do.
func (c *Context) NewUrgentStream() (Stream, error) { return c.newStream(-1) }

func (c *Context) newStream(priority int) (Stream, error) {
	const nonBlocking = 1
	s := Stream{c: c}
	err := c.call(cu.StreamCreate, uintptr(unsafe.Pointer(&s.handle)), nonBlocking, uintptr(priority))
	return s, err
}

// Handle returns the CUstream.
func (s Stream) Handle() uintptr { return s.handle }

// Destroy frees the stream.
func (s Stream) Destroy() error { return s.c.call(cu.StreamDestroy, s.handle) }

// Wait waits for all queued work.
func (s Stream) Wait() error { return s.c.call(cu.StreamSynchronize, s.handle) }

// Clear queues the zeroing of device memory.
func (s Stream) Clear(addr uint64, size int) error {
	return s.c.call(cu.MemsetD8Async, uintptr(addr), 0, uintptr(size), s.handle)
}

// Upload queues a copy to the device.
func (s Stream) Upload(dst uint64, src Pinned) error {
	return s.c.call(cu.MemcpyHtoDAsync, uintptr(dst), uintptr(src.Addr()), uintptr(len(src)), s.handle)
}

// Download queues a copy from the device.
func (s Stream) Download(dst Pinned, src uint64) error {
	return s.c.call(cu.MemcpyDtoHAsync, uintptr(dst.Addr()), uintptr(src), uintptr(len(dst)), s.handle)
}

// Copy queues a copy within the device.
func (s Stream) Copy(dst, src uint64, size int) error {
	return s.c.call(cu.MemcpyDtoDAsync, uintptr(dst), uintptr(src), uintptr(size), s.handle)
}

// Event marks a point in a stream.
type Event struct {
	c      *Context
	handle uintptr
}

// NewEvent returns an event that counts as passed. Waiting for it sleeps, and does not spin.
func (c *Context) NewEvent() (Event, error) {
	const blockingSync, disableTiming = 1, 2
	e := Event{c: c}
	err := c.call(cu.EventCreate, uintptr(unsafe.Pointer(&e.handle)), blockingSync|disableTiming)
	return e, err
}

// Mark moves an event to the end of the stream.
func (s Stream) Mark(e Event) error { return s.c.call(cu.EventRecord, e.handle, s.handle) }

// Wait waits until the stream has passed the event.
func (e Event) Wait() error { return e.c.call(cu.EventSynchronize, e.handle) }

// Destroy frees the event.
func (e Event) Destroy() error { return e.c.call(cu.EventDestroy, e.handle) }

// Time returns how long the device takes for what queue puts on the stream. It counts from the end of earlier work, and so counts
// the host's delays unless that work hides them.
func (s Stream) Time(queue func() error) (_ time.Duration, err error) {
	start, end := Event{c: s.c}, Event{c: s.c}
	for _, e := range []*Event{&start, &end} {
		if err := s.c.call(cu.EventCreate, uintptr(unsafe.Pointer(&e.handle)), 0); err != nil {
			return 0, err
		}
		defer func() { err = cmp.Or(err, e.Destroy()) }()
	}
	if err := cmp.Or(s.Mark(start), queue(), s.Mark(end), end.Wait()); err != nil {
		return 0, err
	}
	var milliseconds float32
	err = s.c.call(cu.EventElapsedTime, uintptr(unsafe.Pointer(&milliseconds)), start.handle, end.handle)
	return time.Duration(float64(milliseconds) * float64(time.Millisecond)), err
}

// Graph is captured work, ready to be launched on its stream.
type Graph struct {
	s      Stream
	handle uintptr
}

// Capture makes a graph of what queue puts on the stream, and runs none of it.
func (s Stream) Capture(queue func() error) (Graph, error) {
	const relaxed = 2 // other threads may call what they like, and any thread may end the capture
	if err := s.c.call(cu.StreamBeginCapture, s.handle, relaxed); err != nil {
		return Graph{}, err
	}
	var captured uintptr
	g := Graph{s: s}
	err := cmp.Or(queue(), s.c.call(cu.StreamEndCapture, s.handle, uintptr(unsafe.Pointer(&captured))))
	if err == nil {
		err = s.c.call(cu.GraphInstantiate, uintptr(unsafe.Pointer(&g.handle)), captured, 0)
	}
	if err == nil {
		err = s.c.call(cu.GraphUpload, g.handle, s.handle)
	}
	if captured != 0 {
		err = cmp.Or(err, s.c.call(cu.GraphDestroy, captured))
	}
	return g, err
}

// Launch queues the graph.
func (g Graph) Launch() error { return g.s.c.call(cu.GraphLaunch, g.handle, g.s.handle) }

// Destroy frees the graph.
func (g Graph) Destroy() error { return g.s.c.call(cu.GraphExecDestroy, g.handle) }
