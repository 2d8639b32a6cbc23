//go:build !linux

package peer

import (
	"errors"
	"os"
)

func createShared() (file *os.File, path string, remove func() error, err error) {
	if file, err = os.CreateTemp("", "shunt-window-"); err != nil {
		return nil, "", nil, err
	}
	return file, file.Name(), func() error { return errors.Join(file.Close(), os.Remove(file.Name())) }, nil
}
