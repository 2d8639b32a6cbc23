package bench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/shunt/shunt/engine"
	"github.com/shunt/shunt/models"
)

// ModelCases are what Model measures. Entries of 0 in the lists are skipped.
type ModelCases struct {
	Prefill              []int // prompt lengths
	Decode               []int // batch sizes
	PromptLen, OutputLen int   // of each decoding sequence
	Repeat               int
	FullSampling         bool
}

// Check refuses cases that no model could run.
func (c ModelCases) Check() error {
	if c.PromptLen < 1 || c.OutputLen < 1 || c.Repeat < 1 {
		return errors.New("--prompt-len, --output-len and --repeat must be at least 1")
	}
	return nil
}

// ModelReport is the outcome of Model.
type ModelReport struct {
	Hardware     Hardware      `json:"hardware"`
	StartSeconds float64       `json:"start_seconds"`
	Results      []ModelResult `json:"results"`
}

// ModelResult is the median run of one case.
type ModelResult struct {
	Phase           string  `json:"phase"` // prefill or decode
	Sequences       int     `json:"sequences"`
	PromptLen       int     `json:"prompt_len"`
	TokensPerSecond float64 `json:"tokens_per_second"`
	Limit           float64 `json:"limit,omitempty"`
	Share           float64 `json:"share_of_limit,omitempty"`
	Routing
	Drafts *Drafts `json:"drafts,omitempty"` // nil without a drafter. The limit is then that of steps without drafts
}

// Print writes the report as a table.
func (r ModelReport) Print(w io.Writer) error {
	var rows []string
	header := "phase\tsequences\tprompt\ttokens/s\tlimit\tshare\texperts touched\t"
	if slices.ContainsFunc(r.Results, func(c ModelResult) bool { return c.Drafts != nil }) {
		header += "accepted a step\t"
	}
	for _, c := range r.Results {
		rows = append(rows, fmt.Sprintf("%s\t%d\t%d\t%.1f\t%s%v\t%s", c.Phase, c.Sequences, c.PromptLen, c.TokensPerSecond,
			limitCells(c.Limit, c.Share), c.Routing, c.Drafts.cell()))
	}
	return printTable(w, r.Hardware, header, rows)
}

// Model starts an engine and times random prompts through it, scheduling and sampling included.
// The cases must have passed their Check.
func Model(ctx context.Context, config engine.Config, cases ModelCases, given Ceilings) (report ModelReport, err error) {
	b := &modelBench{ModelCases: cases, forced: config.ForcedAcceptance, random: rand.New(rand.NewPCG(1, 2))}
	peers := config.Backends
	if config.CPUExperts != 0 {
		peers = peers[:1]
	}
	b.hardware, config.OnStep = describe(peers, given), b.steps.add
	began := time.Now()
	b.engine, err = engine.Start(ctx, config)
	if err != nil {
		return report, err
	}
	defer func() { err = errors.Join(err, b.engine.Close()) }()
	if len(b.engine.Status().Ranks) > len(peers) { // no one ceiling limits a GPU and its host
		b.hardware = Hardware{Name: b.hardware.Name + " and " + config.Backends[1].Info().Name, Devices: 2, Ranks: 2}
	}
	b.copies = max(1, b.hardware.Devices/max(config.TensorParallelSize, 1))
	if len(peers) > 1 {
		b.replicas = config.RedundantExperts
	}
	report = ModelReport{Hardware: b.hardware, StartSeconds: time.Since(began).Seconds()}
	b.model, err = models.OpenOverridden(config.Model, config.Overrides, config.Precision)
	if err != nil {
		return report, err
	}
	if b.longestDraft, err = longestDraft(config); err != nil {
		return report, err
	}
	longest, most := slices.Max(append([]int{cases.PromptLen}, cases.Prefill...)), b.engine.Limits().MaxModelLen
	if longest >= most {
		return report, fmt.Errorf("a prompt of %d tokens leaves no room in a context of %d: lower --prefill or --prompt-len", longest, most)
	}

	if _, err := b.prefill(ctx, min(cases.PromptLen, 64)); err != nil { // warms up
		return report, err
	}
	for _, phase := range []struct {
		sizes []int
		run   func(context.Context, int) (ModelResult, error)
	}{{cases.Prefill, b.prefill}, {cases.Decode, b.decode}} {
		for _, size := range phase.sizes {
			if size <= 0 {
				continue
			}
			var runs []ModelResult
			for range cases.Repeat {
				run, err := phase.run(ctx, size)
				if err != nil {
					return report, err
				}
				runs = append(runs, run)
			}
			slices.SortFunc(runs, func(a, b ModelResult) int { return cmp.Compare(a.TokensPerSecond, b.TokensPerSecond) })
			report.Results = append(report.Results, runs[(len(runs)-1)/2])
		}
	}
	return report, nil
}

type modelBench struct {
	ModelCases
	copies   int // of the weights that are no expert's, which a step must read
	replicas int // of experts, in each sparse layer
	engine   *engine.Engine
	model    *models.Model
	hardware Hardware
	random   *rand.Rand
	steps    stepLog

	longestDraft int
	forced       *float64 // as in engine.Config
}

