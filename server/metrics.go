package server

import (
	"strconv"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/common/expfmt"

	"github.com/shunt/shunt/engine"
	"github.com/shunt/shunt/openai"
)

type metrics struct {
	registry          *prometheus.Registry
	requests          *prometheus.CounterVec
	duration          *prometheus.HistogramVec
	firstToken, token prometheus.Histogram
}

func newMetrics() *metrics {
	seconds := func(name, help string, from float64) prometheus.HistogramOpts {
		return prometheus.HistogramOpts{Name: name, Help: help, Buckets: prometheus.ExponentialBuckets(from, 1.5, 28)}
	}
	m := &metrics{
		registry: prometheus.NewRegistry(),
		requests: prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: "shunt_requests_total", Help: "Finished requests. Status 499 is a client that left.",
		}, []string{"route", "status"}),
		duration: prometheus.NewHistogramVec(
			seconds("shunt_request_duration_seconds", "From a request's arrival to its end.", 0.02), []string{"route"}),
		firstToken: prometheus.NewHistogram(
			seconds("shunt_time_to_first_token_seconds", "From a request's arrival to a choice's first token.", 0.005)),
		token: prometheus.NewHistogram(
			seconds("shunt_time_between_tokens_seconds", "From one token of a choice to the next.", 0.0005)),
	}
	m.registry.MustRegister(m.requests, m.duration, m.firstToken, m.token,
		collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	return m
}

func (m *metrics) count(route string, status int, took time.Duration) {
	m.requests.WithLabelValues(route, strconv.Itoa(status)).Inc()
	m.duration.WithLabelValues(route).Observe(took.Seconds())
}

// observe shares a wait among the tokens that came together after it.
func (m *metrics) observe(p openai.Progress) {
	if p.First {
		m.firstToken.Observe(p.Waited.Seconds())
		return
	}
	for range p.Tokens {
		m.token.Observe(p.Waited.Seconds() / float64(p.Tokens))
	}
}

// watchEngine publishes the engine's stats. Three go under vLLM's names too, which inference gateways read.
func (m *metrics) watchEngine(model string, stats func() engine.Stats) {
	labels := prometheus.Labels{"model_name": model}
	gauge := func(name, alias, help string, value func() float64) {
		for _, name := range []string{name, alias} {
			m.registry.MustRegister(prometheus.NewGaugeFunc(prometheus.GaugeOpts{Name: name, Help: help, ConstLabels: labels}, value))
		}
	}
	gauge("shunt_sequences_waiting", "vllm:num_requests_waiting", "Sequences in the queue.",
		func() float64 { return float64(stats().Waiting) })
	gauge("shunt_sequences_running", "vllm:num_requests_running", "Sequences that are running.",
		func() float64 { return float64(stats().Running) })
	gauge("shunt_cache_usage_ratio", "vllm:kv_cache_usage_perc", "The share of the cache that running sequences hold, from 0 to 1.",
		func() float64 { return stats().CacheUsage })

	counter := func(name, help string, value func() int64) {
		opts := prometheus.CounterOpts{Name: name, Help: help, ConstLabels: labels}
		m.registry.MustRegister(prometheus.NewCounterFunc(opts, func() float64 { return float64(value()) }))
	}
	counter("shunt_prompt_tokens_total", "Tokens of prompts.", func() int64 { return stats().PromptTokens })
	counter("shunt_cached_tokens_total", "Tokens of prompts that were found in the cache.", func() int64 { return stats().CachedTokens })
	counter("shunt_output_tokens_total", "Tokens generated.", func() int64 { return stats().OutputTokens })
	counter("shunt_preemptions_total", "Times that a sequence gave up its cache to another.", func() int64 { return stats().Preemptions })
}

func scrape(x *exchange) error {
	families, err := x.metrics.registry.Gather()
	if err != nil {
		return err
	}
	x.http.SetContentType(string(expfmt.NewFormat(expfmt.TypeTextPlain)))
	for _, family := range families {
		if _, err := expfmt.MetricFamilyToText(x.http, family); err != nil {
			return err
		}
	}
	return nil
}
