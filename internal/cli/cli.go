// Package cli is shunt's command line, and the one place that picks a back end and a transport.
package cli

import (
	"context"
	"io"
	"log/slog"
	"os"
)

// defaultModel is small enough for a laptop, and has experts.
const defaultModel = "ibm-granite/granite-3.1-1b-a400m-instruct"

// environment is what a command has of the outside world. Results go to stdout; logs and progress go to stderr.
type environment struct {
	stdin          io.Reader
	stdout, stderr io.Writer
	log            *slog.Logger
}

// fetch returns the folder of a model.
func (*environment) fetch(_ context.Context, model string, _ bool) (dir string, err error) {
	_, err = os.Stat(model)
	return model, err
}
