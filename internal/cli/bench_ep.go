package cli

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/shunt/shunt/internal/bench"
)

type benchEPCmd struct {
	Tokens  []int `default:"1,128,4096" help:"The tokens that each rank sends, up to 131072."`
	Hidden  int   `default:"7168" help:"A token's channels."`
	Experts int   `default:"256" help:"The experts of all ranks together."`
	TopK    int   `default:"8" help:"The experts that a token chooses."`
	FP8     bool  `name:"fp8" help:"Dispatch FP8 in place of BF16."`
	Indexed bool  `help:"Leave dispatched rows in the windows with a sorted index, as the engine does, and do not pack them."`
	JSON    bool  `help:"Print JSON in place of a table."`

	LowLatencyRows  int     `default:"256" help:"The most tokens that take low-latency mode."`
	RoundRows       int     `default:"2048" help:"The tokens in a round of throughput mode."`
	Multiprocessors int     `placeholder:"N" help:"How many of a GPU's throughput mode may use. The default is all."`
	WireRate        float64 `placeholder:"GB/S" help:"Join the domains of one process by a wire on which each rank sends so many GB a second. It needs --ep-domain-size."`

	rankFlags `group:"Rank flags:"`
}

// AfterApply gives a node other than the first its own work in the command's place.
func (c *benchEPCmd) AfterApply(env *environment) error {
	if len(c.Tokens) == 0 || slices.Min(c.Tokens) < 1 || slices.Max(c.Tokens) > 131072 {
		return errors.New("--tokens must be at least 1, and at most 131072")
	}
	if err := c.findNodes(); err != nil {
		return err
	}
	if c.nodes.Rank > 0 {
		env.follow = func(ctx context.Context) error { return bench.FollowEP(ctx, c.cases(), c.options(env)) }
	}
	return cmp.Or(c.check(), c.options(env).Check())
}

func (c *benchEPCmd) cases() bench.EPCases {
	return bench.EPCases{
		Tokens: c.Tokens, Hidden: c.Hidden, Experts: c.Experts, TopK: c.TopK, FP8: c.FP8, Indexed: c.Indexed,
		LowLatencyRows: c.LowLatencyRows, RoundRows: c.RoundRows, Multiprocessors: c.Multiprocessors, WireRate: c.WireRate * 1e9,
	}
}

func (c *benchEPCmd) Run(ctx context.Context, env *environment) error {
	report, err := bench.EP(ctx, c.cases(), c.options(env))
	if err != nil {
		return err
	}
	return env.report(report, c.JSON)
}
