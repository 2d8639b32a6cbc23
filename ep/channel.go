package ep

import (
	"slices"

	"github.com/shunt/shunt/ops"
)

// channel is a rank's view of one buffer of every window: where it writes, and what it awaits. Where tokens go straight to
// their experts, an exchange has two legs. Through gateways it has four, of which only the outer two can leave a domain:
//
//	outward:  origin -> each rank, or a gateway of each domain
//	onward:   gateway -> the ranks of its domain
//	back:     expert's rank -> the origin, or its gateway
//	homeward: gateway -> origin
type channel struct {
	capacity int
	forwards bool // tokens travel through gateways
	sums     bool // a token's first stop adds up its outputs, and returns one row
	budget   int  // of multiprocessors
	own      buffer

	outward, onward, back, homeward          leg
	transited, dispatched, relayed, combined arrival

	outwardPlaces             ops.Tensor
	outwardTally, onwardTally ops.Tensor   // only in Layers
	targets                   []ops.Inbox  // the first stops, and then any rounds of borrowed experts
	members                   []ops.Inbox  // those of a gateway's domain
	sources                   []ops.Inbox  // for each origin, where its rows are when they have been dispatched
	returns                   []ops.Tensor // for each origin, where its outputs go next
	homes                     []ops.Tensor // the same at a gateway, for the origins served

	sent     ops.Tensor       // I32 [1]
	fromHost *ops.CombineSend // brings a host's outputs to those of its GPU, if they are apart

	firsts, factors ops.Tensor // as in ops.DispatchSend; only with sums
	unsummed        ops.Tensor // the outputs of this rank's experts, if it adds them up itself

	compact *compaction // nil unless each domain's rows are numbered anew
	inUse   *bool       // nil unless the inbox and the relay are shared with other buffers: the experts are serving a round
}

// leg is a rank's signal at the end of one leg, and its batch.
type leg struct {
	signal ops.Signal
	batch  Batch
}

func (l leg) wired() bool { return len(l.batch.Messages)+len(l.batch.From) > 0 }

// arrival is the flags of some peers, and the counts that they last brought.
type arrival struct {
	flags, counts ops.Tensor
	peers         []int
}

// channelBuilder holds what is needed only while a channel is laid out.
type channelBuilder struct {
	*channel
	index   int // of the buffer
	arena   *ops.Arena
	staging *staging
	link    Link
	buffers []buffer // by rank
	t       topology
}

// addChannel lays out a buffer's channel, unless its mode has no room. It takes that buffer of each window.
func (x *Exchange) addChannel(a *ops.Arena, s *staging, index int, buffers []buffer) {
	link, c := x.link, x.link.Config
	capacity, t := c.shapeOf(index)
	if capacity == 0 {
		return
	}
	b := channelBuilder{
		channel: &channel{capacity: capacity, forwards: t.forwards(), own: buffers[link.Rank], sent: a.New(ops.I32, 1)},
		index:   index, arena: a, staging: s, link: link, buffers: buffers, t: t,
	}
	x.channels[index] = b.channel
	if index >= firstRoundBuffer {
		b.sums, b.budget = c.sums(), c.Multiprocessors
	}
	if b.forwards && c.Compact {
		b.compact = newCompaction(a, c, t.served(link.Rank))
	} else if b.sums {
		b.firsts, b.factors = a.New(ops.I32, capacity, c.TopK), a.New(ops.F32, capacity, c.TopK)
	}
	if index > firstRoundBuffer {
		b.unsummed, b.inUse = x.channels[firstRoundBuffer].unsummed, x.channels[firstRoundBuffer].inUse
	} else if index == firstRoundBuffer && c.SumsOnRanks() {
		b.unsummed = a.New(ops.BF16, len(t), capacity, c.TopK, c.Hidden)
	} else if b.forwards && c.roundBuffers() > 1 {
		b.inUse = new(bool)
	}
	b.layOutward()
	if b.forwards {
		b.layGateway()
	} else {
		b.layDirect()
	}
	b.layBorrowed()
	if link.hasHost() && index >= firstRoundBuffer {
		b.keepOutputs()
	}
}

func (b *channelBuilder) arrive(flags ops.Tensor, peers []int) arrival {
	return arrival{flags.Slice(0, len(peers)), b.arena.New(ops.I32, len(peers)), peers}
}

