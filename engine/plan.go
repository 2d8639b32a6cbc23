package engine

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/shunt/shunt/engine/internal/plan"
	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/ops"
)

// ErrNoRoom is the error of a model that the devices cannot hold. It comes wrapped, with the figures.
var ErrNoRoom = plan.ErrNoRoom

// Plan is how Start would use the memory.
type Plan struct {
	// Context is the most tokens in a sequence. It is less than WantedContext if the KV cache holds no more.
	Context       int          `json:"context"`
	WantedContext int          `json:"wanted_context"`
	Devices       []DevicePlan `json:"devices"`
	// Advice, unless empty, names the settings with which the same devices would hold a longer context.
	Advice string `json:"advice,omitempty"`

	// SequenceSlots and StepTokens are the most sequences that one attention group runs, and the most tokens in its step.
	SequenceSlots int `json:"seats"`
	StepTokens    int `json:"step_tokens"`
	// OverlapDecodeTokens and OverlapPrefillTokens are those of Config, or 0 if no step will overlap. OverlapForced says that all
	// steps which are so large will.
	OverlapDecodeTokens  int  `json:"overlap_decode_tokens,omitempty"`
	OverlapPrefillTokens int  `json:"overlap_prefill_tokens,omitempty"`
	OverlapForced        bool `json:"overlap_forced,omitempty"`
	// CPUExperts is how many experts of each layer the CPU holds. Unless that is 0, the last of the Devices is the host. The GPU
	// then has room to keep copies of StayingExperts of them.
	CPUExperts     int `json:"cpu_experts,omitempty"`
	StayingExperts int `json:"staying_experts,omitempty"`
	// Exchange is zero if the ranks exchange nothing.
	Exchange ep.Config `json:"-"`
}

// DevicePlan is one device's part of a Plan, in bytes.
type DevicePlan struct {
	Device string `json:"device"`
	Free   int64  `json:"free"`
	Fixed  int64  `json:"fixed"` // weights and buffers
	Cache  int64  `json:"cache"`

	// These are parts of Fixed. Windows has the exchange's staging and its wire's buffers too.
	Weights int64 `json:"weights"`
	Windows int64 `json:"windows"`
	// CacheTokens is what the cache of each of its ranks holds.
	CacheTokens int `json:"cache_tokens"`
}

// PlanMemory returns Start's plan, or why the model does not fit. It reads only config.json, allocates nothing on
// the back ends, and closes them.
func PlanMemory(c Config) (p Plan, err error) {
	defer func() { err = errors.Join(err, ops.CloseAll(c.Backends)) }()
	c = c.withDefaults()
	if err := c.check(); err != nil {
		return p, err
	} else if len(c.Backends) == 0 {
		return p, errors.New("a plan is made for back ends, not for workers")
	}
	return planSites(c, plan.LocalSites(c.Backends))
}

// PlanCluster is PlanMemory for workers that need not exist: one on each of some cards, with DomainSize of them in a node.
func PlanCluster(c Config, card ops.Info, cards int) (Plan, error) {
	c = c.withDefaults()
	if err := cmp.Or(c.checkSettings(), c.settings().CheckRoles(nil)); err != nil {
		return Plan{}, err
	} else if cards < 1 || cards > ep.MaxRanks {
		return Plan{}, fmt.Errorf("a group has from 1 to %d ranks, and not %d", ep.MaxRanks, cards)
	}
	var sites []plan.Site
	nodes := ep.DomainsOf(cmp.Or(c.DomainSize, cards), cards)
	for node, size := range nodes {
		for i := range size {
			card.Device = fmt.Sprint("cuda:", i)
			sites = append(sites, plan.Site{Info: card, Domains: nodes, Node: fmt.Sprint("node ", node)})
		}
	}
	return planSites(c, sites)
}

// PlanWithHost is PlanMemory for one card and the CPU beside it, which need not exist. Unless Config.CPUExperts is 0, the CPU
// gets experts.
func PlanWithHost(c Config, card, host ops.Info) (Plan, error) {
	c = c.withDefaults()
	sites := []plan.Site{{Info: card}}
	if c.CPUExperts != 0 {
		sites = append(sites, plan.Site{Info: host})
	}
	if err := cmp.Or(c.checkSettings(), c.settings().CheckRoles(sites)); err != nil {
		return Plan{}, err
	}
	return planSites(c, sites)
}

func planSites(c Config, sites []plan.Site) (Plan, error) {
	model, err := c.OpenModel()
	if err != nil {
		return Plan{}, err
	}
	planner := c.planner(model)
	planned, usage, err := planner.Explain(sites)
	if err != nil {
		return Plan{}, err
	}
	p := Plan{
		Context: planned.Context, WantedContext: planner.WantedContext(), Advice: planned.Advice,
		SequenceSlots: planned.SequenceSlots, StepTokens: planned.StepTokens, Exchange: planned.Exchange,
		OverlapDecodeTokens: planned.Overlap.DecodeTokens, OverlapPrefillTokens: planned.Overlap.PrefillTokens, OverlapForced: planned.Overlap.Forced,
	}
	if planned.HasCPUExperts() {
		p.CPUExperts, p.StayingExperts = planned.Ranks[ep.HostRank].ExpertSlots, planned.Exchange.Host.StayingSlots
	}
	for _, u := range usage {
		p.Devices = append(p.Devices, DevicePlan(u))
	}
	return p, nil
}
