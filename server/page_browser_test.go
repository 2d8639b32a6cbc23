package server

import (
	"errors"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/shunt/shunt/engine"
	"github.com/shunt/shunt/generate"
	"github.com/shunt/shunt/internal/e2e/scripted"
)

func TestPageInABrowser(t *testing.T) {
	findBrowser(t)
	t.Run("key", pageAsksForTheKey)
	t.Run("figures", pageShowsFigures)
	t.Run("heat map", pageMapsTheLoad)
	t.Run("phone", pageFitsAPhone)
	t.Run("failures", pageTellsOfFailures)
	t.Run("missed restart", pageNoticesARestart)
	t.Run("prompt", pageTriesAPrompt)
}

// staged is a server whose engine's status a test sets.
type staged struct {
	*fixture
	mu     sync.Mutex
	change func(*engine.Status)
}

// stage serves two healthy ranks, and a model whose layers 0, 1 and 3 are dense.
func stage(f *fixture, e *scripted.Engine) *staged {
	s := &staged{fixture: f, change: func(*engine.Status) {}}
	model, err := tiny()
	if err != nil {
		f.t.Fatal(err)
	}
	f.Ready(generate.New(model, e), s.status)
	return s
}

func (s *staged) status() engine.Status {
	status := engine.Status{
		Stats: engine.Stats{Waiting: 3, Running: 2, CacheUsage: 0.25, PromptTokens: 28, CachedTokens: 7, OutputTokens: 5000, DraftedTokens: 8, AcceptedTokens: 6},
		Load:  [][]int64{{3, 3, 3, 3}, {1, 1, 9, 1}}, LoadLayers: []int{2, 4}, Imbalance: 1.75, Moves: 1,
		Ranks: []engine.RankStatus{
			{
				Host: "<b>a</b>", Device: "cuda:0", Transport: "nccl", Health: engine.Healthy, Slots: 2,
				Tokens: 12, ExpertTokens: 8, BorrowedTokens: 4, Waited: 1200 * time.Millisecond, SentBytes: 1500, Imbalance: 0.5,
			},
			{
				Host: "b", Device: "cuda:1", Transport: "nccl", Health: engine.Healthy, Slots: 2,
				ExpertTokens: 16, Waited: 90 * time.Second, SentBytes: 1_200_000, Imbalance: 1.5,
			},
		},
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.change(&status)
	return status
}

// set replaces the way in which the status differs from the first.
func (s *staged) set(change func(*engine.Status)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.change = change
}

func openPage(t *testing.T, e *scripted.Engine) (*staged, *browser) {
	s := stage(listen(t, Config{}), e)
	b := openBrowser(t, s.url)
	b.await("#state", "healthy")
	return s, b
}

func pageAsksForTheKey(t *testing.T) {
	f := listen(t, Config{APIKeys: []string{"clé"}})
	b := openBrowser(t, f.url)
	b.await("#login", "needs an API key")
	b.enter("#key", "wrong")
	b.await("#refusal", "refused")
	b.enter("#key", "clé")
	b.await("#state", "loading")
	b.expect("main", "")

	stage(f, scripted.Saying("yes"))
	b.await("#state", "healthy")
	b.enter("#prompt", "hello")
	b.await("#answer", "yes")
}

const (
	busiestRank   = "The busiest is rank 1 (cuda:1 on b), with 1.50× the average load. Layer by layer, the busiest has 1.75×. 1 expert moved. The GPU has borrowed 20% of the CPU's work."
	busiestExpert = "The busiest is expert 2 of layer 4, with 3.00× an even share."
)

func pageShowsFigures(t *testing.T) {
	s, b := openPage(t, scripted.Saying(""))
	b.await("main", "2 running 3 waiting")
	b.expect("#output-note", "5K in all, 75% of drafts kept")
	b.await("#ranks", "0\thealthy\tcuda:0 on <b>a</b>\tnccl\t2\t12\t1.2 s\t1.5 kB\t0\t0.50×\n1\thealthy\tcuda:1 on b\tnccl\t2\t0\t1.5 min\t1.2 MB\t0\t1.50×")
	b.expect("#balance", busiestRank)
	b.expect("#notice", "")
	b.expect("#transfers-note", "")
	s.set(func(s *engine.Status) {
		s.Transfers = &engine.TransferStatus{Held: 1, Handed: 2, Expired: 3, Taken: 4, Failed: 5, SentBytes: 1500, ReceivedBytes: 4500, RDMABytes: 1500}
	})
	b.await("#transfers-note", "2 handed over (1.5 kB), 1 waiting, 3 expired; 4 taken over (4.5 kB), 5 failed; 25% over RDMA")

	s.set(func(s *engine.Status) { // nothing has run
		s.Load = [][]int64{{0, 0, 0, 0}, {0, 0, 0, 0}}
		s.Ranks[0].ExpertTokens, s.Ranks[1].ExpertTokens = 0, 0
	})
	b.call("Page.navigate", dict{"url": s.url})
	b.await("#busiest-expert", "No expert has had a token yet.")
	b.expect("#balance", "")
}

func pageMapsTheLoad(t *testing.T) {
	s, b := openPage(t, scripted.Saying(""))
	b.expect("#layer-axis", "2\n4")
	b.expect("#busiest-expert", busiestExpert)
	colour := func(row, expert string) string {
		return b.eval("$('#heat').getContext('2d').getImageData(($('#heat').width / 4) * " + expert + ".5, ($('#heat').height / 2) * " + row + ".5, 1, 1).data.join()")
	}
	hot, cold, even := colour("1", "2"), colour("1", "1"), colour("0", "0")
	if hot == cold || hot == even || cold == even || cold != colour("1", "3") || even != colour("0", "3") {
		t.Errorf("hot is %s, cold %s and even %s", hot, cold, even)
	}

	// The keyboard starts at the busiest cell, and stops at the edges.
	b.eval("$('#span').focus()")
	b.press("Tab")
	b.expect("#cell", "Layer 4, expert 2: 3.00× an even share, 9 tokens since the start")
	for _, move := range []struct{ keys, cell string }{
		{"ArrowUp ArrowUp", "Layer 2, expert 2"}, {"ArrowRight ArrowRight", "Layer 2, expert 3"}, {"Home", "Layer 2, expert 0"},
		{"ArrowDown End ArrowLeft", "Layer 4, expert 2"}, {"PageUp", "Layer 2, expert 2"}, {"PageDown", "Layer 4, expert 2"},
	} {
		b.press(strings.Fields(move.keys)...)
		b.await("#cell", move.cell)
		b.await("#spoken", move.cell)
	}

	// Under a pointer that rests, the readout follows the load and the period.
	b.hover(b.locate("#heat", 0.3, 0.2))
	b.await("#cell", "Layer 2, expert 1: 1.00× an even share, 3 tokens since the start")
	s.set(func(s *engine.Status) { s.Load[0][1] = 63 })
	b.await("#cell", "Layer 2, expert 1: 3.54× an even share, 63 tokens since the start") // 62.7 of 70.8, the past having faded
	b.expect("#busiest-expert", "The busiest is expert 1 of layer 2, with 3.54× an even share.")
	if colour("0", "1") == colour("0", "3") {
		t.Error("the map has not changed")
	}
	b.eval("$('#span').focus()")
	b.call("Input.dispatchKeyEvent", dict{"type": "keyDown", "key": "s", "text": "s"}) // Since the start
	b.await("#cell", "Layer 2, expert 1: 3.50× an even share")
}

func pageFitsAPhone(t *testing.T) {
	s, b := openPage(t, scripted.Saying(""))
	b.becomePhone()
	s.set(func(s *engine.Status) { s.Recoveries = 1 })
	b.await("#notice", "replaced")
	b.expect("#balance", busiestRank)
	b.expect("#busiest-expert", busiestExpert)
	b.tap(b.locate("#heat", 0.9, 0.2))
	b.await("#cell", "Layer 2, expert 3")
	b.tap(b.locate("#heat", 0.1, 0.8))
	b.await("#cell", "Layer 4, expert 0")

	// Only the table of ranks scrolls sideways.
	outside := b.eval("$$('body :not(.scroll *)').filter((e) => e.getBoundingClientRect().right > " + strconv.Itoa(phoneWidth) + ").map((e) => e.id || e.tagName).join()")
	if width := b.eval("document.documentElement.scrollWidth"); outside != "" || width != strconv.Itoa(phoneWidth) {
		t.Errorf("the page is %s wide, and these stick out: %s", width, outside)
	}
}

func pageTellsOfFailures(t *testing.T) {
	s, b := openPage(t, scripted.Saying(""))
	s.set(func(s *engine.Status) { s.Recoveries, s.Ranks[1].Recoveries = 1, 1 }) // all between two polls
	b.await("#notice", "The workers have been replaced once (last seen ")
	b.await("#notice", "Rank 1 has failed once.")
	b.expect("#state", "healthy")

	s.set(func(s *engine.Status) {
		s.Recoveries, s.Ranks[0].Health, s.Ranks[1].Health = 1, engine.Recovering, engine.Recovering
	})
	b.await("#state", "recovering")
	s.set(func(s *engine.Status) { s.Recoveries, s.Ranks[1].Health = 2, engine.Lost })
	b.await("#state", "degraded")
	b.await("#notice", "replaced 2 times")

	s.stop()
	b.await("#state", "unreachable")
	b.await("#notice", "The server does not answer. These figures are from ")
	if page := b.text("body"); strings.Contains(page, "healthy") || strings.Count(page, "unknown") != 2 {
		t.Errorf("a dead server's ranks are not unknown:\n%s", page)
	}
	for _, figure := range []string{"#output-rate", "#prompt-rate", "#running", "#waiting", "#cache"} {
		b.expect(figure, "–")
	}
}

// While a laptop sleeps, a server may restart and then run for longer than the page had seen the first.
func pageNoticesARestart(t *testing.T) {
	second := stage(listen(t, Config{}), scripted.Saying(""))
	second.set(func(s *engine.Status) {
		s.OutputTokens, s.PromptTokens = 1, 1
		s.Load, s.LoadLayers = slices.Repeat([][]int64{{1, 3}}, 3), []int{0, 1, 2}
	})
	first := stage(listen(t, Config{}), scripted.Saying(""))
	var serving atomic.Pointer[staged]
	serving.Store(first)
	front := httptest.NewServer(&httputil.ReverseProxy{Transport: first.client.Transport, Rewrite: func(r *httputil.ProxyRequest) {
		target, _ := url.Parse(serving.Load().url)
		r.SetURL(target)
	}})
	defer first.client.CloseIdleConnections()
	defer front.Close()

	b := openBrowser(t, front.URL)
	b.await("#output-rate", "0")
	b.hover(b.locate("#heat", 0.9, 0.9))
	b.await("#cell", "Layer 4, expert 3")
	serving.Store(second)
	b.await("#notice", "The server has restarted")
	for _, rate := range []string{"#output-rate", "#prompt-rate"} {
		if got := b.text(rate); got != "–" && got != "0" {
			t.Errorf("%s is %s", rate, got)
		}
	}
	b.expect("#busiest-expert", "The busiest is expert 1 of layer 0, with 1.50× an even share.")
	b.await("#cell", "Layers run down")
}

func pageTriesAPrompt(t *testing.T) {
	const markup = `<b>bold</b> &amp; <i>é</i>`
	text := scripted.Tokenizer()
	e := &scripted.Engine{Script: func(r engine.Request) ([]int32, error) {
		switch prompt := text.Decode(r.Prompt); {
		case strings.Contains(prompt, "refuse"):
			return nil, errors.New(markup)
		case strings.Contains(prompt, "stall"):
			return text.Encode("so far"), nil
		case strings.Contains(prompt, "ramble"):
			return slices.Repeat(text.Encode("on "), r.MaxTokens), nil
		}
		return append(text.Encode("<think>hm</think>"+markup), scripted.End), nil
	}}
	_, b := openPage(t, e)
	b.enter("#prompt", "ramble")
	b.await("#ending", "Cut off at this page's limit of 1,024 tokens.")
	b.await("#send", "Send")
	if b.eval("$('#ending').getBoundingClientRect().bottom <= $('#reply').getBoundingClientRect().bottom") != "true" {
		t.Error("the mark of a cut reply is out of view")
	}

	b.enter("#prompt", "hello")
	b.await("#answer", markup)
	b.await("#timing", "the first text after")
	b.expect("#reasoning", "hm")
	b.expect("#ending", "")
	b.await("#send", "Send")

	b.enter("#prompt", "refuse")
	b.await("#failure", markup)

	// Stop works while the box is empty, and Send does not.
	b.eval("$('#mode').value = 'text'")
	b.enter("#prompt", "stall")
	b.await("#answer", "so far")
	b.eval("$('#prompt').value = ''")
	b.click(b.locate("#send", 0.5, 0.5))
	b.await("#ending", "Stopped.")
	eventually(t, "Stop ends the request", func() bool { return e.Active() == 0 })
	b.click(b.locate("#send", 0.5, 0.5))
	b.expect("#answer", "so far")
	b.expect("#send", "Send")
}
