//go:build !linux

package tier

import (
	"errors"
	"os"
)

func newSharedFile(int64) (*os.File, Handle, error) {
	return nil, Handle{}, errors.New("only on Linux can worker processes share it")
}

func advise([]byte) {}

func punchHole(*os.File, int64, int64) error { return errors.ErrUnsupported }
