package server

import (
	"strings"
	"testing"

	"github.com/shunt/shunt/cpu"
	"github.com/shunt/shunt/engine"
	"github.com/shunt/shunt/internal/e2e/scripted"
	"github.com/shunt/shunt/ops"
)

func TestStatus(t *testing.T) {
	f := listen(t, Config{})
	a := f.do("GET /", "").expect(t, 200, "<title>shunt</title>")
	if policy := a.header.Get("Content-Security-Policy"); !strings.HasPrefix(policy, "default-src 'none'") || strings.Contains(a.body, "://") {
		t.Errorf("the page may use an outside asset; its policy is %q", policy)
	}
	for _, base := range []string{"/v1", "/v1/"} { // as the log shows it, for a user to click on
		f.do("GET "+base, "").expect(t, 200, "<title>shunt</title>")
	}
	f.do("GET /status", "").expect(t, 503, "model_loading")

	f.with(scripted.Saying("x"))
	f.do("GET /status", "").expect(t, 200, `"expert_load":[[9,1,1,1],[3,3,3,3]]`, `"health":"lost"`, `"waited_seconds":2.5`, `"waiting":3`, `"borrowed_tokens":7`)
	f.do("GET /metrics", "").expect(t, 200,
		`shunt_imbalance_ratio{model_name="tiny"} 1.25`, `shunt_expert_moves_total{model_name="tiny"} 5`,
		`shunt_drafted_tokens_total{model_name="tiny"} 8`, `shunt_accepted_tokens_total{model_name="tiny"} 6`,
		`shunt_recoveries_total{model_name="tiny"} 1`, `shunt_rank_recoveries_total{model_name="tiny",rank="1"} 1`,
		`shunt_rank_up{model_name="tiny",rank="0"} 1`, `shunt_rank_up{model_name="tiny",rank="1"} 0`,
		`shunt_rank_tokens_total{model_name="tiny",rank="0"} 12`, `shunt_rank_expert_tokens_total{model_name="tiny",rank="0"} 24`,
		`shunt_rank_waited_seconds_total{model_name="tiny",rank="0"} 2.5`, `shunt_rank_sent_bytes_total{model_name="tiny",rank="0"} 4096`,
		`shunt_rank_imbalance_ratio{model_name="tiny",rank="0"} 1.5`, `shunt_rank_borrowed_tokens_total{model_name="tiny",rank="0"} 7`)
	if log := f.log.String(); strings.Contains(log, "/status") {
		t.Errorf("polls fill the log:\n%s", log)
	}
}

func TestStatusNamesTheLayersThatHaveExperts(t *testing.T) {
	e, err := engine.Start(t.Context(), engine.Config{ // its layer 0 is dense
		Model: scripted.Path("models/testdata/deepseek_v3"), Backends: []ops.Backend{cpu.New(cpu.Options{Threads: 1})},
	})
	if err != nil {
		t.Fatal(err)
	}
	defer e.Close()
	listen(t, Config{}).with(e).do("GET /status", "").expect(t, 200, `"expert_layers":[1]`)
}
