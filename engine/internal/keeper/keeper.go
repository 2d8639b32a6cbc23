// Package keeper lets the leader use the host memory and the disk of every node. The leader knows where each entry lies, and each
// node's process moves its own bytes:
//
//	leader                              a node's process
//	Store: kvcache.Tiers  -- orders ->  Keeper: tier.Memory, tier.Drive, transfer.Mover
//
// Orders are calls of net/rpc: over TLS, or over a pipe for the leader's own node.
//
// An order whose connection breaks may still be running, so nobody may use its entries again. The leader gives up the whole Store,
// and a Keeper answers a new connection only when all orders of the last have ended.
package keeper

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"errors"
	"log/slog"
	"net"
	"sync"
	"time"

	"github.com/shunt/shunt/engine/internal/tier"
	"github.com/shunt/shunt/engine/internal/transfer"
	"github.com/shunt/shunt/internal/cluster/pinned"
)

// Keeper is what one node has of the cache below the devices. It outlives the node's workers.
type Keeper struct {
	Memory    *tier.Memory
	Folder    *tier.Folder // nil without a disk
	DiskBytes int64
	Mover     *transfer.Mover // nil without transfers
	Log       *slog.Logger

	listener net.Listener

	mu      sync.Mutex
	session *session // the last
	closed  bool
}

// handshakePatience is how long a caller may take to prove the key.
const handshakePatience = 10 * time.Second

// credentials serve both sides. The key reaches the leader in the Memory's Handle, by way of the node's workers.
func credentials(key string) (*tls.Config, error) {
	seed := sha256.Sum256([]byte(key))
	return pinned.Shared(seed[:])
}

// Listen begins to take orders from another node, and completes the Memory's Handle. Close closes the listener.
func (k *Keeper) Listen(listener net.Listener) error {
	handle := &k.Memory.Handle
	k.listener, handle.Keeper, handle.Key = listener, listener.Addr().String(), rand.Text()
	secure, err := credentials(handle.Key)
	if err != nil {
		return err
	}
	go func() {
		for {
			if plain, err := listener.Accept(); err == nil {
				go k.greet(tls.Server(plain, secure))
			} else if errors.Is(err, net.ErrClosed) {
				return
			} else {
				time.Sleep(100 * time.Millisecond) // the process may be out of files for now
			}
		}
	}()
	return nil
}

func (k *Keeper) greet(conn *tls.Conn) {
	ctx, cancel := context.WithTimeout(context.Background(), handshakePatience)
	defer cancel()
	if conn.HandshakeContext(ctx) != nil {
		_ = conn.NetConn().Close() // it is a stranger's
		return
	}
	k.serve(abrupt{conn})
}

// abrupt closes without TLS's farewell, which would wait for a node that has fallen silent.
type abrupt struct{ *tls.Conn }

func (a abrupt) Close() error { return a.NetConn().Close() }

// serve takes a connection's orders, in place of those of the last.
func (k *Keeper) serve(conn net.Conn) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.closed {
		_ = conn.Close() // nothing has been said on it
		return
	}
	k.session = startSession(k, conn, k.session)
}

// Close ends all orders. It frees the memory if so told, and only if nothing can still copy to it. It does nothing for a nil Keeper.
func (k *Keeper) Close(freeMemory bool) error {
	if k == nil {
		return nil
	} else if k.listener != nil {
		_ = k.listener.Close() // nothing is lost with it
	}
	k.mu.Lock()
	k.closed = true
	last := k.session
	k.mu.Unlock()
	k.Mover.Close()
	if last != nil {
		select {
		case <-last.stop():
		case <-time.After(3 * time.Second):
			return errors.New("the disk of the cache does not answer, and was left as it is")
		}
	}
	if !freeMemory {
		return k.Folder.Close()
	}
	return errors.Join(k.Folder.Close(), k.Memory.Close())
}
