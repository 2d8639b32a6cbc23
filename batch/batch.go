// Package batch runs a file of OpenAI Batch lines and writes one result line for each, in the same order.
//
// The output file is the only record of a job. Each result's id is derived from its request, so a later run can
// tell how far the job got, and whether the file is this job's at all.
package batch

import (
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"sync/atomic"
)

// Config describes a job.
type Config struct {
	// Input and Output are paths, or "-" for Stdin and Stdout. The input may be gzip or zstd.
	// The output is, if its name ends in .gz or .zst.
	Input, Output string
	Stdin         io.Reader
	Stdout        io.Writer

	// Model is the model's name. Results that were made under another are not carried on.
	Model string
	// Overwrite lets Run discard whatever the output file holds.
	Overwrite bool
}

// Progress is how far a job has got.
type Progress struct {
	Total   int64 // the requests in the input, or -1 while that is not known
	Written int64 // the results in the output
	Resumed int64 // those of Written that an earlier run made
	Failed  int64 // those of Written that are errors

	// This run's work, whether or not its results have had their turn to be written.
	Answered, PromptTokens, OutputTokens int64
}

// Job is an input and an output that is known to belong to it.
type Job struct {
	src      *source
	out      *output
	input    *os.File // set if we opened it
	counting sync.WaitGroup

	resumed                              int64
	total, written, failed               atomic.Int64
	answered, promptTokens, outputTokens atomic.Int64
}

// Open opens a job's files, and passes over the requests whose results the output already holds.
// It destroys nothing, and needs no model, so a mistake shows before one is loaded.
func Open(cfg Config) (_ *Job, err error) {
	j := new(Job)
	j.total.Store(-1)
	defer func() {
		if err != nil {
			err = errors.Join(err, j.Close())
		}
	}()

	in := cfg.Stdin
	if cfg.Input != "-" {
		if j.input, err = os.Open(cfg.Input); err != nil {
			return nil, err
		}
		in = j.input
	}
	info := statOf(in)
	if info != nil && info.IsDir() {
		return nil, fmt.Errorf("the input, %s, is a folder", cfg.Input)
	}
	if j.src, err = newSource(in, cfg.Model); err != nil {
		return nil, err
	}
	if j.out, err = openOutput(cfg.Output, cfg.Stdout); err != nil {
		return nil, err
	}
	regular := info != nil && info.Mode().IsRegular()
	if regular && os.SameFile(info, statOf(j.out.w)) {
		return nil, errors.New("the input and the output are the same file")
	}
	if j.out.regular && !cfg.Overwrite {
		done, failed, err := j.out.resume(j.src)
		if err != nil {
			return nil, err
		}
		j.resumed = done
		j.written.Store(done)
		j.failed.Store(failed)
	}
	if regular && j.input != nil {
		j.counting.Go(func() { j.count(io.NewSectionReader(j.input, 0, info.Size())) })
	}
	return j, nil
}

func statOf(stream any) os.FileInfo {
	f, ok := stream.(*os.File)
	if !ok {
		return nil
	}
	info, _ := f.Stat() // without it the file is treated as a pipe
	return info
}

// count finds the total ahead of the run. An input that cannot be read is for the run to report.
func (j *Job) count(r io.Reader) {
	s, err := newScanner(r)
	if err != nil {
		return
	}
	defer s.release()
	n := int64(-1)
	for ; err == nil; n++ {
		_, err = s.next()
	}
	if errors.Is(err, io.EOF) {
		j.total.CompareAndSwap(-1, n)
	}
}

// Complete reports, before Run, whether an earlier run has left nothing to do.
func (j *Job) Complete() bool {
	if j.resumed == 0 {
		return false
	}
	_, err := j.src.peek()
	return errors.Is(err, io.EOF)
}

// Progress may be called at any time, from any goroutine.
func (j *Job) Progress() Progress {
	return Progress{
		Total: j.total.Load(), Written: j.written.Load(), Resumed: j.resumed, Failed: j.failed.Load(),
		Answered: j.answered.Load(), PromptTokens: j.promptTokens.Load(), OutputTokens: j.outputTokens.Load(),
	}
}

// Close puts the results on disk and closes the files that Open opened.
func (j *Job) Close() error {
	var err error
	if j.input != nil {
		err = j.input.Close()
	}
	j.counting.Wait()
	if j.out != nil {
		err = errors.Join(err, j.out.close())
	}
	return err
}
