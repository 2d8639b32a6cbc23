package ops

import (
	"fmt"
	"iter"
)

// Entries pairs entries of some tensors, such as pages of a KV cache, with host memory that need not be pinned.
type Entries struct {
	Tensors []Tensor // the first axis of each is its entries
	Indexes []int32
	Host    [][]byte // for each index, that entry of all the tensors, one after another
}

// Pieces yields each entry of each tensor, and its place in host memory.
func (e Entries) Pieces() iter.Seq2[Tensor, []byte] {
	return func(yield func(Tensor, []byte) bool) {
		for i, index := range e.Indexes {
			host := e.Host[i]
			for _, t := range e.Tensors {
				entry := t.At(int(index))
				if !yield(entry, host[:entry.Size()]) {
					return
				}
				host = host[entry.Size():]
			}
		}
	}
}

// Swapper copies between a back end's tensors and host memory while the back end does other work, and in no order with that.
// Its calls return when the copy is done. SwapLanes of them may run at once, and more wait. None may outlast the back end.
type Swapper interface {
	SwapOut(e Entries) error // to host memory
	SwapIn(e Entries) error
}

// The staging tensor of a Swapper is U8 [SwapLanes, SwapLaneBytes].
const (
	SwapLanes     = 16
	SwapLaneBytes = 4 << 20
)

// SwapOpener is a Backend whose tensors are not in host memory. OpenSwapper may compile and allocate, as Record does.
type SwapOpener interface {
	OpenSwapper(staging Tensor) (Swapper, error)
}

// OpenSwapper returns a back end's Swapper, which uses a tensor of that back end for staging.
func OpenSwapper(b Backend, staging Tensor) (Swapper, error) {
	if opener, ok := b.(SwapOpener); ok {
		return opener.OpenSwapper(staging)
	} else if staging.Host == nil {
		return nil, fmt.Errorf("the back end of %s cannot copy beside its other work", b.Info().Device)
	}
	return hostSwapper{}, nil
}

type hostSwapper struct{}

func (hostSwapper) SwapOut(e Entries) error {
	for entry, host := range e.Pieces() {
		copy(host, entry.Host)
	}
	return nil
}

func (hostSwapper) SwapIn(e Entries) error {
	for entry, host := range e.Pieces() {
		copy(entry.Host, host)
	}
	return nil
}
