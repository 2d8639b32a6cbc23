package engine

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/models"
	"github.com/shunt/shunt/ops"
)

// Plan is how Start would use the memory.
type Plan struct {
	// Context is the most tokens in a sequence. It is less than WantedContext if the cache holds no more.
	Context       int          `json:"context"`
	WantedContext int          `json:"wanted_context"`
	Devices       []DevicePlan `json:"devices"`
	// Advice, unless empty, names the flags with which the same devices would hold a longer context.
	Advice string `json:"advice,omitempty"`

	// Seats and StepTokens are the most sequences that one attention group runs, and the most tokens in its step.
	Seats      int `json:"seats"`
	StepTokens int `json:"step_tokens"`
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
	if err := c.check(); err != nil {
		return p, err
	} else if len(c.Backends) == 0 {
		return p, errors.New("a plan is made for back ends, not for workers")
	}
	return planSites(&c, localSites(c.Backends))
}

// PlanCluster is PlanMemory for workers that need not exist: one on each of some cards, with DomainSize of them in a node.
func PlanCluster(c Config, card ops.Info, cards int) (Plan, error) {
	if err := c.checkSettings(); err != nil {
		return Plan{}, err
	} else if cards < 1 || cards > ep.MaxRanks {
		return Plan{}, fmt.Errorf("a group has from 1 to %d ranks, and not %d", ep.MaxRanks, cards)
	}
	var sites []site
	nodes := ep.DomainsOf(cmp.Or(c.DomainSize, cards), cards)
	for node, size := range nodes {
		for i := range size {
			card.Device = fmt.Sprint("cuda:", i)
			sites = append(sites, site{offer{card, nodes}, fmt.Sprint("node ", node)})
		}
	}
	return planSites(&c, sites)
}

func planSites(c *Config, sites []site) (Plan, error) {
	model, err := models.Open(c.Model, c.Precision)
	if err != nil {
		return Plan{}, err
	}
	l, err := planLayout(c, model, sites)
	if err != nil {
		return Plan{}, err
	}
	p := Plan{
		Context: l.context, WantedContext: cmp.Or(c.MaxModelLen, model.MaxPositions), Advice: l.advice,
		Seats: l.seats, StepTokens: l.tokens, Exchange: l.exchange,
	}
	for _, d := range l.devices(sites[:len(l.pages)]) { // without a host that is not needed
		cache := l.plannedCache(d) // now that it has a size, fixed counts it too
		plan := DevicePlan{Device: d.Device, Free: d.FreeMemory, Fixed: d.fixed - cache, Cache: cache, CacheTokens: l.pages[d.ranks[0]] * ops.PageSize}
		for _, rank := range d.ranks {
			plan.Weights += l.weightBytes(rank)
			plan.Windows += l.windowBytes(rank, sites[rank].Domains)
		}
		p.Devices = append(p.Devices, plan)
	}
	return p, nil
}

func (l *layout) weightBytes(rank int) int64 {
	m := l.part(rank)
	size := m.Bytes()
	experts := func(n int) int64 { return size.Expert * int64(n*m.SparseLayers) }
	switch used := size.Shared + size.Head; {
	case !l.hosted():
		return size.Total - experts(m.Experts-l.slots(rank))
	case rank == ep.HostRank: // which has the embedding too, unless that is the head
		return size.Total - used - experts(l.slots(0))
	default:
		return used + experts(l.slots(0))
	}
}

func (l *layout) windowBytes(rank int, domains []int) int64 {
	if !l.exchanges() {
		return 0
	}
	var plan ops.Arena
	wire := ep.NewExchange(&plan, l.planLink(&plan, rank, domains)).WireSize()
	if l.hosted() && rank == ep.HostRank {
		plan.Size += 2 * plan.Shared // the GPU's window too
	}
	return plan.Size + int64(wire)
}
