package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/shunt/shunt/engine/internal/kvcache"
	"github.com/shunt/shunt/engine/internal/supervisor"
	"github.com/shunt/shunt/engine/internal/transfer"
	"github.com/shunt/shunt/models"
)

// KVTransfer lets an engine hand the cache of a prompt over to another, and take one over, so that prefill can run apart from
// decode. Caches pass through host memory. Every other node needs one too, for its HostCache.
type KVTransfer struct {
	// Listener is where other engines call. Tickets name its address, so they must be able to reach that. The engine closes it,
	// even if Start fails.
	Listener net.Listener
	// Token is the secret that the engines share, of 16 characters or more.
	Token string
	// Deadline is how long a cache is held for the engine that is to collect it and for the request that it was
	// collected for, and the longest that a transfer takes. The default is a minute.
	Deadline time.Duration
	// SameBits refuses engines that round otherwise: those with other processors, kernels or sizes of attention groups.
	SameBits bool
	// NoRDMA keeps to TLS. Otherwise caches travel over RDMA between nodes that both have a port, and are then not encrypted.
	NoRDMA bool
}

// TransferStatus counts what an engine has handed over and taken over.
type TransferStatus struct {
	Held                     int   // prompts that wait to be collected
	Handed                   int64 // prompts that another engine came for, and of which there was some cache
	Expired                  int64 // prompts that nobody collected in time
	Taken, Failed            int64 // calls of TakeOver
	SentBytes, ReceivedBytes int64
	RDMABytes                int64 // those of both that went over RDMA
}

// beginTransfers follows the planning of the tiers.
func (t *tiers) beginTransfers(model *models.Model, workers *supervisor.WorkerSet) (err error) {
	c, parts := t.config, make([]*models.Model, workers.Plan.GroupSize)
	for member := range parts {
		if parts[member], err = workers.Plan.Part(model, member); err != nil {
			return err
		}
	}
	t.setup.Cuts = func(own kvcache.Layout) ([]transfer.Cut, error) { return transfer.NewCuts(own, model, parts) }
	rounding := ""
	if c.KVTransfer.SameBits {
		rounding = t.rounding(workers)
	}
	identity, err := t.origin.identity(c, rounding)
	if err != nil {
		return err
	}
	t.own.Mover.Listen(c.KVTransfer.Listener)
	t.peer = transfer.Start(transfer.Config{
		Mover: t.own.Mover, Identity: identity, Deadline: cmp.Or(c.KVTransfer.Deadline, time.Minute), Patience: t.setup.Patience, Wake: t.setup.Wake,
	})
	return nil
}

// transferKeys returns those of the pages that a request could take from another engine.
func (e *Engine) transferKeys(r Request) []kvcache.Key {
	if e.peer == nil || len(r.Prompt) == 0 || r.PromptLogprobs || r.RoutedExperts { // these two need every token computed
		return nil
	}
	seq := kvcache.Seq{Tenant: r.Tenant, Salt: r.CacheSalt}
	return seq.Keys(r.Prompt[:len(r.Prompt)-1])
}

// HandOver follows a request's first event. It holds the prompt's cache, and returns a ticket with which another engine can take
// that over. The ticket is good only for the same Prompt, Tenant and CacheSalt, so it may pass through any hands. It is empty if
// there is nothing to hand over, as with a prompt that fills no page, or without Config.KVTransfer.
func (e *Engine) HandOver(r Request) (ticket string) {
	if keys := e.transferKeys(r); len(keys) > 0 {
		return e.peer.HandOver(keys)
	}
	return ""
}

// TakeOver comes before Submit. It fetches the cache of a request's prompt from the engine that gave out a ticket. Its error is
// logged, and is no reason not to submit the request, which computes whatever has not come.
//
// What has come is held until the context ends, or for KVTransfer.Deadline, and meanwhile the request runs only on the node that
// has it. So end the context at the request's first event. Where host memory is full of such caches, TakeOver waits for room,
// unless one of them is held for the same context.
func (e *Engine) TakeOver(ctx context.Context, r Request, ticket string) error {
	keys := e.transferKeys(r)
	if len(keys) == 0 || ticket == "" {
		return nil
	}
	err := e.peer.TakeOver(ctx, ticket, keys, r.Priority)
	if err != nil && ctx.Err() == nil {
		e.log.Warn("a cache was not taken over, so its prompt is computed here", "why", err)
	}
	return err
}

func (c Config) checkTransfer() error {
	switch name := c.name("KVTransfer"); {
	case c.KVTransfer == nil:
	case c.KVTransfer.Listener == nil || c.KVTransfer.Deadline < 0:
		return errors.New(name + " needs a listener, and a deadline that is not negative")
	case c.HostCacheBytes == 0:
		return fmt.Errorf("%s needs %s above 0, since caches pass through host memory", name, c.name("HostCacheBytes"))
	}
	return nil
}