func (b *channelBuilder) layOutward() {
	rank, c := b.link.Rank, b.link.Config
	b.combined = b.arrive(b.own.combined, b.t.targets(rank))
	b.outward = b.newLeg(ops.PhaseDispatch, b.sent, b.t.origins(rank))
	b.outward.batch.RowParts = MostSegments
	b.outward.batch.RowBytes = c.Precision.RowBytes(c.Hidden) + c.TopK*(ops.I32.Size()+ops.F32.Size())
	b.outwardPlaces = uploadPlaces(b.arena, b.t.outwardPlaces(c.Placement))
	var staged ops.Inbox // unless they are compact, all messages are sent from one copy of the tokens, and differ only in their ids
	for i, target := range b.t.targets(rank) {
		to := b.buffers[target]
		inbox, flag := to.inbox.At(rank), entry(to.dispatched, rank)
		if b.forwards {
			_, gatewayIndex := b.t.firstStop(rank, target)
			inbox, flag = to.transit.At(gatewayIndex), entry(to.transited, gatewayIndex)
		} else if b.mapped(target) {
			inbox = b.leaving(inbox, b.own.inbox.At(rank))
		}
		count, pick := b.sent, ChosenRows
		if b.compact != nil {
			count, pick = entry(b.compact.counts, i), EveryRow
		}
		if message := b.address(&b.outward, target, flag, count); message != nil {
			if staged.IDs.Present() && b.compact == nil {
				staged.IDs = b.staging.like(inbox.IDs)
			} else {
				staged = inbox.Map(b.staging.like)
			}
			message.add(staged.Rows, inbox.Rows, pick, staged.IDs)
			message.add(staged.Scales, inbox.Scales, pick, staged.IDs)
			message.add(staged.IDs, inbox.IDs, EveryRow, ops.Tensor{})
			message.add(staged.Weights, inbox.Weights, EveryRow, ops.Tensor{})
			inbox = staged
		}
		b.targets = append(b.targets, inbox)
	}
	if b.compact != nil {
		b.combined = b.arrive(b.own.combined, append(b.combined.peers, rank))
		b.outward.signal.Counts, b.outward.signal.Flags = b.compact.signalled, append(b.outward.signal.Flags, last(b.combined.flags))
	}
}

// leaving returns an inbox whose rows, if they are to be fetched, stay in another.
func (b *channelBuilder) leaving(inbox, in ops.Inbox) ops.Inbox {
	if b.link.Config.Fetch {
		inbox.Rows, inbox.Scales = in.Rows, in.Scales
	}
	return inbox
}

// layDirect completes a channel on which tokens go straight to their experts' ranks.
//
// Each signal of a combine echoes the count that its dispatch brought. So an origin's own count comes back to it,
// unless a wait has failed: then it is zero, and the sum reads nothing.
func (b *channelBuilder) layDirect() {
	b.dispatched = b.arrive(b.own.dispatched, b.t.origins(b.link.Rank))
	b.back = b.newReturn(b.dispatched.counts, b.link.Config.Placement.mostSlots())
	for origin := range b.t {
		source := b.own.inbox.At(origin)
		if b.mapped(origin) {
			source = b.leaving(source, b.buffers[origin].inbox.At(origin))
		}
		b.sources = append(b.sources, source)
		b.returns = append(b.returns, b.home(&b.back, origin, entry(b.dispatched.counts, origin), b.own.inbox.IDs.At(origin)))
	}
}

