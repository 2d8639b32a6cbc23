package cli

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/shunt/shunt/batch"
)

type batchCmd struct {
	Input     string `short:"i" required:"" aliases:"input-file" placeholder:"FILE" help:"The requests, as JSON Lines, or - for standard input."`
	Output    string `short:"o" required:"" aliases:"output-file" placeholder:"FILE" help:"The results, or - for standard output. An unfinished file is carried on."`
	Overwrite bool   `help:"Start afresh, discarding what the output file holds."`

	Flags modelFlags `embed:""`
}

func (c *batchCmd) Run(ctx context.Context, env *environment) (err error) {
	config := batch.Config{
		Input: c.Input, Output: c.Output, Stdin: env.stdin, Stdout: env.stdout, Model: c.Flags.name(), Overwrite: c.Overwrite,
	}
	job, err := await(ctx, func() (*batch.Job, error) { return batch.Open(config) })
	if errors.Is(err, batch.ErrForeignOutput) {
		return fmt.Errorf("%w\nName another output file, or pass --overwrite to discard this one", err)
	} else if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, job.Close()) }()
	if p := job.Progress(); job.Complete() {
		env.log.Info("every request has its result already", "results", p.Written, "failed", p.Failed)
		return nil
	} else if p.Resumed > 0 {
		env.log.Info("carrying on from an earlier run", "results", p.Resumed)
	}

	service, engine, err := c.Flags.load(ctx, env)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, engine.Close()) }()

	m := meter{job.Progress, time.Now()}
	hide := m.show(env, c.Output != "-" || !isTerminal(env.stdout))
	err = job.Run(ctx, service)
	hide()
	if err == nil {
		env.log.Info("finished", m.summary()...)
	} else if c.Output != "-" {
		env.log.Warn("unfinished; the same command carries on from here", m.summary()...)
	}
	return err
}
