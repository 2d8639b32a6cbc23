package openai

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"

	"github.com/shunt/shunt/engine"
)

// statusClientLeft is nginx's code for a request that its client gave up. It shows in logs and metrics only.
const statusClientLeft = 499

const (
	codeTooLong = "context_length_exceeded" // by which agents know to shorten their history
	codeFailed  = "generation_failed"
)

// Error is a failed request. As JSON it is the body that OpenAI sends for one.
type Error struct {
	Status  int // the HTTP status
	Message string
	Param   string // the field at fault, if there is one
	Code    string // a stable name for the cause, if it has one
}

func (e *Error) Error() string { return e.Message }

// MarshalJSON implements json.Marshaler.
func (e *Error) MarshalJSON() ([]byte, error) {
	kind := "invalid_request_error"
	switch {
	case e.Status == http.StatusTooManyRequests:
		kind = "rate_limit_error"
	case e.Status >= http.StatusInternalServerError:
		kind = "server_error"
	}
	return json.Marshal(dict{
		"error": dict{"message": e.Message, "type": kind, "param": orNull(e.Param), "code": orNull(e.Code)},
	})
}

// AsError gives any error of this package or of the engine its place in the API.
// Status 503 means that the engine has stopped; 500, that this request alone has failed.
func AsError(err error) *Error {
	if e, ok := errors.AsType[*Error](err); ok {
		return e
	}
	if e, ok := errors.AsType[*engine.RequestError](err); ok {
		return invalid(e.Param, "%s", e.Reason)
	}
	if errors.Is(err, engine.ErrQueueFull) {
		return &Error{Status: http.StatusTooManyRequests, Message: "the queue is full; try again shortly", Code: "queue_full"}
	}
	if errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded) {
		return &Error{Status: statusClientLeft, Message: "the request was cancelled", Code: "cancelled"}
	}
	if errors.Is(err, engine.ErrClosed) {
		return &Error{Status: http.StatusServiceUnavailable, Message: err.Error(), Code: "engine_stopped"}
	}
	return &Error{Status: http.StatusInternalServerError, Message: err.Error(), Code: codeFailed}
}

// invalid refuses a field. The message is a sentence whose subject is param.
func invalid(param, format string, args ...any) *Error {
	subject := param
	if subject == "" {
		subject = "the body"
	}
	return &Error{Status: http.StatusBadRequest, Param: param, Message: subject + " " + fmt.Sprintf(format, args...)}
}

// contain turns a panic into the failure of the one request that caused it. It must be deferred.
func contain(err *error) {
	if p := recover(); p != nil {
		*err = &Error{Status: http.StatusInternalServerError, Message: fmt.Sprint("internal error: ", p), Code: "internal_error"}
	}
}