// layGateway completes a channel on which tokens travel through gateways. Counts are echoed as in layDirect.
func (b *channelBuilder) layGateway() {
	rank, d := b.link.Rank, b.t[b.link.Rank]
	origins := b.t.origins(rank)
	b.transited = b.arrive(b.own.transited, origins)
	b.onward = b.newLeg(ops.PhaseDispatch, b.transited.counts, nil)
	var relayers, gateways []int
	for _, member := range d.Ranks() {
		b.members, relayers = append(b.members, b.buffers[member].inbox), append(relayers, slices.Repeat([]int{member}, len(origins))...)
		for _, origin := range origins {
			b.onward.signal.Flags = append(b.onward.signal.Flags, entry(b.buffers[member].dispatched, origin))
		}
	}

	var relayFlags []ops.Tensor
	for origin := range b.t {
		gateway, gatewayIndex := b.t.firstStop(origin, rank)
		to := b.buffers[gateway]
		gateways, b.returns = append(gateways, gateway), append(b.returns, to.relay.At(gatewayIndex))
		b.sources = append(b.sources, b.leaving(b.own.inbox.At(origin), to.transit.At(gatewayIndex)))
		relayFlags = append(relayFlags, entry(to.relayedFrom, (rank-d.First)*b.t.served(gateway)+gatewayIndex))
	}
	b.dispatched, b.relayed = b.arrive(b.own.dispatched, gateways), b.arrive(b.own.relayedFrom, relayers)
	b.back = b.newLeg(ops.PhaseCombine, b.dispatched.counts, nil)
	b.back.signal.Flags = relayFlags

	_, largest := b.t.extremes()
	b.homeward = b.newReturn(b.relayed.counts.Slice(0, len(origins)), largest*b.link.Config.Placement.mostSlots())
	for gatewayIndex, origin := range origins {
		b.homes = append(b.homes, b.home(&b.homeward, origin, entry(b.relayed.counts, gatewayIndex), b.own.transit.IDs.At(gatewayIndex)))
	}
}

// newReturn makes the leg on which outputs reach their origins, from stops that have at most so many slots.
func (b *channelBuilder) newReturn(counts ops.Tensor, slots int) leg {
	l := b.newLeg(ops.PhaseCombine, counts, b.t.targets(b.link.Rank))
	l.batch.RowParts = 1
	if !b.sums {
		l.batch.RowParts = min(b.link.Config.TopK, slots)
	}
	l.batch.RowBytes = l.batch.RowParts * BF16.RowBytes(b.link.Config.Hidden)
	return l
}

// home addresses an origin's outputs.
func (b *channelBuilder) home(l *leg, origin int, count, choices ops.Tensor) ops.Tensor {
	to := b.buffers[origin]
	index, outputs := b.t.targetIndex(b.link.Rank), to.outputs
	if b.compact != nil {
		outputs = outputs.At(index)
	}
	message := b.address(l, origin, entry(to.combined, index), count)
	if message == nil {
		return outputs
	}
	shape, pick := outputs, EveryChoice
	if b.sums && b.compact != nil {
		pick = EveryRow
	} else if b.sums {
		shape, pick = shape.View(0, ops.BF16, b.capacity, 1, shape.Dim(2)), FirstChoice
	}
	staged := b.staging.like(shape)
	message.add(staged, outputs, pick, choices)
	return staged
}

func (b *channelBuilder) mapped(rank int) bool { return b.link.Windows[rank].Present() }

// newLeg takes the ranks that write to this one on the same leg.
func (b *channelBuilder) newLeg(phase ops.Phase, counts ops.Tensor, senders []int) leg {
	return leg{
		signal: ops.Signal{Round: b.arena.New(ops.I32, 1), Counts: counts, Rank: b.link.Rank},
		batch:  Batch{Buffer: b.index, Phase: phase, From: slices.DeleteFunc(senders, b.mapped)},
	}
}

// address adds a peer's flag to a leg. It returns the peer's message, or nil if its window is mapped.
func (b *channelBuilder) address(l *leg, peer int, flag, count ops.Tensor) *Message {
	if b.mapped(peer) {
		l.signal.Flags = append(l.signal.Flags, flag)
		return nil
	}
	staged := b.staging.like(flag)
	l.signal.Flags = append(l.signal.Flags, staged)
	l.batch.Messages = append(l.batch.Messages, Message{Peer: peer, Count: count, Flag: staged, FlagOffset: offsetOf(flag)})
	return &l.batch.Messages[len(l.batch.Messages)-1]
}

// add has a message carry staged memory to a part of the peer's window, if there is such a part.
func (m *Message) add(staged, part ops.Tensor, pick Pick, choices ops.Tensor) {
	if part.Present() {
		m.Segments = append(m.Segments, Segment{Data: staged, Offset: offsetOf(part), Pick: pick, Choices: choices})
	}
}

func entry(t ops.Tensor, i int) ops.Tensor { return t.Slice(i, i+1) }

func last(t ops.Tensor) ops.Tensor { return entry(t, t.Dim(0)-1) }
