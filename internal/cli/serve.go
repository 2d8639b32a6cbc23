package cli

import (
	"cmp"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"strconv"
	"strings"
	"time"

	"github.com/shunt/shunt/internal/launch"
	"github.com/shunt/shunt/internal/otlp"
	"github.com/shunt/shunt/server"
)

type serveCmd struct {
	Host            string   `default:"127.0.0.1" help:"The address to listen on. 0.0.0.0 is every address."`
	Port            uint16   `default:"8000" help:"The port to listen on. 0 picks a free one."`
	APIKey          []string `sep:"none" placeholder:"KEY" help:"A key that clients must send. Set it as SHUNT_API_KEY, one key to a line: other users of this host can read a command line."`
	SSLCertfile     string   `placeholder:"FILE" and:"tls" help:"A certificate chain in PEM, to serve HTTPS."`
	SSLKeyfile      string   `placeholder:"FILE" and:"tls" help:"The certificate's private key in PEM."`
	AllowedOrigins  []string `sep:"none" placeholder:"ORIGIN" help:"The origins whose pages may call the server, with commas or as a JSON list. * is all."`
	AllowedHosts    []string `sep:"none" placeholder:"NAME" help:"The names by which the server may be called, besides localhost and IP addresses. * is all, which is the default unless it listens on loopback without a key."`
	RequestMemoryGB float64  `name:"request-memory-gb" placeholder:"GIB" help:"The host memory for requests and their replies. The default grows with the context, from 0.75 GiB to three eighths of what is free."`
	ResponseStoreGB float64  `name:"response-store-gb" default:"0.25" placeholder:"GIB" help:"The host memory for responses that clients may fetch, and go on from with previous_response_id. The default is 0.25, and 0 stores none."`

	OTLPTracesEndpoint string `name:"otlp-traces-endpoint" placeholder:"URL" help:"An OpenTelemetry collector that gets a trace of each request, as grpc://HOST:4317 or http://HOST:4318/v1/traces."`
	KVEventsConfig     string `name:"kv-events-config" placeholder:"JSON" help:"Where to publish which prefixes the cache holds, for llm-d's router, as in vLLM. The events carry all prompts' and outputs' tokens."`

	Transfer transferFlags `embed:""`
	Flags    modelFlags    `embed:""`
}

// Validate refuses what could never match a request, such as the empty key that an unset shell variable gives.
func (c *serveCmd) Validate() error {
	if _, err := otlp.ParseCollector(c.OTLPTracesEndpoint); err != nil && c.OTLPTracesEndpoint != "" {
		return fmt.Errorf("--otlp-traces-endpoint: %w", err)
	}
	var err error
	if c.Flags.events, err = parseKVEvents(c.KVEventsConfig); err != nil {
		return fmt.Errorf("--kv-events-config: %w", err)
	}
	_, err = c.config()
	return cmp.Or(err, c.Transfer.check())
}

// AfterApply runs on every node.
func (c *serveCmd) AfterApply() error {
	if c.Transfer.KVTransfer && c.Flags.Engine.Tiers.CacheHostGiB == launch.NoHostCache {
		return errors.New("--kv-transfer needs --cache-host-gib above 0, since caches pass through host memory")
	}
	c.Flags.transferFlags = c.Transfer
	return nil
}

// config returns what the flags say of who may call the server, and of what it stores.
func (c *serveCmd) config() (config server.Config, err error) {
	const leastGB, mostGB = 0.25, 1 << 20
	if gb := c.RequestMemoryGB; gb != 0 && !(gb >= leastGB && gb <= mostGB) {
		return config, fmt.Errorf("--request-memory-gb is %g, and must be from %g to %d", gb, leastGB, mostGB)
	}
	if gb := c.ResponseStoreGB; !(gb >= 0 && gb <= mostGB) {
		return config, fmt.Errorf("--response-store-gb is %g, and must be from 0 to %d", gb, mostGB)
	}
	config.ResponseStoreBytes = int64(c.ResponseStoreGB * (1 << 30))
	for _, lines := range c.APIKey {
		if strings.TrimSpace(lines) == "" {
			return config, errors.New("SHUNT_API_KEY or --api-key is empty")
		}
		for line := range strings.Lines(lines) {
			if key := strings.TrimSpace(line); key != "" {
				config.APIKeys = append(config.APIKeys, key)
			}
		}
	}
	if config.AllowedOrigins, err = parseLists(c.AllowedOrigins, server.ParseOrigin); err != nil {
		return config, fmt.Errorf("--allowed-origins: %w", err)
	}
	if config.AllowedHosts, err = parseLists(c.AllowedHosts, server.ParseHost); err != nil {
		return config, fmt.Errorf("--allowed-hosts: %w", err)
	}
	return config, nil
}

