package batch

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"strings"
)

// ErrForeignOutput is wrapped by the error that refuses an output file which holds anything but this job's results.
var ErrForeignOutput = errors.New("the output file does not belong to this input and model")

// resume holds the file's results to the items of src, one for one, and leaves src at the first item without one.
// It returns how many there are, and how many of them are errors.
func (o *output) resume(src *source) (done, failed int64, err error) {
	info, err := o.file.Stat()
	if err != nil || info.Size() == 0 {
		return 0, 0, err
	}
	if o.size, err = wholeUnits(o.codec, io.NewSectionReader(o.file, 0, info.Size())); err != nil {
		return 0, 0, o.foreign("%v", err)
	}
	if o.size > 0 {
		if done, failed, err = o.match(src); err != nil {
			return 0, 0, err
		}
	}
	if o.size < info.Size() {
		err = o.matchTorn(src, io.NewSectionReader(o.file, o.size, info.Size()-o.size), done)
	}
	return done, failed, err
}

// wholeUnits returns where the last whole unit ends.
func wholeUnits(c codec, file *io.SectionReader) (end int64, err error) {
	r := bufio.NewReaderSize(file, 64<<10)
	for {
		if err := c.skip(r); errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
			return end, nil
		} else if err != nil {
			return 0, err
		}
		read, _ := file.Seek(0, io.SeekCurrent) // cannot fail on a section
		end = read - int64(r.Buffered())
	}
}

func (o *output) match(src *source) (done, failed int64, err error) {
	text, err := o.codec.reader(io.NewSectionReader(o.file, 0, o.size))
	if err != nil {
		return 0, 0, o.foreign("%v", err)
	}
	defer func() { _ = text.Close() }()
	for r := bufio.NewReaderSize(text, 64<<10); ; done++ {
		line, err := r.ReadString('\n')
		if line == "" && errors.Is(err, io.EOF) {
			return done, failed, nil
		} else if err != nil {
			return 0, 0, o.foreign("its line %d cannot be read: %v", done+1, err)
		}
		it, err := o.expected(src.next, done)
		if err != nil {
			return 0, 0, err
		}
		if !strings.HasPrefix(line, it.resultStart()) {
			return 0, 0, o.mismatch(done, it)
		}
		if !strings.HasSuffix(strings.TrimRight(line, space), `"error":null}`) {
			failed++
		}
	}
}

// matchTorn checks that whatever can be read of a unit that was cut short begins the next result.
func (o *output) matchTorn(src *source, torn io.Reader, done int64) error {
	it, err := o.expected(src.peek, done)
	if err != nil {
		return err
	}
	start := make([]byte, len(it.resultStart()))
	n := 0
	if text, err := o.codec.reader(torn); err == nil {
		n, _ = io.ReadFull(text, start) // it is known to end early
		_ = text.Close()
	}
	if !strings.HasPrefix(it.resultStart(), string(start[:n])) {
		return o.mismatch(done, it)
	}
	return nil
}

func (o *output) expected(next func() (*item, error), done int64) (*item, error) {
	it, err := next()
	if errors.Is(err, io.EOF) {
		return nil, o.foreign("it has more lines than the input's %d requests", done)
	}
	return it, err
}

func (o *output) mismatch(done int64, it *item) error {
	return o.foreign("its line %d is not the result of the input's line %d", done+1, it.line)
}

func (o *output) foreign(format string, args ...any) error {
	return fmt.Errorf("%w: %s: %s", ErrForeignOutput, o.file.Name(), fmt.Sprintf(format, args...))
}
