package kvevents

import (
	"errors"
	"sync"
	"unsafe"

	"github.com/shunt/shunt/engine/internal/kvcache"
)

// mostBacklogBytes is that of about 2.5 million tokens.
const mostBacklogBytes = 16 << 20

var errTooSlow = errors.New("it reads too slowly")

// backlog is the changes that wait for one subscriber.
type backlog struct {
	ready    chan struct{}
	overflow func(error)

	mu      sync.Mutex
	changes []kvcache.Changes
	bytes   int
}

// add lets the last changes exceed the limit, since one large step says nothing of the subscriber.
func (b *backlog) add(changes kvcache.Changes) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.bytes >= mostBacklogBytes {
		b.overflow(errTooSlow)
		return
	}
	const keyBytes = int(unsafe.Sizeof(kvcache.Key{}))
	b.changes = append(b.changes, changes)
	b.bytes += int(unsafe.Sizeof(changes)) + int(unsafe.Sizeof(kvcache.Eviction{}))*cap(changes.Evicted)
	for _, run := range changes.Used {
		b.bytes += int(unsafe.Sizeof(run)) + keyBytes*(1+cap(run.Keys)) + 4*cap(run.Tokens) + len(run.Salt)
	}
	select {
	case b.ready <- struct{}{}:
	default:
	}
}

func (b *backlog) take() (changes []kvcache.Changes) {
	b.mu.Lock()
	defer b.mu.Unlock()
	changes, b.changes, b.bytes = b.changes, nil, 0
	return changes
}
