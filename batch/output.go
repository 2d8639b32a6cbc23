package batch

import (
	"errors"
	"fmt"
	"io"
	"os"
)

// output is where results go: a regular file, which can be resumed, or a stream.
type output struct {
	w     io.Writer
	codec codec
	file  *os.File // set if we opened it
	// regular says that file can be read back and cut. size is then the end of its last whole unit.
	regular bool
	size    int64
}

// openOutput opens and locks the output, and changes nothing in it.
func openOutput(path string, stdout io.Writer) (*output, error) {
	if path == "-" {
		return &output{w: stdout, codec: plainCodec{}}, nil
	}
	o := &output{codec: codecFor(path), regular: true}
	flags := os.O_RDWR | os.O_CREATE | os.O_APPEND
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
		o.regular, flags = false, os.O_WRONLY
	}
	f, err := os.OpenFile(path, flags, 0o666)
	if err != nil {
		return nil, err
	}
	o.w, o.file = f, f
	if o.regular && !tryLock(f) {
		return nil, errors.Join(fmt.Errorf("another run is writing %s", path), f.Close())
	}
	return o, nil
}

// trim drops whatever follows the last whole unit.
func (o *output) trim() error {
	if !o.regular {
		return nil
	}
	return o.file.Truncate(o.size)
}

// write appends whole lines. If it fails, a regular file is left as it was.
func (o *output) write(lines []byte) error {
	unit, err := o.codec.encode(lines)
	if err != nil {
		return err
	}
	if _, err := o.w.Write(unit); err != nil {
		return errors.Join(fmt.Errorf("writing results: %w", err), o.trim())
	}
	o.size += int64(len(unit))
	return nil
}

func (o *output) close() error {
	if o.file == nil {
		return nil
	}
	var err error
	if o.regular {
		err = o.file.Sync()
	}
	return errors.Join(err, o.file.Close())
}
