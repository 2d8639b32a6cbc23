package engine

import (
	"context"
	"fmt"
	"net"

	"github.com/shunt/shunt/engine/internal/kvcache"
	"github.com/shunt/shunt/engine/internal/kvevents"
)

// KVEvents says where an engine publishes which pages its cache holds, as vLLM's events over ZeroMQ. They carry the tokens of
// all tenants' prompts and outputs, and their salts. They are not encrypted, and a subscriber proves nothing.
type KVEvents struct {
	// Address is HOST:PORT. The engine connects to it, or with Bind listens on it.
	Address string
	Bind    bool
	// Topic begins each message. llm-d reads it as kv@POD@MODEL.
	Topic string
}

// cacheEvents joins the leader's caches to a publisher. Without Config.KVEvents it is nil, and does nothing.
type cacheEvents struct {
	catalog   kvcache.Catalog
	publisher *kvevents.Publisher
}

func openCacheEvents(ctx context.Context, c *Config) (*cacheEvents, error) {
	k := c.KVEvents
	if k == nil {
		return nil, nil
	}
	if _, _, err := net.SplitHostPort(k.Address); err != nil {
		return nil, fmt.Errorf("%s: %w", c.name("KVEvents"), err)
	} else if !k.Bind {
		return &cacheEvents{publisher: kvevents.Connect(k.Address, k.Topic, c.Log)}, nil
	}
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", k.Address)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", c.name("KVEvents"), err)
	}
	c.Log.Warn("whoever can reach this address can read all prompts and outputs in the cache events", "address", listener.Addr().String())
	return &cacheEvents{publisher: kvevents.Accept(listener, k.Topic, c.Log)}, nil
}

func (e *cacheEvents) watch(caches []*kvcache.Cache) {
	if e != nil {
		e.catalog.Watch(caches)
	}
}

func (e *cacheEvents) publish() {
	if e != nil {
		e.publisher.Publish(e.catalog.Changes())
	}
}

func (e *cacheEvents) close() {
	if e != nil {
		e.publisher.Close()
	}
}
