package host

import (
	"slices"

	"github.com/shunt/shunt/ops"
)

func fillRound(op ops.FillRound) {
	first, counts := op.Skip+offset(op.After), ops.Elems[int32](op.Counts.Host)
	inboxes := len(counts) - 1
	end := takeTokens(op, first, counts[:inboxes], true)
	counts[inboxes] = int32(end - first)
	copy(ops.Elems[int32](op.Span.Host), []int32{int32(first), int32(end)})

	signalled, rounds := ops.Elems[int32](op.Signalled.Host), int32(0)
	if op.CountRounds {
		for rounds = 1; end < Live(op.Rows); rounds++ {
			end = takeTokens(op, end, signalled[:inboxes], false)
		}
	}
	copy(signalled, counts)
	for i := range inboxes {
		signalled[i] |= rounds << ops.RoundsShift
	}
}

// takeTokens counts each inbox's rows in the round that begins with a token, and returns the round's end.
func takeTokens(op ops.FillRound, first int, rows []int32, place bool) int {
	clear(rows)
	targets, t := make([]int32, op.IDs.Dim(1)), first
	for ; t < min(Live(op.Rows), first+op.MostTokens); t++ {
		for k := range targets {
			found, _ := lookUp(op.Places, row[int32](op.IDs, t), k, op.Rank+t)
			if targets[k] = found.To; found != nowhere && int(rows[found.To]) == op.Quota {
				return t
			}
		}
		if place {
			placeToken(op, t, t-first, targets, rows)
		}
		for k, to := range targets {
			if to != nowhere.To && slices.Index(targets, to) == k {
				rows[to]++
			}
		}
	}
	return t
}

// placeToken gives token t, which is the i-th of its round, the next row of its choices' inboxes.
func placeToken(op ops.FillRound, t, i int, targets, rows []int32) {
	positions, returns, factors := row[int32](op.Positions, i), row[int32](op.Returns, i), row[float32](op.Factors, i)
	copy(factors, row[float32](op.Weights, t))
	for k, to := range targets {
		if positions[k], returns[k] = ops.NoExpert, ops.NoExpert; to == nowhere.To {
			continue
		}
		positions[k] = rows[to]
		switch home, first := to*int32(op.Capacity)+rows[to], slices.Index(targets, to); {
		case !op.Sum:
			returns[k] = home*int32(len(targets)) + int32(k)
		case first == k:
			returns[k] = home
		default:
			factors[first], factors[k] = 1, 1
		}
	}
}

func agreeRounds(op ops.AgreeRounds) {
	counts := ops.Elems[int32](op.Counts.Host)
	most := slices.Max(counts) >> ops.RoundsShift
	for i := range counts {
		if counts[i] &= 1<<ops.RoundsShift - 1; op.Passed.Present() {
			ops.Elems[int32](op.Passed.Host)[i] = most<<ops.RoundsShift | counts[i]
		}
	}
	if op.Most.Present() {
		ops.Elems[int32](op.Most.Host)[0] = most
	}
}
