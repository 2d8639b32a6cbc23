package cli

import (
	"errors"
	"io"
	"strings"
	"testing"
)

func TestEditor(t *testing.T) {
	const left, up, backspace = "\x1b[D", "\x1b[A", "\x7f"
	paste := func(text string) string { return "\x1b[200~" + text + "\x1b[201~" }
	long := strings.Repeat("é", 2*maxLine)
	steps := []struct {
		keys, want string
		err        error
	}{
		{keys: "cafx" + backspace + "é!" + left + "s\r", want: "cafés!"},
		{keys: up + "\r\n", want: "cafés!"},
		{keys: "Fix: " + paste("a\r\tb\r\n\nc") + "?\r", want: "Fix: a\n\tb\n\nc?"},
		{keys: paste(long) + "\r", want: long},
		{keys: long + "\r", err: errLongLine},
		{keys: "\x04", err: io.EOF},
	}
	var keys strings.Builder
	for _, step := range steps {
		keys.WriteString(step.keys)
	}
	e := newEditor(strings.NewReader(keys.String()), io.Discard)
	for i, step := range steps {
		if got, err := e.message(); !errors.Is(err, step.err) || err == nil && got != step.want {
			t.Errorf("step %d gave %.40q and %v", i, got, err)
		}
	}
}
