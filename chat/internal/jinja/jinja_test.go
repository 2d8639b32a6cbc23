package jinja

import (
	"encoding/json"
	"errors"
	"os"
	"strings"
	"testing"
	"time"
)

// snippets maps sources to what transformers renders, or to nil where it fails. scripts/chat_fixtures.py writes them.
func snippets(t testing.TB) map[string]*string {
	t.Helper()
	data, err := os.ReadFile("testdata/rendered.json")
	if err != nil {
		t.Fatal(err)
	}
	var table map[string]*string
	if err := json.Unmarshal(data, &table); err != nil || len(table) == 0 {
		t.Fatalf("%d snippets: %v", len(table), err)
	}
	return table
}

func render(source string) (string, error) {
	template, err := Compile(source)
	if err != nil {
		return "", err
	}
	return template.Render(map[string]any{"strftime_now": Strftime(time.Date(2025, 3, 7, 14, 5, 9, 0, time.UTC))})
}

func TestRendersAsTransformers(t *testing.T) {
	for source, want := range snippets(t) {
		for _, source := range []string{source, strings.ReplaceAll(source, "\n", "\r\n")} {
			got, err := render(source)
			if want == nil && err == nil {
				t.Errorf("%q\n got %q\nwant an error", source, got)
			} else if want != nil && (err != nil || got != *want) {
				t.Errorf("%q\n got %q, %v\nwant %q", source, got, err, *want)
			}
		}
	}
}

func TestErrorsNameTheCause(t *testing.T) {
	for source, want := range map[string]string{
		"a\n{% include 'x' %}":                     `line 2: the tag "include"`,
		"a\n\n{{ 'x' | wordwrap }}":                `line 3: the filter "wordwrap" is not supported`,
		"{{ 'x'.zfill(3) }}":                       `"zfill"`,
		"{{ '{:>4}'.format(1) }}":                  `"{:>4}"`,
		"{{ strftime_now('%U') }}":                 `"%U"`,
		"{{ 2 ** 64 }}":                            "2**53",
		"{{ 'x' * 10 ** 12 }}":                     "longer than",
		"{{ " + strings.Repeat("(", 999) + "}}":    "nested",
		"{% set l = [] %}{{ l.append(l) }}{{ l }}": "nested",

		"{% set a, b = [], [] %}{{ a.append(a) }}{{ b.extend([b, 1]) }}{{ a < b }}":         "nested",
		"{% set l = range(9999) %}{% for a in l %}{% for b in l %}{% endfor %}{% endfor %}": "steps",
	} {
		if _, err := render(source); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.60q: got %v, want %q", source, err, want)
		}
	}
	if _, err := render(`{{ raise_exception("no " ~ 1) }}`); !errors.Is(err, RaisedError("no 1")) {
		t.Errorf("raise_exception gave %v", err)
	}
}

func FuzzRender(f *testing.F) {
	for source := range snippets(f) {
		f.Add(source)
	}
	f.Fuzz(func(t *testing.T, source string) {
		first, err := render(source)
		if second, again := render(source); first != second || (err == nil) != (again == nil) {
			t.Errorf("rendered %q, %v and then %q, %v", first, err, second, again)
		}
	})
}

func FuzzJSON(f *testing.F) {
	f.Add(`{"z": [1, -2.5e-7, 1e3, 123456789012345678901234567890], "a": {"\u00e9\n": null}, "z": true}`)
	f.Add(` "\ud83d\ude42" `)
	f.Fuzz(func(t *testing.T, text string) {
		value, err := FromJSON([]byte(text))
		if err != nil {
			return
		}
		written, err := ToJSON(value)
		if err != nil {
			t.Fatal(err)
		}
		if back, err := FromJSON([]byte(written)); !strings.Contains(written, "Infinity") && (err != nil || !equal(value, back)) {
			t.Errorf("%q was written as %q, which reads as another value: %v", text, written, err)
		}
	})
}
