package bench

import (
	"fmt"
	"sync"
	"time"

	"github.com/shunt/shunt/engine"
	"github.com/shunt/shunt/models"
)

// stepLog collects an engine's steps. Its add is an engine.Config's OnStep.
type stepLog struct {
	mu    sync.Mutex
	steps []timedStep
}

type timedStep struct {
	engine.StepInfo
	ended time.Time
}

func (l *stepLog) add(info engine.StepInfo) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.steps = append(l.steps, timedStep{info, time.Now()})
}

// take returns the steps since the last call.
func (l *stepLog) take() (steps []timedStep) {
	l.mu.Lock()
	defer l.mu.Unlock()
	steps, l.steps = l.steps, nil
	return steps
}

// decodingTogether returns the first n steps in a row in which so many sequences decode and none prefills, or nil. A run's log may
// begin with a step that was still in flight when the run before it ended.
func decodingTogether(steps []timedStep, sequences, n int) []timedStep {
	first := 0
	for i, s := range steps {
		if s.Decodes != sequences || s.PrefillTokens > 0 {
			first = i + 1
		} else if i+1-first == n {
			return steps[first : i+1]
		}
	}
	return nil
}

// Routing shows whether a batch really spread over the experts. One that does not looks much faster than it is.
type Routing struct {
	Touched  float64 `json:"experts_touched"`    // in one layer and round
	Expected float64 `json:"experts_expected"`   // under even routing
	Replicas int     `json:"replicas,omitempty"` // in a layer; Touched counts each as one more expert, and Expected does not
}

// meanRouting averages over a model's sparse layers and the rounds of some steps. A step is one round, unless it has more
// tokens than one exchange can carry.
func meanRouting(m models.Shape, steps []timedStep) Routing {
	var touched, expected, rounds float64
	for _, s := range steps {
		touched += float64(s.ExpertsTouched) / float64(max(m.SparseLayers, 1))
		for _, tokens := range s.RoundTokens {
			expected += m.ExpertsTouched(tokens)
			rounds++
		}
	}
	return Routing{Touched: touched / max(rounds, 1), Expected: expected / max(rounds, 1)}
}

func (r Routing) String() string {
	text := fmt.Sprintf("%.1f of %.1f", r.Touched, r.Expected)
	if r.Replicas > 0 {
		text += fmt.Sprintf(" + %d replicas", r.Replicas)
	}
	if r.Touched < 0.97*r.Expected {
		text += " (uneven)"
	}
	return text
}
