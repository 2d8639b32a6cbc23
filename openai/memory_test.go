package openai

import (
	"errors"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/shunt/shunt/engine"
	"github.com/shunt/shunt/generate"
	"github.com/shunt/shunt/internal/e2e/scripted"
	"github.com/shunt/shunt/internal/wire"
)

// limited is a scripted engine that claims other limits.
type limited struct {
	*scripted.Engine
	limits engine.Limits
}

func (e limited) Limits() engine.Limits { return e.limits }

// rambling never ends its turn.
func rambling() *scripted.Engine { return scripted.Writing(slices.Repeat([]int32{70}, 4000)...) }

func tryStart(t *testing.T, s *Service, endpoint Endpoint, fields string) (*generate.EncodedReply, error) {
	return s.Start(t.Context(), Request{Endpoint: endpoint, Body: []byte("{" + fields + "}")})
}

func expectCode(t *testing.T, err error, status int, code generate.Code) {
	t.Helper()
	if err == nil || generate.AsError(err).Status != status || generate.AsError(err).Code != code {
		t.Errorf("got %v, want status %d with the code %q", err, status, code)
	}
}

// expectAllFree is for a synctest bubble.
func expectAllFree(t *testing.T, s *Service) {
	t.Helper()
	synctest.Wait()
	if s.generator.MemoryInUse() != 0 {
		t.Error("memory is still counted after every reply has ended")
	}
}

func TestRequestThatCanNeverFit(t *testing.T) {
	limits := scripted.Limits
	limits.MaxRequests = 6
	s := NewService(tiny(), limited{scripted.Saying("x"), limits})
	whole(t, s, Completions, `"prompt":["x","y"],"n":3`)
	_, err := tryStart(t, s, Completions, `"prompt":"x","n":7`)
	if expectCode(t, err, 400, ""); err != nil && !strings.Contains(err.Error(), "holds only 6") {
		t.Error(err)
	}
	s.generator.SetMemory(3 << 20)
	_, err = tryStart(t, s, Completions, `"prompt":"x","ignored":"`+strings.Repeat("x", 1<<20)+`"`)
	expectCode(t, err, 400, "memory_limit_exceeded")
}

func TestReplyThatCanNeverFit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		e := rambling()
		s := serve(e)
		const greedy = hello + `,"n":128,"logprobs":true,"top_logprobs":20,"max_tokens":400`
		_, err := tryStart(t, s, ChatCompletions, greedy+`,"ignore_eos":true`)
		expectCode(t, err, 400, "memory_limit_exceeded") // its length is certain, so it never runs
		_, err = tryStart(t, s, Completions, `"prompt":`+list("70", 2000)+`,"n":64,"prompt_logprobs":20`)
		expectCode(t, err, 400, "memory_limit_exceeded")
		_, err = start(t, s, ChatCompletions, greedy).Collect()
		expectCode(t, err, 400, "memory_limit_exceeded")

		r := start(t, s, ChatCompletions, greedy+`,"ignore_eos":true,"stream":true`)
		for _, err := r.Next(); err == nil; _, err = r.Next() {
		}
		if r.Err() != nil || r.Usage().OutputTokens != 128*400 {
			t.Errorf("as a stream it gave %+v and %v", r.Usage(), r.Err())
		}
		expectAllFree(t, s)
	})
}

func TestUnreadReplyIsEvictedAndOthersGoOn(t *testing.T) {
	for _, protected := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			s := serve(rambling())
			s.generator.SetMemory(3 * 4 << 20)
			var told atomic.Bool
			large, err := s.Start(t.Context(), Request{
				Endpoint: Completions, Body: []byte(`{"prompt":"x","n":2,"max_tokens":4000}`),
				Caller: generate.Caller{Protected: protected, Evicted: func() { told.Store(true) }},
			})
			if err != nil {
				t.Fatal(err)
			}
			synctest.Wait()
			small := start(t, s, Completions, `"prompt":"x","max_tokens":4000,"stream":true`)
			synctest.Wait()

			events := drain(small)
			_, err = large.Collect()
			switch {
			case !protected && (!errors.Is(err, generate.ErrReplyEvicted) || !told.Load() || small.Err() != nil || len(events) != 4001):
				t.Errorf("the large reply gave %v, and the small one %d events and %v", err, len(events), small.Err())
			case protected && (err != nil || told.Load() || !strings.Contains(string(events[0].Data), "reply_evicted")):
				t.Errorf("the protected reply gave %v, and the small one %s", err, events[0].Data)
			}
			expectAllFree(t, s)
		})
	}
}

