package engine_test

import (
	"cmp"
	"context"
	"encoding/base64"
	"io"
	"math"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/shunt/shunt/engine"
	"github.com/shunt/shunt/internal/backendtest"
	"github.com/shunt/shunt/models"
)

const sharedToken = "the same on both servers"

// port is a listener that counts its callers, and whose connections fail once they have sent so many bytes.
type port struct {
	net.Listener
	callers, sent atomic.Int64
	limit         atomic.Int64 // 0 for none
	hangs         atomic.Bool  // at the limit a connection stays open, until its caller leaves
}

type limitedConn struct {
	net.Conn
	port *port
}

func (p *port) Accept() (net.Conn, error) {
	conn, err := p.Listener.Accept()
	if err == nil {
		p.callers.Add(1)
	}
	return limitedConn{conn, p}, err
}

func (c limitedConn) Write(b []byte) (int, error) {
	if sent, limit := c.port.sent.Add(int64(len(b))), c.port.limit.Load(); limit > 0 && sent > limit {
		_, _ = c.Conn.Write(b[:max(0, len(b)-int(sent-limit))])
		if c.port.hangs.Load() {
			_, _ = io.Copy(io.Discard, c.Conn)
		}
		return 0, io.ErrClosedPipe
	}
	return c.Conn.Write(b)
}

func listen(t *testing.T) *port {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	return &port{Listener: listener}
}

// transferring starts an engine of so many ranks that transfers caches.
func transferring(t *testing.T, open backendtest.Open, ranks int, c engine.Config, k engine.KVTransfer) (*engine.Engine, *port) {
	t.Helper()
	p := listen(t)
	k.Listener, k.Token, k.NoRDMA = p, cmp.Or(k.Token, sharedToken), true // the port sees only TLS
	c.KVTransfer, c.Exact, c.HostCacheBytes = &k, true, cmp.Or(c.HostCacheBytes, tierBytes)
	return start(t, open, ranks, c), p
}

func small(family string) engine.Config {
	return engine.Config{Model: "../models/testdata/" + family, MaxNumSeqs: 4, MaxNumBatchedTokens: 64, Exact: true}
}

// prefilled runs a request for one token, as a router has it, and returns its ticket.
func prefilled(t *testing.T, e *engine.Engine, r engine.Request) string {
	t.Helper()
	r.MaxTokens = 1
	generate(t, e, r)
	return e.HandOver(r)
}

func awaitTransfers(t *testing.T, e *engine.Engine, reached func(*engine.TransferStatus) bool) {
	t.Helper()
	for began := time.Now(); !reached(e.Status().Transfers); time.Sleep(time.Millisecond) {
		if time.Since(began) > time.Minute {
			t.Fatalf("the transfers stay at %+v", e.Status().Transfers)
		}
	}
}

func TestTransfersChangeNoBit(t *testing.T) { backendtest.Each(t, true, transfersChangeNoBit) }

func transfersChangeNoBit(t *testing.T, open backendtest.Open) {
	for _, family := range oneOfEachCache {
		t.Run(family, func(t *testing.T) {
			prefill, _ := transferring(t, open, 1, small(family), engine.KVTransfer{SameBits: true})
			decode, _ := transferring(t, open, 2, small(family), engine.KVTransfer{SameBits: true})
			turn := func(tokens int, gained int64) (bytes int64) {
				r, before := asking(text(1, 200)[:tokens], 3), decode.Status().Transfers.ReceivedBytes
				ticket := prefilled(t, prefill, r)
				var choices sync.WaitGroup
				for range 2 { // one of them finds the entries on their way
					choices.Go(func() {
						if err := decode.TakeOver(t.Context(), r, ticket); err != nil {
							t.Error(err)
						}
					})
				}
				choices.Wait()
				if got := found(t, decode, prefill, r); got[0]+got[1] != gained {
					t.Errorf("of %d tokens, %v were found, want %d", tokens, got, gained)
				}
				return decode.Status().Transfers.ReceivedBytes - before
			}
			first, second, again := turn(108, 96), turn(140, 128), turn(140, 128)
			if second == 0 || second >= first || again != 0 {
				t.Errorf("a prompt took %d bytes, 32 more tokens %d, and the same again %d", first, second, again)
			}
			awaitTransfers(t, prefill, func(s *engine.TransferStatus) bool {
				return s.Held == 0 && s.Handed == 6 && s.SentBytes == first+second
			})
		})
	}
}

