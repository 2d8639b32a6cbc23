package engine_test

import (
	"fmt"
	"slices"
	"testing"

	"github.com/shunt/shunt/engine"
	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/ep/peer"
	"github.com/shunt/shunt/internal/backendtest"
)

// compactRounds is a transport under which a tiny prompt takes as many rounds as its routing needs.
func compactRounds(fixedSizes bool) func([]ep.Member) ([]ep.Link, error) {
	return func(members []ep.Member) ([]ep.Link, error) {
		for i := range members {
			x := &members[i].Config
			x.LowLatencyRows, x.RoundRows, x.RoundBuffers, x.Compact = 2, 6, ep.MaxRoundBuffers, true
		}
		links, err := peer.Connect(members)
		for i := range links {
			links[i].FixedSizes = fixedSizes
		}
		return links, err
	}
}

func TestCompactRoundsChangeNoBit(t *testing.T) {
	backendtest.Each(t, true, func(t *testing.T, open backendtest.Open) {
		requests := traffic()[:4]
		for i := range requests {
			requests[i].MaxTokens = 3
		}
		c := engine.Config{MaxNumBatchedTokens: 64, MaxNumSeqs: 4, Exact: true}
		want := generate(t, start(t, open, 1, c), requests...)
		for domainSize, overlap := range map[int]engine.Overlap{1: engine.OverlapOn, 2: engine.OverlapOff} {
			t.Run(fmt.Sprint("domains of ", domainSize), func(t *testing.T) {
				c := configure(t, open, 4, c)
				c.Overlap, c.DomainSize, c.Transport = overlap, domainSize, compactRounds(domainSize == 2)
				e, err := engine.Start(t.Context(), c)
				if err != nil {
					t.Fatal(err)
				}
				wantSame(t, generate(t, e, requests...), want)
				wantOverlap(t, e, c)
				if err := e.Close(); err != nil {
					t.Error(err)
				}
			})
		}
	})
}

// A prompt of one token over and over sends nearly all of them to the same experts.
func TestSkewedPromptAcrossManyDomains(t *testing.T) {
	r := engine.Request{Prompt: slices.Repeat([]int32{7}, 400), MaxTokens: 2, Logprobs: true, PromptLogprobs: true}
	c := engine.Config{MaxNumBatchedTokens: 400, MaxNumSeqs: 1, Exact: true}
	want := generate(t, start(t, backendtest.CPU, 1, c), r)

	c = configure(t, backendtest.CPU, 8, c)
	c.DomainSize, c.Transport = 1, func(members []ep.Member) ([]ep.Link, error) {
		if !members[0].Config.Compact {
			t.Error("the plan has no compact rounds")
		}
		links, err := peer.Connect(members)
		for i := range links {
			links[i].FixedSizes = true // so that a round holds little more than even routing needs
		}
		return links, err
	}
	e, err := engine.Start(t.Context(), c)
	if err != nil {
		t.Fatal(err)
	}
	wantSame(t, generate(t, e, r), want)
	if err := e.Close(); err != nil {
		t.Error(err)
	}
}
