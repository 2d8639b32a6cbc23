package conformance

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/ops"
)

// rankOf returns the rank that an origin's token reaches an expert on. Replicas take turns.
func (k *checker) rankOf(origin, token int, expert int32) int {
	if expert == ops.NoExpert {
		return -1
	}
	return k.copies[expert][(origin+token)%len(k.copies[expert])]
}

// choice is one that this rank must have received.
type choice struct {
	origin, token, row, k, expert, slot int
	lone                                bool
	bytes                               []byte
	scales                              []float32
}

// dispatched returns a row as it travels.
func (k *checker) dispatched(row []ops.BFloat16) (bytes []byte, scales []float32) {
	if k.Config.Precision == ep.BF16 {
		return ops.Bytes(row), nil
	}
	for block := range slices.Chunk(row, ops.ScaleBlock) {
		cast := make([]ops.FP8, len(block))
		scales = append(scales, ops.ToFP8(cast, block, k.Config.Precision == ep.FP8PowerOfTwo))
		bytes = append(bytes, ops.Bytes(cast)...)
	}
	return bytes, scales
}

// tokensFrom returns which of an origin's tokens has each row of a round.
func (k *checker) tokensFrom(origin int, r round) (tokens []int) {
	b, topK := k.batches[origin], k.Config.TopK
	for token := r.first; token < min(b.count, r.first+r.received.MaxRows); token++ {
		inDomain := slices.ContainsFunc(b.ids[token*topK:][:topK], func(expert int32) bool {
			return expert != ops.NoExpert && k.domainOf[k.rankOf(origin, token, expert)] == k.domainOf[k.rank]
		})
		if inDomain || !k.compact() {
			tokens = append(tokens, token)
		}
	}
	return tokens
}

// checkReceived checks a round's inbox, and returns its choices by origin and token.
func (k *checker) checkReceived(r round) (choices []choice) {
	hidden, topK, held := k.Config.Hidden, k.Config.TopK, k.x.Held()
	counts := read[int32](k, r.received.Counts)
	for origin, b := range k.batches {
		tokens := k.tokensFrom(origin, r)
		count := len(tokens)
		expect(k, counts[origin:], []int32{int32(count)}, "the count from rank %d", origin)
		inbox := r.received.At(origin).Map(func(t ops.Tensor) ops.Tensor { return t.Slice(0, count) })
		got := k.readRows(inbox.Rows, inbox.Scales)
		slots := slices.Repeat([]int32{ops.NoExpert}, count*topK)
		var weights []float32
		for i := range slots {
			token := tokens[i/topK]
			expert := b.ids[token*topK+i%topK]
			if weights = append(weights, b.weights[token*topK+i%topK]); k.rankOf(origin, token, expert) != k.rank {
				continue
			}
			c := choice{origin: origin, token: token, row: i / topK, k: i % topK, expert: int(expert), slot: slices.Index(held, int(expert))}
			c.bytes, c.scales = k.dispatched(b.rows[token*hidden:][:hidden])
			slots[i], choices = int32(c.slot), append(choices, c)
			if !k.Config.Fetch {
				got.check(c.row, c, "the inbox")
			}
		}
		for i := len(choices) - 1; i >= 0 && choices[i].origin == origin; i-- {
			choices[i].lone = ops.IsLone(slots[choices[i].row*topK:][:topK])
		}
		expect(k, read[int32](k, inbox.IDs), slots, "the slots from rank %d", origin)
		expect(k, read[float32](k, inbox.Weights), weights, "the weights from rank %d", origin)
	}
	return choices
}

// rows are a copy of dispatched rows.
type rows struct {
	k      *checker
	bytes  []byte
	scales []float32
}

func (k *checker) readRows(data, scales ops.Tensor) rows {
	r := rows{k: k}
	if data.Present() {
		r.bytes = read[byte](k, data)
	}
	if scales.Present() {
		r.scales = read[float32](k, scales)
	}
	return r
}

func (r rows) check(i int, c choice, where string) {
	expect(r.k, r.bytes[i*len(c.bytes):], c.bytes, "the bytes of rank %d's row %d in %s", c.origin, c.row, where)
	expect(r.k, r.scales[i*len(c.scales):], c.scales, "the scales of rank %d's row %d in %s", c.origin, c.row, where)
}

