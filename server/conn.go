package server

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
)

// listener gives fasthttp connections of type *conn.
type listener struct {
	net.Listener
	server    *Server
	admitting context.Context // ends when the server takes no more requests
	accepting chan struct{}   // closed by the first Accept
	once      sync.Once
}

// Accept waits out a lack of descriptors, which would otherwise end the server.
func (l *listener) Accept() (net.Conn, error) {
	l.once.Do(func() { close(l.accepting) })
	for {
		c, err := l.Listener.Accept()
		if errors.Is(err, syscall.EMFILE) || errors.Is(err, syscall.ENFILE) {
			l.server.config.Log.Warn("cannot accept connections; raise the limit with ulimit -n", "error", err)
			time.Sleep(time.Second)
			continue
		} else if err != nil {
			return nil, err
		}
		if config := l.server.config.TLS; config != nil {
			c = tls.Server(c, config)
		}
		return &conn{Conn: c, stall: l.server.stall, admitting: l.admitting}, nil
	}
}

// conn adds what fasthttp lacks for long replies: it notices a client that leaves, and drops one that stops reading.
type conn struct {
	net.Conn
	stall     time.Duration
	admitting context.Context
	ahead     []byte      // what watch read: the start of the next request
	unread    atomic.Bool // the client may still be sending a request that was refused
}

// maxAhead bounds what watch keeps. A client that pipelines more is noticed to have left only when a write fails.
const maxAhead = 64 << 10

// watch calls left if the client closes the connection. Nothing else may read until stop has returned.
// It reads, and does not peek at the socket, because under TLS a goodbye arrives as data.
func (c *conn) watch(left func()) (stop func()) {
	_ = c.SetReadDeadline(time.Time{}) // fails only if the connection is closed, which the read finds
	done := make(chan struct{})
	go func() {
		defer close(done)
		var buf [512]byte
		for len(c.ahead) < maxAhead {
			n, err := c.Conn.Read(buf[:])
			c.ahead = append(c.ahead, buf[:n]...)
			if err != nil {
				if !errors.Is(err, os.ErrDeadlineExceeded) {
					left()
				}
				return
			}
		}
	}()
	return func() {
		c.interruptRead()
		<-done
		_ = c.SetReadDeadline(time.Now().Add(readTimeout))
	}
}

func (c *conn) interruptRead() { _ = c.SetReadDeadline(time.Unix(1, 0)) }

// Read gives up once admission ends, so that a request which is slow to arrive does not hold up the exit.
func (c *conn) Read(p []byte) (int, error) {
	if c.admitting.Err() != nil {
		return 0, os.ErrDeadlineExceeded
	}
	if len(c.ahead) == 0 {
		defer context.AfterFunc(c.admitting, c.interruptRead)()
		return c.Conn.Read(p)
	}
	n := copy(p, c.ahead)
	c.ahead = c.ahead[n:]
	return n, nil
}

// Write gives each piece its own deadline, so that a reply may take any time as long as it moves.
func (c *conn) Write(p []byte) (written int, err error) {
	const piece = 64 << 10
	for written < len(p) && err == nil {
		var n int
		if err = c.SetWriteDeadline(time.Now().Add(c.stall)); err == nil {
			n, err = c.Conn.Write(p[written:min(len(p), written+piece)])
		}
		written += n
	}
	return written, err
}

// Close lets a refused client finish sending. Closing on unread data resets the connection, and the client would see
// that in place of the refusal.
func (c *conn) Close() error {
	if half, ok := c.Conn.(interface{ CloseWrite() error }); ok && c.unread.Swap(false) {
		if half.CloseWrite() == nil && c.SetReadDeadline(time.Now().Add(2*time.Second)) == nil {
			_, _ = io.Copy(io.Discard, c.Conn) // however it ends, we close
		}
	}
	return c.Conn.Close()
}