// Groups of other sizes round otherwise, so the cache is sent there and back, and must then give the bits that it gave at first.
// That it is right in between shows in the logprobs.
func TestTransfersBetweenAttentionGroups(t *testing.T) {
	backendtest.Each(t, true, transfersBetweenAttentionGroups)
}

func transfersBetweenAttentionGroups(t *testing.T, open backendtest.Open) {
	// Each has a way of its own to divide a cache: by head, by channel, as several runs of a convolution, or not at all.
	for family, ranks := range map[string]int{
		"gpt_oss": 4, "deepseek_v3": 2, "deepseek_v4": 2, "qwen3_next": 2, "nemotron_h": 3, "kimi_linear": 2, "minimax_m3_vl_text": 2, "qwen4_exp": 2, "glm5_next": 2,
	} {
		t.Run(family, func(t *testing.T) {
			c, r := small(family), asking(text(1, 108), 1)
			whole, _ := transferring(t, open, 1, c, engine.KVTransfer{})
			for i := range r.Prompt {
				r.Prompt[i] %= int32(whole.Limits().Vocab)
			}
			c.TensorParallelSize = ranks
			split, _ := transferring(t, open, ranks, c, engine.KVTransfer{})

			want := generate(t, whole, r)[0].Tokens[0]
			if err := split.TakeOver(t.Context(), r, whole.HandOver(r)); err != nil {
				t.Fatal(err)
			}
			got := generate(t, split, r)[0].Tokens[0]
			if cached := split.Stats().HostCachedTokens; cached != 96 || got.ID != want.ID || math.Abs(float64(got.Logprob-want.Logprob)) > 0.01 {
				t.Errorf("after %d cached tokens, %d ranks give %v, and one %v", cached, ranks, got, want)
			}

			if err := whole.ResetPrefixCache(t.Context(), ""); err != nil {
				t.Fatal(err)
			} else if err := whole.TakeOver(t.Context(), r, split.HandOver(r)); err != nil {
				t.Fatal(err)
			}
			wantFound(t, "back in one rank", found(t, whole, whole, r), 0, 96, 0)
		})
	}
}

// A layer that divides its cache must say how.
func TestEveryFamilysCacheCanBeJoined(t *testing.T) {
	configs, _ := filepath.Glob("../models/testdata/*/config.json")
	if len(configs) < 20 {
		t.Fatalf("there are only %v", configs)
	}
	for _, config := range configs {
		whole, err := models.OpenOverridden(filepath.Dir(config), "", models.Precision{})
		if err != nil {
			t.Fatal(err)
		}
		for ranks := 1; ranks <= min(whole.MostRanks(), 4); ranks++ {
			for _, kind := range []models.CacheKind{models.Paged, models.Window, models.State} {
				covered := make([]byte, whole.EntryBytes(kind))
				for rank := range ranks {
					part, _ := whole.Part(rank, ranks)
					runs, wholeBytes := part.CacheRuns(kind)
					own := int64(0)
					for _, run := range runs {
						copy(covered[run.Whole:], strings.Repeat("x", int(run.Bytes)))
						own += run.Bytes
					}
					if wholeBytes != int64(len(covered)) || own != part.EntryBytes(kind) {
						t.Fatalf("%s, kind %d: rank %d of %d has runs of %d bytes in %d", config, kind, rank, ranks, own, wholeBytes)
					}
				}
				if strings.Contains(string(covered), "\x00") {
					t.Errorf("%s, kind %d: %d ranks leave a gap", config, kind, ranks)
				}
			}
		}
	}
}

