package host

import "github.com/shunt/shunt/ops"

// bindDraft returns nil for an operation that is not one of speculative decoding.
func bindDraft(op ops.Op) func() {
	switch op := op.(type) {
	case ops.Resolve:
		return func() { resolve(op) }
	case ops.Fork:
		return func() { fork(op) }
	case ops.Accept:
		return func() { accept(op) }
	case ops.Propose:
		return func() { propose(op) }
	}
	return nil
}

func ints(t ops.Tensor) []int32 { return ops.Elems[int32](t.Host) }

// move returns by how many tokens entry i of some moves goes on.
func move(moves, accepted ops.Tensor, i int) int32 {
	if slot := ints(moves)[i]; slot != ops.NoMove {
		return ints(accepted)[slot]
	}
	return 0
}

func resolve(op ops.Resolve) {
	starts, positions, tokens := ints(op.Batch.Starts), ints(op.Batch.Positions), ints(op.Tokens)
	for s := range Live(op.Batch.Decodes) + Live(op.Batch.Chunks) {
		for t := starts[s]; t < starts[s+1]; t++ {
			if tokens[t] < 0 {
				tokens[t] = ints(op.Last)[^tokens[t]]
			}
			positions[t] += move(op.Moves, op.Accepted, s)
			for _, b := range []*ops.Batch{&op.Batch, &op.WindowBatch} {
				if b.BlockTables.Present() {
					page := ints(b.BlockTables)[ints(b.BlockTableStarts)[s]+positions[t]/ops.PageSize]
					ints(b.SlotMapping)[t] = page*ops.PageSize + positions[t]%ops.PageSize
				}
			}
		}
	}
}

// rowsOf returns a sequence's first row, the parameters of all its rows, and its tokens.
func rowsOf(v *ops.Verification, s int) (first int, params []ops.SamplingParams, tokens []int32) {
	firstRows, starts := ints(v.FirstRows), ints(v.Batch.Starts)
	return int(firstRows[s]), ops.Elems[ops.SamplingParams](v.Params.Host)[firstRows[s]:firstRows[s+1]], ints(v.Tokens)[starts[s]:starts[s+1]]
}

func fork(op ops.Fork) {
	for s := range Live(op.Batch.Chunks) {
		_, params, tokens := rowsOf(&op.Verification, s)
		for row := 1; row < len(params); row++ {
			from, to := int(params[0].SequenceSlot), int(params[row].SequenceSlot)
			if params[row].Biased {
				copy(op.Bias.At(to).Host, op.Bias.At(from).Host)
			}
			if params[row].Penalized {
				seen := ints(op.Seen.At(to))
				copy(seen, ints(op.Seen.At(from)))
				for _, token := range tokens[1 : row+1] {
					seen[token] += 2
				}
			}
		}
	}
}

func accept(op ops.Accept) {
	for s := range Live(op.Batch.Chunks) {
		first, params, tokens := rowsOf(&op.Verification, s)
		sampled, n := ops.Elems[ops.Sampled](op.Sampled.Host)[first:], 0
		for n+1 < len(params) && sampled[n].Token == tokens[n+1] && sampled[n+1].Token != ops.Broken {
			n++
		}
		if op.Batch.Drafts.Present() {
			ints(op.Batch.Drafts)[s] = int32(len(tokens) - 1 - n)
		}
		if len(params) == 0 {
			continue
		}
		slot := int(params[0].SequenceSlot)
		ints(op.Accepted)[slot], ints(op.Last)[slot] = int32(n), max(sampled[n].Token, 0)
		for row := range n + 1 {
			if row > 0 && params[0].Penalized {
				ints(op.Seen.At(slot))[sampled[row].Token] += 2
			}
			if op.Next.Present() {
				ints(op.Next)[int(ints(op.Batch.Starts)[s])+row] = max(sampled[row].Token, 0)
			}
		}
	}
}

func propose(op ops.Propose) {
	params := ops.Elems[ops.SamplingParams](op.Params.Host)
	for row := range Live(op.Rows) {
		n := move(op.Moves, op.Accepted, row)
		params[row].Key = ops.Hash(params[row].Key, uint64(ints(op.Positions)[row]+n))
		if op.Pick.Present() {
			ints(op.Pick)[row] += n
		}
	}
}
