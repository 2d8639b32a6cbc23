// Package protocol is what the leader and its ranks say to each other. A rank in the leader's process gets the messages as
// they are, and a worker process gets them encoded.
//
//	worker                leader
//	Offer      ------->             its device and transport
//	           <-------   Load      the plan
//	Ready      ------->             the weights are loaded and the programs recorded
//	           <-------   Forward   for each step
//	           <-------   Sample
//	Result     ------->
//	           <-------   Finish    when the engine ends in order
//	Finish     ------->
//
// Between steps the leader may send a kvcache.Swap, which the worker answers with a Swapped whenever it has ended.
// A worker may send a Failure at any time, and an Audit once after Ready.
//
// A step is two messages so that its forward pass can be queued before the tokens of the step before it are known. No message
// shares memory that its sender will change.
package protocol

import (
	"errors"

	"github.com/shunt/shunt/engine/internal/plan"
	"github.com/shunt/shunt/engine/internal/tier"
	"github.com/shunt/shunt/internal/modeldir"
	"github.com/shunt/shunt/ops"
)

// Offer is what the leader needs to plan a rank's memory.
type Offer struct {
	ops.Info
	Domains  []int       // its transport's
	HostTier tier.Handle // its node's; zero for the leader's
}

// Load tells every worker the plan, and which model it must find in its folder.
type Load struct {
	Plan       *plan.Plan
	Model      modeldir.Manifest
	DraftModel modeldir.Manifest                    // if Drafter names one
	Overrides  string                               // of its config
	Precision  struct{ Quantization, Cache string } // a models.Precision
	Drafter    Drafter
	Vocab      int // the rows of the head that are tokens
	HostTier   tier.Handle
	HostNodes  []int // by rank; equal for those that share their host memory
}

// Ready says that a worker can take steps.
type Ready struct {
	Transport     string
	Files         modeldir.Report
	HostTier      tier.Handle // of the memory that it has mapped, if any
	WhyNoHostTier string
}

// Audit completes a worker's report on its files, once it has read all of them.
type Audit struct{ Files modeldir.Report }

// Swapped says that a rank has ended its oldest swap of a direction.
type Swapped struct {
	Out     bool
	Crowded bool // after a swap out: its node is short of memory
}

// Finish follows the last step of an engine that ends in order. A worker sends it back when it has no work left.
type Finish struct{}

// Failure is a rank's error.
type Failure struct { //nolint:errname // it is named as the other messages are
	Text string
	Echo bool // it is an ops.ErrPeerFailed, so another rank has the cause
	// If it is an ops.ExchangeError:
	Phase string
	Peer  int
	Late  bool // the peer's signal did not come
}

func (f Failure) Error() string { return f.Text }

// Is lets an echo still be an ops.ErrPeerFailed in the leader's process.
func (f Failure) Is(target error) bool { return f.Echo && target == ops.ErrPeerFailed }

// Describe returns what the leader needs to know of a rank's error.
func Describe(err error) Failure {
	if f, ok := errors.AsType[Failure](err); ok {
		return f
	}
	f := Failure{Text: err.Error(), Echo: errors.Is(err, ops.ErrPeerFailed)}
	if wait, ok := errors.AsType[*ops.ExchangeError](err); ok {
		f.Phase, f.Late, f.Peer = wait.Phase.String(), errors.Is(err, ops.ErrTimeout), wait.Peer
	}
	return f
}

// Conn carries encoded messages, whole and in order. It is engine.Conn.
type Conn interface {
	Send(message []byte) error
	Receive() ([]byte, error)
}

// Send encodes a message and sends it.
func Send(c Conn, message any) error {
	data, err := Encode(message)
	if err != nil {
		return err
	}
	return c.Send(data)
}

// Receive waits for the next message.
func Receive(c Conn) (any, error) {
	data, err := c.Receive()
	if err != nil {
		return nil, err
	}
	return Decode(data)
}
