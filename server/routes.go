package server

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"strings"

	"github.com/valyala/fasthttp"

	"github.com/shunt/shunt/generate"
)

// route is a path's handler. A handler that returns an error has written nothing.
type route struct {
	method string
	handle func(*exchange) error
	remove func(*exchange) error // if set, it handles DELETE
	open   bool                  // it is handled without a key
	quiet  bool                  // it is polled by machines, and is logged and counted only for a stranger or a fault of ours
	early  bool                  // it works before the model is ready

	errorBody func(*generate.Error) json.RawMessage // its format's
	idHeader  string                                // likewise
}

// handler returns nil for a method that the route does not take.
func (r route) handler(method string) func(*exchange) error {
	switch {
	case method == r.method, method == http.MethodHead && r.method == http.MethodGet:
		return r.handle
	case method == http.MethodDelete:
		return r.remove
	}
	return nil
}

func (r route) methods() string {
	if r.remove != nil {
		return r.method + ", " + http.MethodDelete
	}
	return r.method
}

// own are the server's own routes. Their errors have OpenAI's shape, as have those of a request with no route.
var own = wireFormat{errorBody: openAI.errorBody, routes: map[string]route{
	"/version": {method: http.MethodGet, handle: version, early: true},
	"/health":  {method: http.MethodGet, handle: health, open: true, quiet: true},
	"/metrics": {method: http.MethodGet, handle: scrape, open: true, quiet: true, early: true},
	"/status":  {method: http.MethodGet, handle: status, quiet: true},
	"/":        {method: http.MethodGet, handle: page, open: true, early: true},
	"/v1":      {method: http.MethodGet, handle: toPage, open: true, early: true},

	"/reset_prefix_cache": {method: http.MethodPost, handle: resetPrefixCache},
}}

var (
	errLoading  = &generate.Error{Status: http.StatusServiceUnavailable, Message: "the model is loading", Code: "model_loading"}
	errStopping = &generate.Error{Status: http.StatusServiceUnavailable, Message: "the server is stopping", Code: "server_stopping"}
)

func (s *Server) handle(c *fasthttp.RequestCtx) {
	x := s.newExchange(c)
	defer func() {
		if p := recover(); p != nil { // fasthttp would let it end the process
			x.fail(&generate.Error{Status: http.StatusInternalServerError, Message: fmt.Sprint("internal error: ", p)})
		}
		if x.bodyUnread {
			x.conn.unread.Store(true)
		}
		// fasthttp keeps the memory of a request's headers for the connection's next.
		if h := &c.Request.Header; x.bodyUnread || len(h.RawHeaders()) > maxKeptHeaderBytes || h.Len() > maxHeaderFields {
			c.SetConnectionClose()
		}
		if !c.Response.IsBodyStream() { // a stream finishes when it is closed
			x.finish()
		}
	}()
	if err := x.dispatch(); err != nil {
		x.fail(err)
	}
}

func (x *exchange) dispatch() error {
	path := cmp.Or(strings.TrimSuffix(string(x.http.Path()), "/"), "/")
	path, x.parameter = x.match(path)
	r, found := x.routes[path]
	if found {
		x.route, x.quiet, x.errorBody = path, r.quiet, r.errorBody
	}
	if r.idHeader != "" {
		x.http.Response.Header.Set(r.idHeader, x.id)
	}
	if err := x.sites.check(&x.http.Request.Header); err != nil {
		return err
	}
	if preflight := x.allowOrigin(); preflight {
		return nil
	}
	if !r.open {
		if err := x.authorize(); err != nil {
			return err
		}
		x.open.setIdle(x.conn, false)
	}
	if err := checkSizes(&x.http.Request.Header); err != nil {
		return err
	}
	handle := r.handler(string(x.http.Method()))
	switch {
	case !found:
		return noRoute(path)
	case handle == nil:
		x.http.Response.Header.Set("Allow", r.methods())
		return &generate.Error{Status: http.StatusMethodNotAllowed, Message: path + " takes " + r.methods()}
	case x.generator == nil && !r.early:
		return errLoading
	}
	return handle(x)
}

// match returns the key in routes that a path would have, and what stands for its parameter. A model's name may hold slashes.
func (s *Server) match(path string) (key, parameter string) {
	if name, ok := strings.CutPrefix(path, "/v1/models/"); ok {
		return modelPath, name
	}
	if id, ok := strings.CutPrefix(path, "/v1/responses/"); ok && s.routes[path].handle == nil && !strings.Contains(id, "/") {
		return responsePath, id
	}
	return path, ""
}

func version(x *exchange) error {
	return x.send(json.Marshal(map[string]string{"version": x.config.Version}))
}

func health(x *exchange) error { return x.send([]byte(`{"status":"ok"}`), nil) }

func resetPrefixCache(x *exchange) error {
	return x.withBody(func(ctx context.Context, _ []byte) error {
		return x.send([]byte(`{"success":true}`), x.generator.ResetPrefixCache(ctx, x.tenant))
	})
}
