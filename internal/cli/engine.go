package cli

import (
	"context"
	"log/slog"
	"time"

	"github.com/shunt/shunt/engine"
	"github.com/shunt/shunt/ep/peer"
)

// engineFlags are those of every command that runs a model.
type engineFlags struct {
	Devices deviceFlags `embed:""`

	LoadFormat           string        `default:"auto" enum:"auto,dummy" help:"auto reads the checkpoint; dummy makes random weights from config.json alone."`
	MaxModelLen          int           `placeholder:"N" help:"The most tokens in a prompt and its output. The default is the model's context, or as much as fits."`
	MaxNumSeqs           int           `placeholder:"N" help:"The most sequences that run at once. The default is 256 on GPUs and 64 on the CPU."`
	MaxNumBatchedTokens  int           `placeholder:"N" help:"The most tokens of one rank in a step. The default is 8192 on GPUs and 512 on the CPU."`
	MaxQueued            int           `default:"4096" help:"The most sequences that wait for their turn."`
	GPUMemoryUtilization float64       `default:"0.92" help:"The share of each GPU's memory to use."`
	EPSize               uint8         `name:"ep-size" placeholder:"N" help:"The ranks that the experts are spread over. The default is one for each GPU, or one on the CPU."`
	EPDomainSize         uint8         `name:"ep-domain-size" placeholder:"N" help:"Treat every N ranks as an NVLink domain, between which tokens are forwarded. The default is one domain."`
	EPTimeout            time.Duration `name:"ep-timeout" default:"1m" help:"The longest that a rank waits for another."`
}

func (f *engineFlags) dummy() bool { return f.LoadFormat == "dummy" }

// config opens the back ends, which engine.Start then owns.
func (f *engineFlags) config(dir string, log *slog.Logger) (engine.Config, error) {
	backends, err := f.Devices.open(int(f.EPSize), log)
	if err != nil {
		return engine.Config{}, err
	}
	return engine.Config{
		Model: dir, RandomWeights: f.dummy(), Backends: backends, Transport: peer.Connect, Timeout: f.EPTimeout,
		MaxModelLen: f.MaxModelLen, MaxNumSeqs: f.MaxNumSeqs, MaxNumBatchedTokens: f.MaxNumBatchedTokens, MaxQueued: f.MaxQueued,
		MemoryUtilization: f.GPUMemoryUtilization, Log: log, DomainSize: int(f.EPDomainSize),
		Exact: f.Devices.Deterministic || backends[0].Info().Host, // within a host's memory, partial sums save nothing
	}, nil
}

// start loads the model in a folder.
func (f *engineFlags) start(ctx context.Context, dir string, log *slog.Logger) (*engine.Engine, error) {
	config, err := f.config(dir, log)
	if err != nil {
		return nil, err
	}
	return engine.Start(ctx, config)
}
