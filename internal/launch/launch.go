// Package launch turns a model's name and some options into a running engine. It fetches the model, picks the devices,
// starts worker processes where ranks need them, and falls back from one transport to the next.
//
//	leader:      Start  ── internal/cluster ──  WorkerProgram.Run (a process for each rank)
//	other nodes: Follow ──────────┘
//
// Any program may call Start. Only one that names a Program gets worker processes; the ranks of any other are goroutines.
package launch

import (
	"context"
	"errors"
	"io/fs"
	"path/filepath"

	"github.com/shunt/shunt/engine"
	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/ep/peer"
	"github.com/shunt/shunt/internal/cluster"
	"github.com/shunt/shunt/internal/modeldir"
	"github.com/shunt/shunt/models"
	"github.com/shunt/shunt/ops"
	"github.com/shunt/shunt/weights"
	"github.com/shunt/shunt/weights/hub"
)

// Start returns an engine that is ready, for a model that is a folder or a name on the hub. The context bounds only the
// start. A caller that wants the folder too, for its tokenizer, calls Fetch first and passes that, with no Revision.
func Start(ctx context.Context, model string, o Options) (*engine.Engine, error) {
	dir, err := Fetch(ctx, model, o)
	if err == nil {
		err = o.FetchDrafter(ctx, dir)
	}
	if err != nil {
		return nil, err
	}
	configure := o.InProcess
	if o.UsesProcesses() {
		configure = o.withWorkers
	}
	config, err := configure(dir)
	if err != nil {
		return nil, err
	}
	return engine.Start(ctx, config)
}

// Fetch returns the folder of a model, which it downloads if it has to: without its weights under RandomWeights, and not at
// all if the options or the model's config are refused.
func Fetch(ctx context.Context, model string, o Options) (dir string, err error) {
	if err := o.Check(); err != nil {
		return "", err
	}
	return hub.Fetch(ctx, model, hub.Options{
		Revision: o.Revision, Refresh: o.Refresh, Progress: o.Progress, SkipWeights: o.RandomWeights,
		Accept: func(dir string) error {
			settings := o.Settings(dir)
			settings.DraftModel = "" // it may not have been fetched yet
			m, err := settings.OpenModel()
			if err != nil || !modeldir.IsGGUF(dir) {
				return err
			}
			return checkGGUFHeader(m, dir)
		},
	})
}

// checkGGUFHeader judges what a header has beyond a config: the tokenizer, if any, and the tensors' names and shapes.
func checkGGUFHeader(m *models.Model, path string) error {
	if _, err := modeldir.ReadText(filepath.Join(path, "tokenizer.json")); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return m.CheckGGUFHeader(path)
}

// Follow is Start for every node but the first. It runs this node's workers until the leader ends.
func Follow(ctx context.Context, model string, o Options) error {
	dir, err := Fetch(ctx, model, o)
	if err == nil {
		err = o.FetchDrafter(ctx, dir)
	}
	if err != nil {
		return err
	}
	node, err := o.NewNode(o.engineJob(dir))
	if err != nil {
		return err
	}
	free, err := o.addHostCache(node)
	if err != nil {
		return err
	}
	defer free()
	return cluster.Follow(ctx, node.Config)
}

// InProcess returns the configuration of an engine whose ranks are goroutines. Its back ends are open, and the engine closes them.
func (o Options) InProcess(dir string) (engine.Config, error) {
	ranks := o.ranks()
	if o.CPUExperts != 0 {
		ranks = 1
	}
	backends, err := o.OpenBackends(ranks)
	if err != nil {
		return engine.Config{}, err
	}
	config, onCPU := o.Settings(dir), backends[0].Info().Host
	config.Backends, config.Transport, config.Exact = backends, peer.Connect, config.Exact || onCPU
	cards := map[string]bool{}
	for _, b := range backends {
		if !onCPU {
			cards[b.Info().Device] = true
		}
	}
	if len(backends) == 1 && !onCPU {
		o.CPUExperts = o.cpuExpertsFor(config, backends[0].Info())
	}
	o.addTiers(&config, len(cards))
	if o.CPUExperts != 0 && !onCPU {
		config.Backends = append(config.Backends, o.openCPUBesideGPU())
		config.CPUExperts = o.CPUExperts
	}
	return config, nil
}

func (o Options) withWorkers(dir string) (engine.Config, error) {
	node, err := o.NewNode(o.engineJob(dir))
	if err != nil {
		return engine.Config{}, err
	}
	leader, err := cluster.Lead(node.Config)
	if err != nil {
		return engine.Config{}, err
	}
	config := o.Settings(dir)
	config.Cluster, config.MaxRestarts, config.Exact = engineCluster{leader}, o.MaxRestarts, config.Exact || node.onCPU
	o.addTiers(&config, node.cards)
	return config, nil
}

// engineCluster is an engine.Cluster.
type engineCluster struct{ *cluster.Leader }

func (c engineCluster) Launch(ctx context.Context, wanted func(string) bool) (all []engine.Worker, err error) {
	workers, err := c.Leader.Launch(ctx, wanted)
	for _, w := range workers {
		all = append(all, w)
	}
	return all, err
}

// engineTask runs a rank of an engine. Its argument is the model's folder on the worker's node.
var engineTask = Task{Name: "engine", Run: func(ctx context.Context, w *Worker) error {
	var dir string
	if err := w.Argument(&dir); err != nil {
		return err
	}
	hostCache, err := inheritedHostCache()
	if err != nil {
		return err
	}
	return w.WithTransport(ctx, func(b ops.Backend, t ep.Transport) error {
		return engine.Work(ctx, engine.WorkConfig{
			Leader: w.Leader, Model: dir, DraftModel: w.Options.DraftModel, Backend: b, Group: w.Group,
			Transport: t, TransportName: w.choices[0].Transport, Connected: w.Connected, HostCache: hostCache,
		})
	})
}}

func (o Options) engineJob(dir string) Job {
	return Job{Task: engineTask.Name, Argument: dir, Facts: func() (map[string]string, error) { return o.engineFacts(dir) }}
}

// engineFacts are what the nodes of an engine must agree on.
func (o Options) engineFacts(dir string) (map[string]string, error) {
	facts := o.Facts(map[string]any{
		"Overrides": o.Overrides, "RandomWeights": o.RandomWeights, "MaxModelLen": o.MaxModelLen, "MaxNumSeqs": o.MaxNumSeqs,
		"MaxNumBatchedTokens": o.MaxNumBatchedTokens, "MemoryUtilization": o.MemoryUtilization,
		"Precision.Quantization": o.Precision.Quantization, "Precision.Cache": o.Precision.Cache, "TensorParallelSize": o.TensorParallelSize,
	})
	for field, given := range map[string]bool{"CacheDir": o.CacheDir != "", "KVTransfer": o.KVTransfer != nil} {
		if given {
			facts[o.name(field)] = "given"
		}
	}
	samples, err := modeldir.Samples(dir, !o.RandomWeights)
	for file, sample := range samples {
		facts["the digest of the model's "+file] = sample
	}
	if err != nil || o.RandomWeights {
		return facts, err
	}
	samples, err = weights.Samples(dir)
	for file, sample := range samples {
		facts["the digest of the tensors in "+file] = sample
	}
	return facts, err
}