// parseLists parses the entries of a repeated flag. Each value has commas between them, or is a JSON list, as in vLLM.
func parseLists(values []string, parse func(string) (string, error)) (all []string, err error) {
	for _, value := range values {
		var entries []string
		if json.Unmarshal([]byte(value), &entries) != nil || entries == nil {
			entries = strings.FieldsFunc(value, func(r rune) bool { return r == ',' })
		}
		for _, entry := range entries {
			if entry, err = parse(strings.TrimSpace(entry)); err != nil {
				return nil, err
			}
			all = append(all, entry)
		}
	}
	return all, nil
}

// Run listens first, so that a port in use shows at once, and /health answers while the model loads.
func (c *serveCmd) Run(ctx context.Context, env *environment) error {
	began := time.Now()
	config, err := c.config()
	if err != nil {
		return err
	}
	config.Host, config.Version, config.Log = c.Host, version(), env.log
	tracer, stopTracing, err := startTracing(ctx, c.OTLPTracesEndpoint, env)
	if err != nil {
		return err
	}
	defer stopTracing()
	config.Tracer = tracer
	scheme := "http"
	if c.SSLCertfile != "" || c.SSLKeyfile != "" {
		pair, err := tls.LoadX509KeyPair(c.SSLCertfile, c.SSLKeyfile)
		if err != nil {
			return fmt.Errorf("reading --ssl-certfile and --ssl-keyfile: %w", err)
		}
		scheme, config.TLS = "https", &tls.Config{Certificates: []tls.Certificate{pair}}
	}
	if c.Flags.transfer, err = c.Transfer.listen(c.Host); err != nil {
		return err
	} else if c.Flags.transfer != nil {
		defer c.Flags.transfer.Listener.Close() // in case no engine comes to own it
	}
	listener, err := net.Listen("tcp", net.JoinHostPort(c.Host, strconv.Itoa(int(c.Port))))
	if err != nil {
		return fmt.Errorf("%w; choose another address with --host or --port", err)
	}
	url := scheme + "://" + listener.Addr().String() + "/v1"
	env.log.Info("listening", "url", url)
	if !listener.Addr().(*net.TCPAddr).IP.IsLoopback() && len(config.APIKeys) == 0 {
		env.log.Warn("anyone who can reach this address can use the model; SHUNT_API_KEY restricts it")
	}

	srv := server.New(config)
	serving, stop := context.WithCancel(ctx)
	defer stop()
	served := make(chan error, 1)
	go func() {
		defer stop()
		served <- srv.Serve(serving, listener)
	}()

	llm, err := c.Flags.load(serving, env, int64(c.RequestMemoryGB*(1<<30)))
	if err != nil {
		if serving.Err() != nil {
			return <-served // told to stop, with nothing to finish
		}
		stop()
		return errors.Join(err, <-served)
	}
	defer launch.LimitGarbage(llm.Memory() + config.ResponseStoreBytes)()
	srv.Ready(llm.Generator, llm.Engine.Status)
	env.log.Info("ready", "url", url, "model", llm.Model().Name, "request_memory_mib", llm.Memory()>>20,
		"took", time.Since(began).Round(time.Millisecond))

	select {
	case <-llm.Engine.Done():
		stop()
	case <-serving.Done():
		env.log.Info("finishing the requests that are under way; a second signal stops at once")
	}
	err = <-served
	return errors.Join(err, llm.Engine.Err(), llm.Close())
}
