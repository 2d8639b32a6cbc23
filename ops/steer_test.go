package ops_test

import (
	"errors"
	"slices"
	"strings"
	"testing"

	"github.com/shunt/shunt/ops"
)

// transcript is a back end that notes what it is asked, in order. Its only operations are calls.
type transcript struct {
	events   []string
	recorded int
	value    int32
	failure  error
}

func (s *transcript) note(event string) ops.Op {
	return ops.Call{Do: func() { s.events = append(s.events, event) }}
}

type calls struct {
	list []ops.Op
	*transcript
}

func (p calls) Run() error {
	for _, op := range p.list {
		op.(ops.Call).Do()
	}
	return p.failure
}

func (s *transcript) steer(list ...ops.Op) (ops.Program, error) {
	return ops.Steer(list, func(straight []ops.Op) (ops.Program, error) {
		s.recorded++
		return calls{straight, s}, nil
	}, func(dst []byte, _ ops.Tensor) func() error {
		s.events = append(s.events, "read")
		return func() error {
			s.events = append(s.events, "wait")
			copy(dst, ops.Bytes([]int32{s.value}))
			return s.failure
		}
	})
}

func TestSteer(t *testing.T) {
	s, decision := &transcript{}, &ops.Decision{}
	body := &ops.Body{Ops: []ops.Op{s.note("body")}}
	p, err := s.steer(s.note("a"), ops.Guard{Check: func() error { return nil }}, s.note("b"), decision, s.note("c"),
		ops.If{Decision: decision, Above: 1, Body: body}, ops.If{Decision: decision, Above: 2, Body: body}, s.note("d"))
	if err != nil || s.recorded != 4 {
		t.Fatalf("recorded %d parts: %v", s.recorded, err)
	}
	for _, c := range []struct {
		value   int32
		failure error
		want    string
	}{
		{3, nil, "a b read c wait body body d"},
		{1, nil, "a b read c wait d"},
		{2, ops.ErrTimeout, "a b read c wait body d"}, // its peers must still hear from a rank that has failed
	} {
		s.events, s.value, s.failure = nil, c.value, c.failure
		if err := p.Run(); !errors.Is(err, c.failure) || !slices.Equal(s.events, strings.Fields(c.want)) {
			t.Errorf("a value of %d gave %v and %v, want %q and %v", c.value, s.events, err, c.want, c.failure)
		}
	}
}

func TestSteerRefuses(t *testing.T) {
	s, outOfOrder := &transcript{}, errors.New("out of order")
	if _, err := s.steer(ops.If{Decision: &ops.Decision{}, Body: &ops.Body{}}); err == nil {
		t.Error("an If was recorded without its Decision")
	}
	p, err := s.steer(ops.Guard{Check: func() error { return outOfOrder }}, s.note("a"))
	if err != nil || !errors.Is(p.Run(), outOfOrder) || len(s.events) > 0 {
		t.Errorf("a guard let %v run: %v", s.events, err)
	}
}
