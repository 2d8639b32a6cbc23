package weights

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"slices"
	"unicode/utf8"
)

// A safetensors file is the length of its header in 8 little-endian bytes, the header in JSON, and the
// tensors' data, end to end with no gap.
const (
	lengthSize  = 8
	maxHeader   = 100_000_000 // the format's own limit
	metadataKey = "__metadata__"
)

// entry is one tensor's record in a header.
type entry struct {
	name    string
	DType   DType `json:"dtype"`
	Shape   []int `json:"shape"`
	Offsets []int `json:"data_offsets"` // start and end, counted from the end of the header
}

// parseSafetensors returns views of a file's tensors. It reads only the header.
func parseSafetensors(file []byte) (map[string]Tensor, error) {
	header, data, err := splitHeader(file)
	if err != nil {
		return nil, err
	}
	entries, err := parseHeader(header)
	if err != nil {
		return nil, fmt.Errorf("bad safetensors header: %w", err)
	}
	size, err := checkLayout(entries)
	switch {
	case err != nil:
		return nil, fmt.Errorf("bad safetensors header: %w", err)
	case size > len(data):
		return nil, errTruncated(len(file), uint64(lengthSize+len(header))+uint64(size))
	case size < len(data):
		return nil, fmt.Errorf("the file goes on for %d bytes after its last tensor; download or copy it again",
			len(data)-size)
	}

	tensors := make(map[string]Tensor, len(entries))
	for _, e := range entries {
		if _, twice := tensors[e.name]; twice {
			return nil, fmt.Errorf("bad safetensors header: tensor %q appears twice", e.name)
		}
		start, end := e.Offsets[0], e.Offsets[1]
		tensors[e.name] = Tensor{Name: e.name, DType: e.DType, Shape: e.Shape, Data: data[start:end:end]}
	}
	return tensors, nil
}

func splitHeader(file []byte) (header, data []byte, err error) {
	if len(file) <= lengthSize {
		return nil, nil, errTruncated(len(file), lengthSize+uint64(len("{}")))
	}
	size, rest := binary.LittleEndian.Uint64(file), file[lengthSize:]
	if size > maxHeader || rest[0] != '{' {
		return nil, nil, cmp.Or(explainOtherFormat(file), errors.New("this is not a safetensors file"))
	}
	if size > uint64(len(rest)) {
		return nil, nil, errTruncated(len(file), lengthSize+size)
	}
	return rest[:size], rest[size:], nil
}

func errTruncated(have int, need uint64) error {
	return fmt.Errorf("the file is truncated: it has %d bytes and needs at least %d; download or copy it again",
		have, need)
}

// parseHeader walks the keys itself, because a map would hide a name that appears twice.
func parseHeader(header []byte) ([]entry, error) {
	if !utf8.Valid(header) || !json.Valid(header) {
		return nil, errors.New("it is not valid JSON")
	}
	dec := json.NewDecoder(bytes.NewReader(header))
	if _, err := dec.Token(); err != nil {
		return nil, err
	}
	var entries []entry
	for dec.More() {
		key, err := dec.Token()
		if err != nil {
			return nil, err
		}
		e := entry{name: fmt.Sprint(key)}
		if e.name == metadataKey {
			if err := dec.Decode(new(json.RawMessage)); err != nil {
				return nil, err
			}
			continue
		}
		if err = dec.Decode(&e); err == nil {
			err = e.check()
		}
		if err != nil {
			return nil, fmt.Errorf("tensor %q: %w", e.name, err)
		}
		entries = append(entries, e)
	}
	return entries, nil
}

// check holds an entry's offsets to its type and shape.
func (e *entry) check() error {
	bits, known := dtypeBits[e.DType]
	switch {
	case !known:
		return fmt.Errorf("unknown dtype %q", e.DType)
	case e.Shape == nil:
		return errors.New("it has no shape")
	case len(e.Offsets) != 2 || e.Offsets[0] < 0 || e.Offsets[1] < e.Offsets[0]:
		return fmt.Errorf("data_offsets %v are not a start and an end", e.Offsets)
	}
	for _, n := range e.Shape {
		if n < 0 || n > 0 && bits > math.MaxInt/n {
			return fmt.Errorf("shape %v is impossible", e.Shape)
		}
		bits *= n
	}
	if have := e.Offsets[1] - e.Offsets[0]; bits%8 != 0 || bits/8 != have {
		return fmt.Errorf("%s%v does not fill the %d bytes of data_offsets %v", e.DType, e.Shape, have, e.Offsets)
	}
	return nil
}

// checkLayout sorts entries by offset, checks that they lie end to end, and returns their bytes.
func checkLayout(entries []entry) (int, error) {
	slices.SortFunc(entries, func(a, b entry) int { return slices.Compare(a.Offsets, b.Offsets) })
	end := 0
	for _, e := range entries {
		if e.Offsets[0] != end {
			return 0, fmt.Errorf("tensor %q starts at byte %d, but the data before it ends at %d",
				e.name, e.Offsets[0], end)
		}
		end = e.Offsets[1]
	}
	return end, nil
}
