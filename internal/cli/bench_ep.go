package cli

import (
	"context"
	"errors"
	"time"

	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/ep/peer"
	"github.com/shunt/shunt/internal/bench"
)

type benchEPCmd struct {
	Tokens  []int `default:"1,128,4096" help:"The tokens that each rank sends."`
	Hidden  int   `default:"7168" help:"A token's channels."`
	Experts int   `default:"256" help:"The experts of all ranks together."`
	TopK    int   `default:"8" help:"The experts that a token chooses."`
	FP8     bool  `name:"fp8" help:"Dispatch FP8 in place of BF16."`
	JSON    bool  `help:"Print JSON in place of a table."`

	LowLatencyRows  int           `default:"256" help:"The most tokens that take low-latency mode."`
	RoundRows       int           `default:"2048" help:"The tokens in a round of throughput mode."`
	Multiprocessors int           `placeholder:"N" help:"How many of a GPU's throughput mode may use. The default is all."`
	EPSize          uint8         `name:"ep-size" placeholder:"N" help:"The ranks. The default is one for each GPU, or one on the CPU."`
	EPDomainSize    uint8         `name:"ep-domain-size" placeholder:"N" help:"Treat every N ranks as an NVLink domain."`
	EPTimeout       time.Duration `name:"ep-timeout" default:"1m" help:"The longest that a rank waits for another."`

	Devices deviceFlags `embed:"" group:"Device flags:"`
}

func (c *benchEPCmd) Run(ctx context.Context, env *environment) error {
	var report bench.EPReport
	for _, tokens := range c.Tokens {
		if err := c.measure(ctx, env, tokens, &report); err != nil {
			return err
		}
	}
	return (&benchFlags{JSON: c.JSON}).print(env.stdout, report)
}

// measure gives each size a group of its own, whose memory it then frees.
func (c *benchEPCmd) measure(ctx context.Context, env *environment, tokens int, report *bench.EPReport) (err error) {
	backends, err := c.Devices.open(int(c.EPSize), env.log)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, closeAll(backends)) }()
	config := ep.Config{
		Hidden: c.Hidden, TopK: c.TopK, Domains: ep.DomainsOf(int(c.EPDomainSize), len(backends)),
		Exact: c.Devices.Deterministic, Multiprocessors: c.Multiprocessors, Timeout: c.EPTimeout,
	}
	if config.Placement, err = ep.Spread(c.Experts, len(backends)); err != nil {
		return err
	}
	if c.FP8 {
		config.Precision = ep.FP8
	}
	if tokens <= c.LowLatencyRows {
		config.LowLatencyRows = tokens
	} else {
		config.RoundRows = min(tokens, c.RoundRows)
	}
	var members []ep.Member
	for _, b := range backends {
		members = append(members, ep.Member{Backend: b, Config: config})
	}
	links, err := peer.Connect(members)
	if err != nil {
		return err
	}
	return report.Measure(ctx, backends, links, tokens)
}
