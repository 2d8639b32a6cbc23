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

// Routing shows whether a batch really spread over the experts. One that does not looks much faster than it is.
type Routing struct {
	Touched  float64 `json:"experts_touched"`  // in one layer and step
	Expected float64 `json:"experts_expected"` // under even routing
}

// meanRouting averages over some steps and a model's sparse layers.
func meanRouting(m models.Shape, steps []timedStep) (r Routing) {
	for _, s := range steps {
		r.Expected += m.ExpertsTouched(s.Decodes+s.PrefillTokens) / float64(len(steps))
		r.Touched += float64(s.ExpertsTouched) / float64(max(m.SparseLayers, 1)*len(steps))
	}
	return r
}

func (r Routing) String() string {
	text := fmt.Sprintf("%.1f of %.1f", r.Touched, r.Expected)
	if r.Touched < 0.97*r.Expected {
		text += " (uneven)"
	}
	return text
}
