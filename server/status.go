package server

import (
	"encoding/json"
	"time"

	"github.com/shunt/shunt/engine"
)

type dict = map[string]any

// status gives the page its figures.
func status(x *exchange) error {
	s := x.status()
	ranks := make([]dict, len(s.Ranks))
	for i, r := range s.Ranks {
		ranks[i] = describeRank(r)
	}
	tiers := make([]dict, len(s.Tiers))
	for i, t := range s.Tiers {
		tiers[i] = dict{"name": t.Name, "cached_tokens": t.CachedTokens, "used_bytes": t.UsedBytes, "size_bytes": t.Bytes}
	}
	x.http.Response.Header.Set("Cache-Control", "no-store")
	return x.send(json.Marshal(dict{
		"model": x.generator.Model().Name, "version": x.config.Version,
		"started_at": x.started.UTC(), "uptime_seconds": time.Since(x.started).Seconds(),
		"running": s.Running, "waiting": s.Waiting, "max_running": x.generator.Limits().MaxNumSeqs, "cache_usage": s.CacheUsage,
		"prompt_tokens": s.PromptTokens, "cached_tokens": s.CachedTokens, "output_tokens": s.OutputTokens, "preemptions": s.Preemptions,
		"drafted_tokens": s.DraftedTokens, "accepted_tokens": s.AcceptedTokens, "tiers": tiers, "transfers": describeTransfers(s.Transfers),
		"ranks": ranks, "recoveries": s.Recoveries, "imbalance": s.Imbalance, "expert_moves": s.Moves,
		"expert_load": append([][]int64{}, s.Load...), "expert_layers": append([]int{}, s.LoadLayers...),
	}))
}

func describeTransfers(t *engine.TransferStatus) dict {
	if t == nil {
		return nil
	}
	return dict{
		"held": t.Held, "handed": t.Handed, "expired": t.Expired, "taken": t.Taken, "failed": t.Failed,
		"sent_bytes": t.SentBytes, "received_bytes": t.ReceivedBytes, "rdma_bytes": t.RDMABytes,
	}
}

func describeRank(r engine.RankStatus) dict {
	return dict{
		"host": r.Host, "device": r.Device, "transport": r.Transport, "health": r.Health, "slots": r.Slots,
		"tokens": r.Tokens, "expert_tokens": r.ExpertTokens, "waited_seconds": r.Waited.Seconds(), "sent_bytes": r.SentBytes,
		"borrowed_tokens": r.BorrowedTokens, "imbalance": r.Imbalance, "recoveries": r.Recoveries,
	}
}
