package cli

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"time"

	"github.com/alecthomas/kong"

	"github.com/shunt/shunt/engine"
	"github.com/shunt/shunt/internal/doctor"
	"github.com/shunt/shunt/ops"
)

type doctorCmd struct {
	Model    string `arg:"" optional:"" env:"SHUNT_MODEL" help:"A model to fit: a folder in Hugging Face layout, or a name on the hub. Its weights are not fetched."`
	JSON     bool   `help:"Print JSON in place of text."`
	Selftest bool   `help:"Hold this machine's kernels to the reference, and run an exchange. It takes about half a minute."`

	Engine engineFlags `embed:"" group:"Engine flags:"`
}

// doctorPatience outlasts the driver's start on a large host whose GPUs are asleep.
const doctorPatience = 2 * time.Minute

// AfterApply refuses what an engine's command would.
func (c *doctorCmd) AfterApply() error { return c.Engine.check() }

func (c *doctorCmd) exam() doctor.Exam {
	quiet := slog.New(slog.DiscardHandler) // the report says it all
	devices := &c.Engine.Devices
	return doctor.Exam{
		Device: devices.Device.kind, Cards: devices.Device.cards, Ranks: int(c.Engine.EPSize), Transport: c.Engine.EPTransport,
		Selftest: c.Selftest, Model: c.Model,
		Open: func(ranks int) ([]ops.Backend, error) { return devices.open(ranks, quiet) },
		Plan: func(folder string) (engine.Plan, error) {
			config, err := c.Engine.config(folder, quiet)
			if err != nil {
				return engine.Plan{}, err
			}
			return engine.PlanMemory(config)
		},
	}
}

func (c *doctorCmd) Run(ctx context.Context, env *environment, line *kong.Context) error {
	exam := c.exam()
	if os.Getenv(doctor.ChildVariable) != "" {
		return doctor.Serve(exam)
	}
	self, err := os.Executable()
	if err != nil {
		return err
	}
	if c.Model != "" {
		if exam.Folder, err = env.fetch(ctx, c.Model, true); err != nil {
			exam.FetchProblem = err.Error() // the rest of the report is still of use
		}
	}
	if c.Selftest {
		env.log.Info("running the self-test, which takes about half a minute")
	}
	report, err := doctor.Examine(ctx, exam, append([]string{self}, line.Args...), doctorPatience)
	if err != nil {
		return err
	}
	if err := env.report(report, c.JSON); err != nil {
		return err
	}
	if !report.OK {
		return errors.New("a check failed")
	}
	return nil
}
