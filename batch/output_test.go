package batch

import (
	"context"
	"errors"
	"io"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/shunt/shunt/engine"
	"github.com/shunt/shunt/internal/e2e/scripted"
)

// A kill or a full disk leaves some prefix of the output.
func TestCarriesOnFromAnyCut(t *testing.T) {
	for _, name := range []string{"out.jsonl", "out.jsonl.gz", "out.jsonl.zst"} {
		config := files(t, "", name)
		var ends []int // of the units, with one result each
		for n := 1; n <= 3; n++ {
			write(t, config.Input, numbered(n))
			if _, err := runJob(t.Context(), config, parrot()); err != nil {
				t.Fatal(err)
			}
			ends = append(ends, len(read(t, config.Output)))
		}
		full, kept := read(t, config.Output), 0
		for cut := range len(full) + 1 {
			if cut == ends[kept] {
				kept++
			}
			if near := kept > 0 && cut-ends[kept-1] < 6 || kept < 3 && ends[kept]-cut < 6; !near && cut%53 != 0 {
				continue
			}
			write(t, config.Output, full[:cut])
			p, err := runJob(t.Context(), config, parrot())
			if err != nil || p.Resumed != int64(kept) || p.Answered != int64(3-kept) {
				t.Fatalf("%s cut at %d of %v: %+v, %v", name, cut, ends, p, err)
			}
			checkNumbered(t, results(t, config.Output), 3)
		}
	}
}

func TestCarriesOnAfterAnInterruption(t *testing.T) {
	for _, want := range []error{context.Canceled, engine.ErrClosed} {
		config := files(t, numbered(300), "out.jsonl.gz")
		ctx, cancel := context.WithCancel(t.Context())
		var submitted atomic.Int64
		e := &scripted.Engine{Script: func(r engine.Request) ([]int32, error) {
			if submitted.Add(1) < 100 {
				return parrot().Script(r)
			} else if errors.Is(want, context.Canceled) {
				cancel()
			}
			return nil, want
		}}
		first, err := runJob(ctx, config, e)
		if cancel(); !errors.Is(err, want) {
			t.Fatalf("got %v, want %v", err, want)
		}
		second, err := runJob(t.Context(), config, parrot())
		if err != nil || second.Resumed != first.Written || second.Failed != 0 || second.Total != 300 {
			t.Fatalf("after %+v came %+v and %v", first, second, err)
		}
		checkNumbered(t, results(t, config.Output), 300)
	}
}

func TestFailedWriteEndsTheRun(t *testing.T) {
	r, w := io.Pipe()
	full := errors.New("no space left")
	r.CloseWithError(full)
	p, err := runJob(t.Context(), Config{Input: "-", Output: "-", Stdin: strings.NewReader(numbered(500)), Stdout: w}, parrot())
	if !errors.Is(err, full) || p.Written != 0 {
		t.Errorf("got %+v and %v", p, err)
	}
}

func TestForeignOutputIsKept(t *testing.T) {
	own := files(t, numbered(3), "out.jsonl")
	if _, err := runJob(t.Context(), own, parrot()); err != nil {
		t.Fatal(err)
	}
	done := read(t, own.Output)
	for name, c := range map[string]struct{ input, model, file, content string }{
		"another input":  {strings.Replace(numbered(3), `"prompt":"2"`, `"prompt":"3"`, 1), "tiny", "out.jsonl", done},
		"a shorter one":  {numbered(2), "tiny", "out.jsonl", done},
		"another model":  {numbered(3), "other", "out.jsonl", done},
		"notes":          {numbered(3), "tiny", "out.jsonl", "my notes"},
		"notes after":    {numbered(4), "tiny", "out.jsonl", done + "my notes"},
		"not gzip":       {numbered(3), "tiny", "out.gz", "x"},
		"not zstd":       {numbered(3), "tiny", "out.zst", done},
		"the input twin": {numbered(3), "tiny", "out.jsonl", numbered(3)},
	} {
		config := files(t, c.input, c.file)
		config.Model = c.model
		write(t, config.Output, c.content)
		if _, err := runJob(t.Context(), config, parrot()); !errors.Is(err, ErrForeignOutput) || read(t, config.Output) != c.content {
			t.Errorf("%s: got %v, and the file holds %.80q", name, err, read(t, config.Output))
		}
		config.Overwrite = true
		if p, err := runJob(t.Context(), config, parrot()); err != nil || len(results(t, config.Output)) != int(p.Total) {
			t.Errorf("%s: overwriting gave %+v and %v", name, p, err)
		}
	}

	// The same requests, saved in another way, are the same input.
	write(t, own.Input, bom+"[ "+strings.ReplaceAll(strings.TrimSpace(numbered(3)), "\n", ",\r\n")+"]")
	job, err := Open(own)
	if err != nil {
		t.Fatal(err)
	}
	defer job.Close()
	if !job.Complete() {
		t.Error("the job is not seen to be complete")
	}
	if _, err := Open(own); err == nil || !strings.Contains(err.Error(), "another run") {
		t.Errorf("a second run on one output gave %v", err)
	}
}

func TestInputIsNeverTheOutput(t *testing.T) {
	config := files(t, numbered(1), "in.jsonl")
	config.Overwrite = true
	if _, err := runJob(t.Context(), config, parrot()); err == nil || read(t, config.Input) != numbered(1) {
		t.Errorf("got %v, and the input holds %q", err, read(t, config.Input))
	}
}

// FuzzUnits checks that whatever an output file holds, its whole units end inside it and are whole by themselves.
func FuzzUnits(f *testing.F) {
	codecs := []codec{plainCodec{}, new(gzipCodec), new(zstdCodec)}
	for _, c := range codecs {
		unit, _ := c.encode([]byte(numbered(2)))
		f.Add(string(unit) + string(unit[:20]))
	}
	f.Fuzz(func(t *testing.T, file string) {
		for _, c := range codecs {
			measure := func(size int64) (int64, error) {
				return wholeUnits(c, io.NewSectionReader(strings.NewReader(file), 0, size))
			}
			end, err := measure(int64(len(file)))
			if again, err2 := measure(end); err == nil && (end > int64(len(file)) || again != end || err2 != nil) {
				t.Errorf("%T: the units end at %d, and then at %d with %v", c, end, again, err2)
			}
		}
	})
}
