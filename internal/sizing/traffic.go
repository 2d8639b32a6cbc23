package sizing

// The time of a call with one token, measured among ranks that share an H100, and what a hop between cards is presumed to add.
const (
	dispatchSeconds, combineSeconds, meetingSeconds = 11.6e-6, 6e-6, 4.3e-6
	nvlinkSeconds, rdmaSeconds                      = 2e-6, 15e-6

	networkShare = 0.9 // of a NIC's nominal rate

	exchangeLatency = "latency of exchanges" // a key of Step.Parts
)

// Traffic is bytes that one rank sends.
type Traffic struct {
	NVLink float64 `json:"nvlink_bytes"`
	RDMA   float64 `json:"rdma_bytes"`
}

func (t Traffic) times(n float64) Traffic { return Traffic{n * t.NVLink, n * t.RDMA} }

// addExchanges adds a pass's dispatches and combines, and the gathers and reductions of an attention group.
func (e estimator) addExchanges(s *Step, p pass) {
	m, x := e.model, e.Memory.Exchange
	send := func(calls int, latency float64, t Traffic) (all, onWire float64) {
		seconds, cause := t.NVLink/e.Cluster.Card.NVLink, "NVLink"
		if network := t.RDMA / (networkShare * e.Cluster.Network); network > seconds {
			seconds, onWire, cause = network, network-seconds, "RDMA"
		}
		latency += nvlinkSeconds
		if t.RDMA > 0 {
			latency, onWire = latency+rdmaSeconds, onWire+rdmaSeconds
		}
		t = t.times(float64(calls))
		s.Traffic = Traffic{s.Traffic.NVLink + t.NVLink, s.Traffic.RDMA + t.RDMA}
		s.Parts[cause] += float64(calls) * seconds
		s.Parts[exchangeLatency] += float64(calls) * latency
		return latency + seconds, onWire
	}

	own := ceilDiv(p.tokens, e.GroupSize)
	if e.GroupSize > 1 { // around attention and dense layers, in BF16 out and in float32 back
		calls, values := 2*m.Layers-m.SparseLayers, Traffic{NVLink: float64(own * m.Hidden * (e.GroupSize - 1))}
		send(calls, meetingSeconds, values.times(2))
		send(calls, meetingSeconds, values.times(4))
	}
	if e.Placement == nil {
		return
	}
	row, rounds := x.Precision.RowBytes(m.ExpertHidden), 1.0
	out, back := e.lowLatencyRows()
	if own > x.LowLatencyRows {
		out, rounds = e.throughputRows(), float64(x.Rounds(own))
		if back = out; !x.SumsOnRanks() { // each output goes to the origin or its gateway
			back.NVLink = float64(m.TopK) * (1 - float64(e.Cluster.nodes())/float64(e.Cluster.Cards))
		}
	}
	s.rounds = rounds
	s.Dispatch, s.onWire[0] = send(m.SparseLayers, rounds*dispatchSeconds, out.times(float64(own*row)))
	s.Combine, s.onWire[1] = send(m.SparseLayers, rounds*combineSeconds, back.times(float64(own*2*m.ExpertHidden)))
}

// reaches returns the chance that a token chooses an expert on some ranks.
func (e estimator) reaches(ranks int) float64 {
	m, missed := e.model, 1.0
	elsewhere := float64(m.Experts) * (1 - float64(ranks)/float64(e.Cluster.Cards))
	for i := range m.TopK {
		missed *= max(elsewhere-float64(i), 0) / float64(m.Experts-i)
	}
	return 1 - missed
}

// lowLatencyRows returns a token's rows. One goes to each rank that it chooses, and one comes back for each choice.
func (e estimator) lowLatencyRows() (out, back Traffic) {
	c := e.Cluster
	peers := Traffic{float64(c.neighbours() - 1), float64(c.Cards - c.neighbours())}
	return peers.times(e.reaches(1)), peers.times(float64(e.model.TopK) / float64(c.Cards))
}

// throughputRows returns a token's rows, each way. It crosses once to each node that it chooses, whose gateway passes it on.
func (e estimator) throughputRows() Traffic {
	c := e.Cluster
	return Traffic{float64(c.Cards-c.nodes()) * e.reaches(1), float64(c.nodes()-1) * e.reaches(c.neighbours())}
}
