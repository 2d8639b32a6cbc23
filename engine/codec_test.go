package engine

import (
	"reflect"
	"testing"

	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/ops"
)

func TestMessagesTravelWholeOrNotAtAll(t *testing.T) {
	placement, _ := ep.NewPlacement(3, [][]int{{2, 0}, {1, 2}})
	for _, message := range []any{
		forward{},
		forward{300, []chunk{{seat: 3, start: 70000, tokens: []int32{-4}, keepPages: 9}, {tokens: []int32{1, 1 << 20}, drafts: 1, newPages: []int32{5, 6}, windowPages: []int32{2}}}, order{}},
		forward{order: order{stage: &move{4, 2, placement}}}, forward{order: order{commit: true}},
		sample{
			[]int32{0, 2}, []ops.Draw{{Key: 1 << 63, Masked: true}, {Given: -1, TopP: 0.5}},
			[]seating{{1, map[int32]float32{4: -100, 2: 1}, []int32{1}, []int32{2, 3}}, {seat: 2}}, []seatMask{{1, []uint32{1 << 31, 0}}},
			[]span{{3, 200}}, true,
		},
		result{[]Token{{7, -0.5, []Candidate{{7, -0.5}, {9, -2}}}, {ID: ops.Broken}}, 12, nil, nil, staging{}},
		result{routing: []int16{1023, 0}, reading: &reading{9, []int64{1 << 40, 0}, ep.Traffic{Choices: []int64{1}, Bytes: []int64{2}, Waited: 3}}, staging: staging{4, []byte("why")}},
		failure{"why", true, "combine", 3, true}, finish{},
	} {
		data, err := encode(message)
		if got, failed := decode(data); err != nil || failed != nil || !reflect.DeepEqual(got, message) {
			t.Errorf("%+v came back as %+v (%v, %v)", message, got, err, failed)
		}
		for n := range data {
			if got, err := decode(data[:n]); err == nil {
				t.Errorf("%d bytes of %x gave %+v", n, data, got)
			}
		}
		if _, err := decode(append(data, 0)); err == nil {
			t.Errorf("a byte after %x was accepted", data)
		}
	}
	if _, err := decode([]byte{tagForward, 0, 0xfe, 0xff, 0xff, 0xff, 0x7f}); err == nil {
		t.Error("a list longer than its message was accepted")
	}
}
