package ep

// This file has the memory that a wire takes besides the window, on which a transport and a memory plan must agree.

// StagingSize returns the bytes that this rank needs of Link.Staging.
func (x *Exchange) StagingSize() int { return x.staged }

// WireSize bounds the bytes that a GPU transport's Connect takes for this rank's batches, besides the window and the staging. That is a
// manifest for every message and those of all ranks, or else a slab for each addressee and sender of the largest batches.
func (x *Exchange) WireSize() int {
	const perMessage = 512 // for headers and alignment
	c, batches := x.link.Config, x.Batches()
	var manifests, out, in int
	for _, batch := range batches {
		manifests += len(batch.Messages) * (c.ManifestSize(batch.Buffer) + perMessage)
		out, in = max(out, len(batch.Messages)*batch.PackedSize()), max(in, len(batch.From)*batch.PackedSize())
	}
	for buffer := 0; buffer < WindowBuffers && len(batches) > 0; buffer++ {
		manifests += 2 * len(x.link.Windows) * c.ManifestSize(buffer)
	}
	return max(manifests, out+in)
}

// QueueDepth is the puts that a GPU transport asks for in each of its queues, so that a round's are posted without waiting for room.
const QueueDepth = 1024

// QueuesPerPeer returns how many queues a GPU transport asks for to each peer. They take memory, and a NIC has up to 4 ports.
func QueuesPerPeer(ranks int) int {
	if ranks > 64 {
		return 4
	}
	return 8
}

// QueuesSize returns the bytes of a GPU that NCCL takes for those queues. Each is three queue pairs, with 64 bytes for a put and 64 for
// its completion.
func QueuesSize(ranks int) int { return ranks * QueuesPerPeer(ranks) * 3 * QueueDepth * (64 + 64) }

// ManifestSize returns the bytes of a list of the parts that one message of a buffer may have, with 16 for each and for
// a header. The wire of puts sends such a list with the flag, for its Verify.
func (c Config) ManifestSize(buffer int) int {
	return 16 * (1 + c.capacityOf(buffer)*max(MostSegments, c.TopK))
}
