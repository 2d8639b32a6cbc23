package protocol

import (
	"fmt"
	"reflect"
	"testing"

	"github.com/shunt/shunt/engine/internal/kvcache"
	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/ops"
)

func TestMessagesTravelWholeOrNotAtAll(t *testing.T) {
	placement, _ := ep.NewPlacement(3, [][]int{{2, 0}, {1, 2}})
	for _, message := range []any{
		kvcache.Swap{Out: true, Moves: []kvcache.Move{{Region: 1, Device: 2, Host: 3}}},
		Forward{},
		Forward{GroupTokens: 300, Prompts: 1, Verifies: true, Copies: []kvcache.Copy{{From: 1, To: 2}}, Chunks: []Chunk{
			{Slot: 3, Start: 70000, Tokens: []int32{-4}, Tables: kvcache.Tables{KeepPages: 9, StateSlot: 2}},
			{Tokens: []int32{1, 1 << 20}, Slack: 1, Tables: kvcache.Tables{NewPages: []int32{5, 6}, WindowPages: []int32{2}, Snapshot: kvcache.Snapshot{Position: 16, Slot: 4}}},
		}},
		Forward{Order: Order{Stage: &Move{4, 2, placement}}}, Forward{Order: Order{Commit: true}},
		Sample{
			[]int32{0, 2}, []ops.SamplingParams{{Key: 1 << 63, Masked: true}, {Top: -1, TopP: 0.5}},
			[]SlotState{{1, map[int32]float32{4: -100, 2: 1}, []int32{1}, []int32{2, 3}}, {Slot: 2}}, []SlotMask{{1, []uint32{1 << 31, 0}}},
			Drafting{[]int32{-1, 9}, 3, 2, []Proposal{{1, 70000, 4, ops.SamplingParams{Key: 5}}}},
			[]Span{{3, 200}}, true,
		},
		Result{Tokens: []Token{{7, -0.5, []Candidate{{7, -0.5}, {9, -2}}}, {ID: ops.Broken}}, Drafts: []int32{8, 0}, ExpertsTouched: 12, Saturated: []int32{3}},
		Result{
			Routing: []int16{1023, 0}, Staging: Staging{4, []byte("why")},
			Reading: &Reading{9, []int64{1 << 40, 0}, ep.Traffic{Choices: []int64{1}, Bytes: []int64{2}, Waited: 3, Borrowed: 4}},
		},
		Offer{Info: ops.Info{Device: "cuda:1", FreeMemory: 1 << 40}, Domains: []int{8, 8}},
		Failure{"why", true, "combine", 3, true}, Finish{},
	} {
		data, err := Encode(message)
		if got, failed := Decode(data); err != nil || failed != nil || !reflect.DeepEqual(got, message) {
			t.Errorf("%+v came back as %+v (%v, %v)", message, got, err, failed)
		}
		for n := range data {
			if got, err := Decode(data[:n]); err == nil {
				t.Errorf("%d bytes of %x gave %+v", n, data, got)
			}
		}
		if _, err := Decode(append(data, 0)); err == nil {
			t.Errorf("a byte after %x was accepted", data)
		}
	}
	if _, err := Decode([]byte{TagForward, 0, 0xfe, 0xff, 0xff, 0xff, 0x7f}); err == nil {
		t.Error("a list longer than its message was accepted")
	}
}

func TestAnEchoIsKnownByItsTypeAndNotItsText(t *testing.T) {
	if f := Describe(fmt.Errorf("combine: %w", ops.ErrPeerFailed)); !f.Echo || !f.Is(ops.ErrPeerFailed) {
		t.Errorf("an echo became %+v", f)
	}
	if f := Describe(fmt.Errorf("a file named %q", ops.ErrPeerFailed.Error())); f.Echo {
		t.Errorf("another error became %+v", f)
	}
}