func TestFullPromptMemoryIsAFullQueue(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := serve(scripted.Writing())
		s.generator.SetMemory(3 * 4 << 20)
		large := `"prompt":"x","ignored":"` + strings.Repeat("x", 500<<10) + `"`
		first := start(t, s, Completions, large)
		_, err := tryStart(t, s, Completions, large)
		if expectCode(t, err, 429, "queue_full"); !errors.Is(err, engine.ErrQueueFull) {
			t.Error("a batch would not wait")
		}
		start(t, s, Completions, `"prompt":"x","response_format":{"type":"json_object"}`).Close()
		first.Close()
		synctest.Wait()
		start(t, s, Completions, large).Close()
		expectAllFree(t, s)
	})
}

// Each conversation nearly fills the context, and they are many times the sequences that run at once.
func TestHundredsOfLongConversationsAreAdmitted(t *testing.T) {
	s := serve(scripted.Writing())
	s.generator.SetMemory(3 * 256 * 256 * int64(scripted.Limits.MaxModelLen))
	long := generate.New(tiny(), limited{limits: engine.Limits{MaxModelLen: 131072, MaxNumSeqs: 64}})
	if got := long.Memory(); got != 32*s.generator.Memory() {
		t.Fatalf("a context 32 times as long has a budget of %d, against %d", got, s.generator.Memory())
	}
	turn := `{"role":"user","content":"` + strings.Repeat("so, ", 40) + `"}`
	for range 1000 {
		defer start(t, s, ChatCompletions, `"messages":`+list(turn, 20)).Close()
	}
}

func TestBodyOfTooManyValues(t *testing.T) {
	s := serve(scripted.Saying("x"))
	for _, c := range []struct {
		endpoint     Endpoint
		fields, want string
	}{
		{ChatCompletions, `"messages":` + list(`{"role":"user","content":`+list(`""`, 1024)+"}", 1024), "strings, arrays and objects"},
		{Responses, `"input":[{"type":"function_call","call_id":"c","name":"f","arguments":` + quote(`{"a":`+list("0", wire.MaxTemplateValues)+"}") + "}]", "JSON values"},
		{Responses, `"input":"x","metadata":{"a":"` + strings.Repeat("a", 9<<20) + `"}`, "repeating the request"},
	} {
		if _, err := tryStart(t, s, c.endpoint, c.fields); err == nil || generate.AsError(err).Status != 400 || !strings.Contains(err.Error(), c.want) {
			t.Errorf("got %v, want a refusal for %s", err, c.want)
		}
	}
	whole(t, s, Completions, `"prompt":"x","input":`+quote(list(`""`, wire.MaxItems))) // text is only text
}

func liveHeap() int64 {
	runtime.GC()
	runtime.GC() // which empties the pools
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc)
}

func TestEstimatesCoverTheHeap(t *testing.T) {
	for name, c := range map[string]struct {
		endpoint Endpoint
		fields   string
	}{
		"text":     {Completions, `"prompt":"x","n":8`},
		"logprobs": {ChatCompletions, hello + `,"n":4,"logprobs":true,"top_logprobs":20`},
		"echo":     {Completions, `"prompt":` + list("70", 2000) + `,"n":8,"echo":true,"logprobs":5`},
		"history":  {Responses, fmt.Sprintf(`"input":"x","metadata":{"a":%q}`, strings.Repeat("a\n", 1<<20))},
	} {
		synctest.Test(t, func(t *testing.T) {
			s := serve(rambling())
			before := liveHeap()
			r := start(t, s, c.endpoint, c.fields+`,"stream":true,"max_tokens":2000,"max_output_tokens":2000`)
			defer r.Close()
			synctest.Wait()
			if heap, counted := liveHeap()-before, s.generator.MemoryInUse(); heap > counted || counted > 4*heap {
				t.Errorf("%s: an unread stream takes %d bytes, and counts as %d", name, heap, counted)
			}
		})
	}
}