// checkGroups returns the choice of each grouped row, or nil for one between groups.
func (k *checker) checkGroups(r round, choices []choice) (sorted []*choice) {
	slices.SortStableFunc(choices, func(a, b choice) int { return cmp.Compare(a.slot, b.slot) })
	sizes, starts := make([]int32, k.groups.Sizes.Len()), []int32{0}
	for slot := range sizes {
		for ; len(choices) > 0 && choices[0].slot == slot; choices = choices[1:] {
			sorted = append(sorted, &choices[0])
			sizes[slot]++
		}
		for len(sorted)%alignment != 0 {
			sorted = append(sorted, nil)
		}
		starts = append(starts, int32(len(sorted)))
	}
	expect(k, read[int32](k, k.groups.Sizes), sizes, "the groups' sizes")
	expect(k, read[int32](k, k.groups.Starts), starts, "the groups' starts")

	used := ops.Inbox{Rows: k.groups.Rows, Scales: k.groups.Scales}.Map(func(t ops.Tensor) ops.Tensor { return t.Slice(0, len(sorted)) })
	got, origins := k.readRows(used.Rows, used.Scales), read[int32](k, k.groups.Origins)
	for i, c := range sorted {
		if c != nil {
			expect(k, origins[i:], []int32{int32(c.origin*r.received.IDs.Dim(1) + c.row)}, "the origin of grouped row %d", i)
			got.check(i, *c, "the groups")
		}
	}
	return sorted
}

// What a sum is added to, and what a BF16 result holds before it is replaced.
const before, untouched = 0.5, -3

// checkSums takes what an expert has made of one of this rank's tokens.
func (k *checker) checkSums(out ops.Tensor, output func(token, expert int) []ops.BFloat16) {
	const bf16Rounding, f32Rounding = 0x1p-8, 0x1p-24
	var got []float32
	rest, ofResult := float32(before), f32Rounding
	if out.DType == ops.F32 {
		got = read[float32](k, out)
	} else {
		rest, ofResult = untouched, bf16Rounding
		for _, b := range read[ops.BFloat16](k, out) {
			got = append(got, b.Float32())
		}
	}
	ofTerms := float64(k.Config.TopK+3) * f32Rounding
	if k.Rows > k.Config.LowLatencyRows && !k.Config.Exact {
		ofTerms += bf16Rounding // a rank's sum, or a gateway's
	}

	own, hidden, topK := k.batches[k.rank], k.Config.Hidden, k.Config.TopK
	for token := range own.count {
		sums, magnitudes := make([]float64, hidden), make([]float64, hidden)
		for i := token * topK; i < (token+1)*topK; i++ {
			if own.ids[i] == ops.NoExpert {
				continue
			}
			for c, y := range output(token, int(own.ids[i])) {
				term := scale * float64(own.weights[i]) * float64(y.Float32())
				sums[c], magnitudes[c] = sums[c]+term, magnitudes[c]+math.Abs(term)
			}
		}
		for c, sum := range sums {
			got, want := float64(got[token*hidden+c]), before+sum
			if bound := 1.01 * (ofTerms*magnitudes[c] + ofResult*math.Abs(want)); k.err == nil && !(math.Abs(got-want) <= bound) {
				k.err = fmt.Errorf("the sum of token %d, channel %d, is %g, and should be %g ± %.2g", token, c, got, want, bound)
			}
		}
	}
	expect(k, got[own.count*hidden:], slices.Repeat([]float32{rest}, (k.Rows-own.count)*hidden), "the rows past the count")
}

// checkCounts follows some exchanges of the same tokens.
func (k *checker) checkCounts(exchanges int) {
	perExpert, perRank, perDomain := make([]int32, len(k.load)), make([]int32, len(k.batches)), make([]int32, k.counts.PerDomain.Len())
	own := k.batches[k.rank]
	for token := range own.count {
		ranks, domains := map[int]bool{}, map[int]bool{}
		for _, expert := range own.ids[token*k.Config.TopK:][:k.Config.TopK] {
			if rank := k.rankOf(k.rank, token, expert); rank >= 0 {
				perExpert[expert]++
				k.load[expert] += uint64(exchanges)
				ranks[rank], domains[k.domainOf[rank]] = true, true
			}
		}
		for rank := range ranks {
			perRank[rank]++
		}
		for domain := range domains {
			perDomain[domain]++
		}
	}
	expect(k, read[int32](k, k.counts.PerExpert), perExpert, "the layout by expert")
	expect(k, read[int32](k, k.counts.PerRank), perRank, "the layout by rank")
	expect(k, read[int32](k, k.counts.PerDomain), perDomain, "the layout by domain")
	expect(k, read[uint64](k, k.x.Load), k.load, "the running load")
}