// run takes some sequences to their ends, and returns when it began and its steps.
func (b *modelBench) run(ctx context.Context, sequences, promptLen, maxTokens int) (time.Time, []timedStep, error) {
	requests := make([]engine.Request, sequences)
	for i := range requests {
		requests[i] = b.request(promptLen, maxTokens)
	}
	began := time.Now()
	streams := make([]engine.Stream, sequences)
	for i, r := range requests {
		var err error
		if streams[i], err = b.engine.Submit(ctx, r); err != nil {
			return began, nil, err
		}
	}
	for _, s := range streams {
		for event := (engine.Event{}); event.Finish == ""; {
			var err error
			if event, err = s.Next(); err != nil {
				return began, nil, err
			}
		}
	}
	return began, b.steps.take(), nil
}

func (b *modelBench) request(promptLen, maxTokens int) engine.Request {
	r := engine.Request{MaxTokens: maxTokens, Sampling: engine.Sampling{Temperature: 1, Seed: b.random.Uint64()}}
	for range promptLen {
		r.Prompt = append(r.Prompt, b.random.Int32N(int32(b.model.Vocab)))
	}
	if b.FullSampling {
		r.Sampling.TopP, r.Sampling.RepetitionPenalty, r.Sampling.FrequencyPenalty = 0.9, 1.1, 0.1
		r.Logprobs, r.TopLogprobs = true, 5
	}
	return r
}

func (b *modelBench) prefill(ctx context.Context, length int) (ModelResult, error) {
	began, steps, err := b.run(ctx, 1, length, 1)
	if err != nil {
		return ModelResult{}, err
	}
	steps = slices.DeleteFunc(steps, func(s timedStep) bool { return s.PrefillTokens == 0 }) // such as one that only copies a snapshot
	return b.result(ModelResult{Phase: "prefill", Sequences: 1, PromptLen: length}, began, steps, b.model.LeastAttentionFLOPs(length)), nil
}

// decode times the steps in which every sequence decodes. The sequences that start first decode while the others prefill,
// and may end too soon. The run is then repeated, with as many more tokens as those prefills took steps.
func (b *modelBench) decode(ctx context.Context, sequences int) (ModelResult, error) {
	if most := b.engine.Limits().MaxNumSeqs; sequences > most {
		return ModelResult{}, fmt.Errorf("%d sequences cannot decode where %d run at once: raise --max-num-seqs or --max-num-batched-tokens", sequences, most)
	}
	for maxTokens, attempt := b.OutputLen+4, 0; attempt < 3; attempt++ {
		_, steps, err := b.run(ctx, sequences, b.PromptLen, maxTokens*stepTokens(b.longestDraft, b.forced))
		if err != nil {
			return ModelResult{}, err
		}
		if together := decodingTogether(steps, sequences, 1+b.OutputLen); together != nil {
			result := ModelResult{Phase: "decode", Sequences: sequences, PromptLen: b.PromptLen}
			if b.longestDraft > 0 {
				result.Drafts = meanDrafts(together[1:], b.forced)
			}
			return b.result(result, together[0].ended, together[1:], 0), nil
		}
		maxTokens = b.OutputLen + 4 + max(len(steps)-maxTokens, 0) + attempt
	}
	return ModelResult{}, fmt.Errorf("%d sequences of %d tokens never decoded %d steps together: the KV cache or the context is too small",
		sequences, b.PromptLen, b.OutputLen)
}

// result fills in the speed of some steps. Their limit counts the weights of evenly routed tokens as they are stored,
// the KV cache that is read, and each recurrent state read and written.
func (b *modelBench) result(r ModelResult, began time.Time, steps []timedStep, attentionFLOPs float64) ModelResult {
	m, size := b.model, b.model.Bytes()
	var tokens, accepted, bytes float64
	for _, s := range steps {
		n := s.Decodes + s.PrefillTokens
		experts := m.ExpertsTouched(n)
		tokens, accepted = tokens+float64(n), accepted+float64(s.AcceptedTokens)
		bytes += float64(b.copies)*float64(size.Shared+size.Head) + experts*float64(size.Expert)*float64(m.SparseLayers) +
			float64(r.Sequences)*float64(m.CacheTraffic(s.ContextTokens/r.Sequences, max(n/r.Sequences, 1)))
	}
	r.Routing = meanRouting(m.Shape, steps)
	r.Replicas = b.replicas
	r.TokensPerSecond = (tokens + accepted) / steps[len(steps)-1].ended.Sub(began).Seconds()
	flops := tokens*(m.SharedFLOPs()+m.ExpertFLOPs()*float64(m.TopK*m.SparseLayers)) + attentionFLOPs
	if least := b.hardware.least(bytes, flops); least > 0 {
		r.Limit = tokens / least
		r.Share = r.TokensPerSecond / r.Limit
	}
	return r
}