func TestTicketsServeOnlyTheirOwnRequest(t *testing.T) {
	c := small("qwen3_moe")
	prefill, called := transferring(t, backendtest.CPU, 1, c, engine.KVTransfer{})
	decode, own := transferring(t, backendtest.CPU, 1, c, engine.KVTransfer{})
	r := asking(text(1, 108), 3)
	ticket := prefilled(t, prefill, r)
	body, signature, _ := strings.Cut(ticket, ".")
	fields, _ := base64.RawURLEncoding.DecodeString(body)
	elsewhere := strings.Replace(string(fields), called.Addr().String(), own.Addr().String(), 1)
	stranger, _ := transferring(t, backendtest.CPU, 1, c, engine.KVTransfer{Token: "another cluster's token"})

	for name, c := range map[string]struct {
		change func(*engine.Request)
		ticket string
	}{
		"another tenant":  {func(r *engine.Request) { r.Tenant = "b" }, ticket},
		"another salt":    {func(r *engine.Request) { r.CacheSalt = "b" }, ticket},
		"another prompt":  {func(r *engine.Request) { r.Prompt = text(2, 108) }, ticket},
		"another address": {func(*engine.Request) {}, base64.RawURLEncoding.EncodeToString([]byte(elsewhere)) + "." + signature},
		"no signature":    {func(*engine.Request) {}, body},
		"another token":   {func(*engine.Request) {}, prefilled(t, stranger, r)},
	} {
		changed := r
		c.change(&changed)
		if err := decode.TakeOver(t.Context(), changed, c.ticket); err == nil || !strings.Contains(err.Error(), "not signed") {
			t.Errorf("%s: %v", name, err)
		}
	}
	if n := called.callers.Load() + own.callers.Load(); n != 0 {
		t.Errorf("bad tickets led to %d calls", n)
	}

	c.Precision.Cache = "fp8"
	other, _ := transferring(t, backendtest.CPU, 1, c, engine.KVTransfer{})
	if err := other.TakeOver(t.Context(), r, ticket); err == nil || !strings.Contains(err.Error(), "differs") {
		t.Errorf("with another kind of cache: %v", err)
	}
	if err := prefill.ResetPrefixCache(t.Context(), ""); err != nil {
		t.Fatal(err)
	} else if err := decode.TakeOver(t.Context(), r, ticket); err == nil || prefill.Status().Transfers.SentBytes != 0 {
		t.Errorf("after a reset: %v, and %+v", err, prefill.Status().Transfers)
	}
}

func TestModelsAndRoundingAreCompared(t *testing.T) {
	c, r := small("qwen3_moe"), asking(text(1, 108), 1)
	prefill, _ := transferring(t, backendtest.CPU, 1, c, engine.KVTransfer{SameBits: true})
	ticket := prefilled(t, prefill, r)

	tuned, split := c, c
	tuned.Model, split.TensorParallelSize = t.TempDir(), 2
	if err := os.CopyFS(tuned.Model, os.DirFS(c.Model)); err != nil {
		t.Fatal(err)
	}
	path := filepath.Join(tuned.Model, "model.safetensors")
	weights, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	weights[len(weights)-2] ^= 1
	if err := os.WriteFile(path, weights, 0o600); err != nil {
		t.Fatal(err)
	}
	for name, c := range map[string]engine.Config{"another weight": tuned, "another group": split} {
		decode, _ := transferring(t, backendtest.CPU, 2, c, engine.KVTransfer{SameBits: true})
		if err := decode.TakeOver(t.Context(), r, ticket); err == nil || !strings.Contains(err.Error(), "differs") {
			t.Errorf("%s: %v", name, err)
		}
	}
}

// The connection breaks in the handshake, around the offer, among the pages and in the snapshot. Then it hangs.
func TestABrokenTransferIsComputed(t *testing.T) {
	c := small("qwen3_next")
	prefill, p := transferring(t, backendtest.CPU, 1, c, engine.KVTransfer{})
	decode, _ := transferring(t, backendtest.CPU, 1, c, engine.KVTransfer{})
	attempt := func(ctx context.Context, seed int, limit int64) (cached int64, _ error) {
		r := asking(text(seed, 108), 3)
		ticket := prefilled(t, prefill, r)
		p.sent.Store(0)
		p.limit.Store(limit)
		err := decode.TakeOver(ctx, r, ticket)
		return found(t, decode, prefill, r)[1], err
	}
	if cached, err := attempt(t.Context(), 1, 0); err != nil || cached != 96 {
		t.Fatalf("%d tokens came: %v", cached, err)
	}
	all, entries := p.sent.Load(), decode.Status().Transfers.ReceivedBytes
	for i, limit := range []int64{1, (all - entries) / 2, all - entries, all - entries*9/10, all / 2, all - 100} {
		if cached, err := attempt(t.Context(), 2+i, limit); err == nil || cached != 0 {
			t.Errorf("broken after %d bytes of %d: %d tokens came, and %v", limit, all, cached, err)
		}
	}
	p.hangs.Store(true)
	ctx, cancel := context.WithTimeout(t.Context(), 300*time.Millisecond)
	defer cancel()
	if _, err := attempt(ctx, 20, all/2); err == nil {
		t.Error("a transfer that hangs has succeeded")
	}
	if cached, err := attempt(t.Context(), 21, 0); err != nil || cached != 96 {
		t.Errorf("afterwards %d tokens came: %v", cached, err)
	}
}

