// Package server offers a [generate.Generator] over HTTP, in each of the wire formats that format.go lists. It listens
// while the model loads, and says so at /health.
package server

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"strings"
	"sync/atomic"
	"time"

	"github.com/valyala/fasthttp"
	"go.opentelemetry.io/otel/trace"
	"golang.org/x/sync/semaphore"

	"github.com/shunt/shunt/engine"
	"github.com/shunt/shunt/generate"
	"github.com/shunt/shunt/internal/budget"
	"github.com/shunt/shunt/openai"
)

// The limits on a connection. docs/api.md states them.
const (
	maxHeaderBytes     = 32 << 10
	maxHeaderFields    = 128
	maxKeptHeaderBytes = 8 << 10  // a connection is closed after a request with more
	longHeadersBytes   = 32 << 20 // of all requests with more, together
	spareConnections   = 1024     // beyond one for each request that the engine can hold

	headerTimeout = time.Minute
	bodyTimeout   = 5 * time.Minute
	idleTimeout   = 15 * time.Minute // longer than that of load balancers, so that it is they who close
	// For a client to take any more of its reply. TCP tells of a slow reader's progress only in steps of up to a
	// sixteenth of its receive buffer.
	stallTimeout       = 5 * time.Minute
	stallTimeoutAtExit = time.Minute
)

var errHeadersTooLarge = &generate.Error{
	Status:  http.StatusRequestHeaderFieldsTooLarge,
	Message: fmt.Sprintf("the headers are larger than the limit of %d KiB, or %d fields", maxHeaderBytes>>10, maxHeaderFields),
}

// Config says how a server is reached.
type Config struct {
	// APIKeys, if there are any, guard every route but /health and /metrics. Keys share no cached prefixes.
	APIKeys []string
	// TLS, if set, makes the server speak HTTPS.
	TLS *tls.Config
	// AllowedOrigins are those whose pages may call the server. "*" stands for all. See [ParseOrigin].
	AllowedOrigins []string
	// AllowedHosts are the names by which the server may be called, besides localhost and any IP address. "*" stands for
	// all, which is the default unless the server listens on loopback and has no keys. See [ParseHost].
	AllowedHosts []string
	// Host, if the listener's address was given as a name, is that name. It is always allowed.
	Host string
	// ResponseStoreBytes is the memory for the responses that clients may fetch and go on from. With 0 none is stored.
	ResponseStoreBytes int64
	// Version is what /version reports.
	Version string
	// Log receives a line for each request, which holds none of its text. It may be nil.
	Log *slog.Logger
	// Tracer, if set, gets spans for each request that is logged and has passed the guards. They hold none of its text either.
	Tracer trace.Tracer
}

// Server is an HTTP server for one model.
type Server struct {
	config     Config
	routes     map[string]route
	keys       keyring
	sites      sites // set by Serve
	metrics    *metrics
	responses  *openai.Store                      // may be nil
	generator  atomic.Pointer[generate.Generator] // nil until Ready
	status     func() engine.Status               // set before generator
	modelLabel string                             // likewise; the model's name in metrics and traces
	started    time.Time

	open             connections
	longHeaders      *semaphore.Weighted
	intake           *budget.Intake
	decompressors    chan struct{} // a place for each that runs
	spareConnections int
	stall            time.Duration
}

// New returns a server that answers 503 until [Server.Ready].
func New(config Config) *Server {
	if config.Log == nil {
		config.Log = slog.New(slog.DiscardHandler)
	}
	return &Server{
		config: config, routes: routeTable(wireFormats), keys: newKeyring(config.APIKeys), metrics: newMetrics(), started: time.Now(),
		responses: openai.NewStore(config.ResponseStoreBytes),
		intake:    budget.NewIntake(intakeBytes, intakeGrace), decompressors: make(chan struct{}, maxDecompressors),
		longHeaders: semaphore.NewWeighted(longHeadersBytes), spareConnections: spareConnections, stall: stallTimeout,
	}
}

// Ready starts to answer with generator, and to publish its engine's status. It may be called once.
func (s *Server) Ready(generator *generate.Generator, status func() engine.Status) {
	s.status = status
	s.modelLabel = strings.ToValidUTF8(s.publicName(generator.Model().Name), "\ufffd")
	s.metrics.addModel(s.modelLabel, generator.Limits(), status)
	s.generator.Store(generator)
}

// Serve answers the listener's connections until ctx ends. It then takes no more requests, and returns nil once those
// that it took are finished. It closes the listener. It may be called once.
func (s *Server) Serve(ctx context.Context, l net.Listener) (err error) {
	if s.sites, err = newSites(s.config, l.Addr()); err != nil {
		return errors.Join(err, l.Close())
	}
	server := &fasthttp.Server{
		Handler:                      s.handle,
		HeaderReceived:               s.headersReceived,
		ExpectHandler:                s.answerExpect,
		ConnState:                    connStateChanged,
		ErrorHandler:                 s.handleUnreadable,
		Logger:                       connectionLog{s.config.Log},
		SecureErrorLogMessage:        true,
		NoDefaultServerHeader:        true,
		DisablePreParseMultipartForm: true,
		CloseOnShutdown:              true,
		ReduceMemoryUsage:            true,
		StreamRequestBody:            true,
		MaxRequestBodySize:           1, // for a stream, this is how much is read before the handler is called
		ReadBufferSize:               maxHeaderBytes,
		ReadTimeout:                  headerTimeout,
		IdleTimeout:                  idleTimeout,
	}
	accepting := make(chan struct{})
	served := make(chan error, 1)
	go func() {
		served <- server.Serve(&listener{Listener: l, server: s, admitting: ctx, accepting: accepting})
	}()
	<-accepting // before which Shutdown does nothing
	select {
	case err := <-served:
		return errors.Join(err, server.Shutdown())
	case <-ctx.Done():
		return errors.Join(server.Shutdown(), <-served)
	}
}

// handleUnreadable answers a request that could not be read. The connection is then closed.
func (s *Server) handleUnreadable(c *fasthttp.RequestCtx, err error) {
	x := s.newExchange(c)
	e := &generate.Error{Status: http.StatusBadRequest, Message: "the request is not valid HTTP"}
	if _, ok := errors.AsType[*fasthttp.ErrSmallBuffer](err); ok {
		e = errHeadersTooLarge
	} else if x.conn.admitting.Err() != nil {
		e = errStopping
	} else if isTimeout(err) {
		e.Status, e.Message = http.StatusRequestTimeout, fmt.Sprint("the request did not arrive within ", headerTimeout)
	}
	x.conn.unread.Store(true)
	x.fail(e)
	x.finish()
}

// connectionLog takes fasthttp's remarks on single connections, which the request log already covers.
type connectionLog struct{ log *slog.Logger }

func (l connectionLog) Printf(format string, args ...any) {
	l.log.Debug("connection", "remark", fmt.Sprintf(format, args...))
}
