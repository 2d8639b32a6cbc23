package wire

import (
	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/internal/dl"
)

// Describe returns a transport's library for the inventory, with the error that refused it, if any.
func Describe(c dl.Copy, err error) ep.Library {
	l := ep.Library{Path: c.Path, CUDA: c.CUDA, Headers: c.Headers}
	if c.Version != (dl.Version{}) {
		l.Version = c.Version.String()
	}
	if err != nil {
		l.Problem = err.Error()
	}
	return l
}
