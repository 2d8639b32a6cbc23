package cli

import (
	"cmp"
	"context"
	"errors"

	"github.com/alecthomas/kong"

	"github.com/shunt/shunt/engine"
	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/openai"
	"github.com/shunt/shunt/ops"
)

// modelFlags are those of every command that answers requests.
type modelFlags struct {
	Model               string `arg:"" default:"${model}" env:"SHUNT_MODEL" help:"A folder in Hugging Face layout, or a name on the hub. The default is ${model}."`
	ServedModelName     string `placeholder:"NAME" help:"The model's name in replies. The default is the model as given."`
	EscapeControlTokens bool   `help:"Keep the text of control tokens plain text, in every message but the assistant's."`

	Engine engineFlags `embed:"" group:"Engine flags:"`
}

func (f *modelFlags) name() string { return cmp.Or(f.ServedModelName, f.Model) }

// load fetches the model and starts its engine, which the caller closes.
func (f *modelFlags) load(ctx context.Context, env *environment) (*openai.Service, *engine.Engine, error) {
	dir, err := env.fetch(ctx, f.Model, f.Engine.dummy())
	if err != nil {
		return nil, nil, err
	}
	// The tokenizer is read while the weights are, and a fault in it does not wait for them.
	starting, abandon := context.WithCancel(ctx)
	defer abandon()
	var model *openai.Model
	read := make(chan error, 1)
	go func() {
		var err error
		if model, err = openai.LoadModel(dir); err != nil {
			abandon()
		}
		read <- err
	}()
	e, err := f.Engine.start(starting, dir, env.log)
	if readErr := <-read; readErr != nil && err == nil {
		return nil, nil, errors.Join(readErr, e.Close())
	} else if readErr != nil || err != nil {
		return nil, nil, cmp.Or(readErr, err)
	}
	model.Name, model.EscapeControlTokens = f.name(), f.EscapeControlTokens
	return openai.NewService(model, e), e, nil
}

// AfterApply gives a worker, and a node other than the first, its own work in the command's place.
func (f *modelFlags) AfterApply(line *kong.Context) error {
	if err := f.Engine.check(); err != nil {
		return err
	}
	return f.Engine.divert(line, func(ctx context.Context, w *worker) error {
		return w.withTransport(ctx, func(b ops.Backend, t ep.Transport) error {
			return engine.Work(ctx, engine.WorkConfig{
				Leader: w.Member, Model: w.Model, Precision: f.Engine.precision(), Backend: b, Group: w.group,
				Transport: t, TransportName: w.transport, Connected: func() { w.trying("") },
			})
		})
	}, func(ctx context.Context, env *environment) (*node, error) {
		dir, err := env.fetch(ctx, f.Model, f.Engine.dummy())
		if err != nil {
			return nil, err
		}
		return f.Engine.newNode(dir, f.Engine.facts, env.log)
	})
}
