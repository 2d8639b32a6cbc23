package engine

import (
	"cmp"
	"errors"
	"log/slog"
	"strings"
	"testing"

	"github.com/shunt/shunt/models"
	"github.com/shunt/shunt/ops"
)

func TestAutoFillsTheGPU(t *testing.T) {
	const hostMemory = 128 << 30
	plan := func(shape string, card, host int64, experts, seats int) (*layout, error) {
		model, err := models.Open("../scripts/shapes/"+shape, models.Precision{})
		if err != nil {
			t.Fatal(err)
		}
		sites := []site{
			{offer: offer{Info: ops.Info{Device: "cuda:0", TotalMemory: card, FreeMemory: card}}},
			{offer: offer{Info: ops.Info{Device: "cpu", Host: true, TotalMemory: host, FreeMemory: host}}},
		}
		if experts == 0 {
			sites = sites[:1]
		}
		c := Config{CPUExperts: experts, MaxNumSeqs: seats, MemoryUtilization: 0.92, Timeout: 1, Log: slog.New(slog.DiscardHandler)}
		l, err := planLayout(&c, model, sites)
		if err == nil && c.MaxNumSeqs != l.seats {
			t.Errorf("%s runs %d sequences in %d seats", shape, c.MaxNumSeqs, l.seats)
		}
		return l, err
	}
	for _, c := range []struct {
		shape       string
		card        int64
		least, most int // slots on the GPU
		borrows     bool
		seats       int
	}{
		{"qwen3-30b-a3b", 24 << 30, 32, 40, true, 0},
		{"qwen3-30b-a3b", 24 << 30, 32, 40, true, 1},
		{"qwen3-30b-a3b", 80 << 30, 128, 128, false, 0},
		{"gpt-oss-120b", 24 << 30, 24, 36, false, 0},
		{"qwen3.5-35b-a3b", 16 << 30, 16, 32, true, 0},
	} {
		l, err := plan(c.shape, c.card, hostMemory, AutoExperts, c.seats)
		if err != nil {
			t.Errorf("%+v: %v", c, err)
		} else if slots := l.slots(0); slots < c.least || slots > c.most || l.borrows() != c.borrows || l.context < 16<<10 || l.seats < cmp.Or(c.seats, leastSeats) {
			t.Errorf("%+v: %d slots, %d seats and a context of %d; borrows is %v", c, slots, l.seats, l.context, l.borrows())
		}
	}
	for want, c := range map[string]struct {
		card, host int64
		experts    int
	}{
		"--cpu-experts auto":         {24 << 30, hostMemory, 0},
		"a higher --cpu-experts":     {24 << 30, hostMemory, 8},
		"on cuda:0 and its host":     {24 << 30, 16 << 30, AutoExperts},
		"does not fit on cuda:0 ():": {4 << 30, hostMemory, AutoExperts},
	} {
		if _, err := plan("qwen3-30b-a3b", c.card, c.host, c.experts, 0); !errors.Is(err, ErrNoRoom) || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestPlanPutsEachPartOnItsDevice(t *testing.T) {
	c := Config{Model: "../scripts/shapes/qwen3-30b-a3b", CPUExperts: 100, MemoryUtilization: 0.92, Timeout: 1, Log: slog.New(slog.DiscardHandler)}
	p, err := planSites(&c, []site{
		{offer: offer{Info: ops.Info{Device: "cuda:0", TotalMemory: 24 << 30, FreeMemory: 24 << 30}}},
		{offer: offer{Info: ops.Info{Device: "cpu", Host: true, FreeMemory: 128 << 30}}},
	})
	if err != nil {
		t.Fatal(err)
	}
	const experts, embedding = 100 * 48 * 3 * 2048 * 768 * 2, 151936 * 2048 * 2
	if host := p.Devices[1]; host.Weights != experts+embedding || host.Windows < 2*int64(p.Exchange.WindowSize()) {
		t.Errorf("the host has %+v", host)
	}
	for _, d := range p.Devices {
		if rest := d.Fixed - d.Weights - d.Windows; rest < 0 || rest > 3<<28 {
			t.Errorf("%+v leaves %d bytes for buffers", d, rest)
		}
	}
}
