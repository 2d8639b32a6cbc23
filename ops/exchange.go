package ops

import (
	"errors"
	"fmt"
	"time"
)

// Place is where an expert lives.
type Place struct{ Rank, Slot int32 }

// Scatter writes tokens into the windows of the ranks that hold their experts. For each rank r,
// ToSlots[r][t, k] becomes the slot of choice k if that expert is on r, and NoExpert if not;
// ToRows[r][t] becomes In[t] if any choice is. An id outside Places goes nowhere.
type Scatter struct {
	Rows    Count
	In      Tensor   // BF16 [rows, hidden]
	IDs     Tensor   // I32 [rows, topK]
	Places  Tensor   // I32 [experts, 2]: a Place for each
	ToRows  []Tensor // for each rank, BF16 [capacity, hidden]
	ToSlots []Tensor // for each rank, I32 [capacity, topK]
}

// Signal tells every rank that what earlier operations wrote to its window is complete. It adds one to
// Round, then stores Round<<32 | count in each flag with release ordering. After a failed Await it does
// nothing, so that no peer takes a broken rank's rows for good ones.
type Signal struct {
	Round  Tensor   // I32 [1]
	Counts Tensor   // I32 [ranks], or [1] to tell all the same
	Flags  []Tensor // for each rank, U64 [1] in its window
}

// Await waits until every flag shows Round, with acquire ordering, and copies the flags' counts out.
// If the timeout passes or the back end is aborted, it fails with a *WaitError and makes all counts zero,
// so that nothing reads rows that have not arrived. Every later Await then fails at once.
type Await struct {
	Phase   Phase
	Round   Tensor // I32 [1]: that of this rank's own Signal
	Flags   Tensor // U64 [ranks], in this rank's window
	Timeout time.Duration
	Counts  Tensor // I32 [ranks]
}

// Phase is one half of an exchange.
type Phase uint8

// The phases.
const (
	PhaseDispatch Phase = iota
	PhaseCombine
)

func (p Phase) String() string { return [...]string{"dispatch", "combine"}[p] }

// The causes of a WaitError.
var (
	ErrTimeout = errors.New("no signal before the deadline")
	ErrAborted = errors.New("aborted")
)

// WaitError reports a failed Await.
type WaitError struct {
	Peer  int // a rank whose signal had not come
	Phase Phase
	Cause error
}

func (e *WaitError) Error() string {
	return fmt.Sprintf("waiting for rank %d's %v: %v", e.Peer, e.Phase, e.Cause)
}

func (e *WaitError) Unwrap() error { return e.Cause }

func (Scatter) op() {}
func (Signal) op()  {}
func (Await) op()   {}