func TestCachesAreHeldUntilTheirDeadline(t *testing.T) {
	c := small("qwen3_moe")
	decode, _ := transferring(t, backendtest.CPU, 1, c, engine.KVTransfer{})
	c.HostCacheBytes = pagesOf(t, c, 12)
	for i, deadline := range []time.Duration{time.Hour, time.Second} {
		prefill, _ := transferring(t, backendtest.CPU, 1, c, engine.KVTransfer{Deadline: deadline})
		r := asking(text(10+i, 108), 3)
		ticket := prefilled(t, prefill, r)
		if deadline == time.Second {
			awaitTransfers(t, prefill, func(s *engine.TransferStatus) bool { return s.Expired == 1 && s.Held == 0 })
		}
		generate(t, prefill, asking(text(2, 230), 1)) // it wants all of host memory
		prefill.AwaitTiers()
		if err := decode.TakeOver(t.Context(), r, ticket); (err == nil) != (i == 0) {
			t.Errorf("with a deadline of %v: %v", deadline, err)
		}
		wantFound(t, deadline.String(), found(t, decode, prefill, r), 0, int64(96*(1-i)), 0)
	}
}

// While a request waits, others want all of host memory.
func TestFetchedCachesAreHeldUntilTheirRequestBegins(t *testing.T) {
	c := small("qwen3_moe")
	prefill, _ := transferring(t, backendtest.CPU, 1, c, engine.KVTransfer{})
	c.HostCacheBytes = pagesOf(t, c, 12)
	for _, held := range []bool{true, false} {
		decode, _ := transferring(t, backendtest.CPU, 1, c, engine.KVTransfer{})
		r := asking(text(1, 108), 3)
		ctx, begun := context.WithCancel(t.Context())
		if err := decode.TakeOver(ctx, r, prefilled(t, prefill, r)); err != nil {
			t.Fatal(err)
		} else if !held {
			begun()
		}
		for seed := range 2 {
			found(t, decode, prefill, asking(text(2+seed, 230), 1))
		}
		if got := found(t, decode, prefill, r); (got[1] == 96) != held {
			t.Errorf("held %t: %v tokens were found", held, got)
		}
		begun()
	}
}

// Host memory has room for one of the prompts.
func TestTransfersWaitForRoom(t *testing.T) {
	c := small("qwen3_moe")
	prefill, _ := transferring(t, backendtest.CPU, 1, c, engine.KVTransfer{})
	c.HostCacheBytes = pagesOf(t, c, 11)
	decode, _ := transferring(t, backendtest.CPU, 1, c, engine.KVTransfer{Deadline: time.Hour})
	takeOver := func(ctx context.Context, r engine.Request) error {
		return decode.TakeOver(ctx, r, prefilled(t, prefill, r))
	}
	first, second := asking(text(1, 108), 3), asking(text(2, 108), 3)
	queued, begun := context.WithCancel(t.Context())
	defer begun()
	if err := takeOver(queued, first); err != nil {
		t.Fatal(err)
	}
	impatient, cancel := context.WithTimeout(t.Context(), 300*time.Millisecond)
	defer cancel()
	for name, err := range map[string]error{
		"one that gives up":   takeOver(impatient, second),
		"the same request":    takeOver(queued, second),
		"one that never fits": takeOver(t.Context(), asking(text(3, 230), 3)),
	} {
		if err == nil {
			t.Errorf("%s has found room", name)
		}
	}

	ticket, handed, taken := prefilled(t, prefill, second), prefill.Status().Transfers.Handed, make(chan error)
	go func() { taken <- decode.TakeOver(t.Context(), second, ticket) }()
	awaitTransfers(t, prefill, func(s *engine.TransferStatus) bool { return s.Handed > handed })
	wantFound(t, "the first", found(t, decode, prefill, first), 0, 96, 0)
	begun()
	if err := <-taken; err != nil {
		t.Fatal(err)
	}
	wantFound(t, "the second", found(t, decode, prefill, second), 0, 96, 0)
}

func pagesOf(t *testing.T, c engine.Config, pages int64) (bytes int64) {
	m, err := models.OpenOverridden(c.Model, "", models.Precision{})
	if err != nil {
		t.Fatal(err)
	}
	return pages * m.EntryBytes(models.Paged)
}
