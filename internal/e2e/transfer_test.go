package e2e

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"regexp"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/tidwall/gjson"

	"github.com/shunt/shunt/internal/e2e/scripted"
)

// peer is a server that may transfer caches. It has the keys a and b.
type peer struct {
	*process
	url string // without /v1
}

func spawnPeer(t *testing.T, model string, args ...string) *process {
	p, _ := node(t, nil, []string{token, "SHUNT_API_KEY=a\nb"}, slices.Concat(
		[]string{"serve", model, "--served-model-name", "m", "--port", "0", "--deterministic", "--cache-host-gib", "0.05"}, args)...)
	return p
}

func startPeer(t *testing.T, model string, args ...string) peer {
	p := spawnPeer(t, model, args...)
	return peer{p, strings.TrimSuffix(p.await("ready").Get("url").Str, "/v1")}
}

// ask posts a body, or gets the URL if there is none. The status is 0 unless a whole reply came. Headers are names and values in turn.
func ask(t *testing.T, url, key, body string, headers ...string) (status int, reply string) {
	method := http.MethodPost
	if body == "" {
		method = http.MethodGet
	}
	request, _ := http.NewRequestWithContext(t.Context(), method, url, strings.NewReader(body))
	request.Header.Set("Content-Type", "application/json")
	request.Header.Set("Authorization", "Bearer "+key)
	for header := range slices.Chunk(headers, 2) {
		request.Header.Set(header[0], header[1])
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return 0, err.Error()
	}
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	if err != nil {
		return 0, err.Error()
	}
	return response.StatusCode, string(text)
}

// call is a request.
type call struct{ route, body string }

func (c call) post(t *testing.T, url, key string, headers ...string) gjson.Result {
	t.Helper()
	status, reply := ask(t, url+c.route, key, c.body, headers...)
	if status != http.StatusOK {
		t.Fatalf("%s: %d %s", c.route, status, reply)
	}
	return gjson.Parse(reply)
}

// transfers returns one of the metrics shunt_kv_transfer_*.
func (p peer) transfers(name string) int {
	_, metrics := ask(p.t, p.url+"/metrics", "a", "")
	match := regexp.MustCompile(`(?m)^shunt_kv_transfer_` + name + `\S* (\S+)$`).FindStringSubmatch(metrics)
	if match == nil {
		p.t.Fatalf("there is no metric of %s in %s", name, metrics)
	}
	n, _ := strconv.ParseFloat(match[1], 64)
	return int(n)
}

func eventually(t *testing.T, what string, reached func() bool) {
	t.Helper()
	for began := time.Now(); !reached(); time.Sleep(20 * time.Millisecond) {
		if time.Since(began) > time.Minute {
			t.Fatalf("waited in vain for %s", what)
		}
	}
}

// prose is a prompt of several pages that shares none with that of another topic.
func prose(topic string) string { return topic + strings.Repeat(" x7 y", 40) }

// The test takes a router's part.
func TestPrefillApartFromDecode(t *testing.T) {
	model := scripted.Folder(t, nil)
	alone, prefill := startPeer(t, model), startPeer(t, model, "--kv-transfer", "--ep-processes")
	decode := startPeer(t, model, "--kv-transfer", "--kv-transfer-address", "127.0.0.1", "--ep-size", "2")
	const first = `,"kv_transfer_params":{"do_remote_decode":true,"do_remote_prefill":false,"remote_host":null,"remote_port":null}}`

	for _, c := range []struct{ path, fields, length, output, cached, key string }{
		{"chat/completions", `"messages":[{"role":"user","content":"PROMPT"}],"n":2,"logprobs":true`, "max_tokens", "choices", "prompt", "a"},
		{"completions", `"prompt":["PROMPT","short","2 PROMPT"],"logprobs":1`, "max_tokens", "choices", "prompt", "a"},
		{"responses", `"input":"PROMPT","top_logprobs":1`, "max_output_tokens", "output.#.content", "input", "a"},
		{"completions", `"prompt":"3 PROMPT","logprobs":1`, "max_tokens", "choices", "prompt", "b"}, // with the ticket of another key
	} {
		post := func(to peer, key string, length int, end string) gjson.Result {
			body := fmt.Sprintf(`{%s,"seed":1,"ignore_eos":true,%q:%d%s`, strings.ReplaceAll(c.fields, "PROMPT", prose(c.path)), c.length, length, end)
			status, reply := ask(t, to.url+"/v1/"+c.path, key, body)
			if status != http.StatusOK {
				t.Fatalf("%s: %d %s", body, status, reply)
			}
			return gjson.Parse(reply)
		}
		params := post(prefill, "a", 1, first).Get("kv_transfer_params").Raw
		got, want := post(decode, c.key, 16, `,"kv_transfer_params":`+params+"}"), post(alone, c.key, 16, "}")
		if got.Get(c.output).Raw != want.Get(c.output).Raw || !strings.Contains(want.Get(c.output).Raw, "logprob") || got.Get("kv_transfer_params").Exists() {
			t.Errorf("%s:\n got %s\nwant %s", c.path, got.Raw, want.Raw)
		}
		tokens, cached := got.Get("usage."+c.cached+"_tokens").Int(), got.Get("usage."+c.cached+"_tokens_details.cached_tokens").Int()
		fromHost := got.Get("usage." + c.cached + "_tokens_details.host_cached_tokens").Int()
		if fromHost != cached || c.key == "a" && tokens-cached > 48 || c.key == "b" && cached > 0 || tokens < 100 {
			t.Errorf("%s with key %s: %d of %d tokens were cached", c.path, c.key, cached, tokens)
		}
	}
	if taken, failed := decode.transfers("taken"), decode.transfers("failed"); taken != 4 || failed != 1 {
		t.Errorf("%d prompts were taken over and %d failed, want 4 and 1", taken, failed)
	}
	message := fmt.Sprintf(`{"messages":[{"role":"user","content":%q}],"max_tokens":1`, prose("messages"))
	params := call{"/v1/messages", message + first}.post(t, prefill.url, "a").Get("kv_transfer_params").Raw
	usage := call{"/v1/messages", message + `,"kv_transfer_params":` + params + "}"}.post(t, decode.url, "a").Get("usage")
	if usage.Get("input_tokens").Int() > 16 || usage.Get("cache_read_input_tokens").Int() < 96 {
		t.Errorf("a message has the usage %s", usage.Raw)
	}
	for to, body := range map[peer]string{alone: `{"prompt":"x"` + first, prefill: `{"prompt":"x","stream":true` + first} {
		if status, reply := ask(t, to.url+"/v1/completions", "a", body); status != http.StatusBadRequest || !strings.Contains(reply, "kv_transfer_params") {
			t.Errorf("%s: %d %s", body, status, reply)
		}
	}
}

// Each server has two nodes, and each of two prompts goes to a node of its own. Then the decode server starts again, and loses a node.
func TestEachNodeTransfersAndHasADisk(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("workers share memory only on Linux")
	}
	model := scripted.Folder(t, nil)
	flags := func(port, dir, rank string) []string {
		return []string{"--kv-transfer", "--nnodes", "2", "--master-addr", "127.0.0.1", "--master-port", port, "--node-rank", rank, "--cache-dir", dir + "/" + rank}
	}
	twoNodes := func(port, dir string) (leader peer, follower *process) {
		follower = spawnPeer(t, model, flags(port, dir, "1")...)
		return startPeer(t, model, flags(port, dir, "0")...), follower
	}
	post := func(to peer, length int, params string) gjson.Result {
		body := fmt.Sprintf(`{"prompt":[[%s1],[%s1]],"max_tokens":%d,"ignore_eos":true,"temperature":0,"logprobs":1,"kv_transfer_params":%s}`,
			strings.Repeat("7,", 99), strings.Repeat("8,", 99), length, params)
		status, reply := ask(t, to.url+"/v1/completions", "a", body)
		if status != http.StatusOK {
			t.Fatalf("%d %s", status, reply)
		}
		return gjson.Parse(reply)
	}
	prefill, _ := twoNodes(freePort(t), t.TempDir())
	params := post(prefill, 1, `{"do_remote_decode":true}`).Get("kv_transfer_params").Raw
	want := post(prefill, 8, "null").Get("choices").Raw
	port, dir := freePort(t), t.TempDir()
	decode, follower := twoNodes(port, dir)
	status := func(field string) int64 {
		_, text := ask(t, decode.url+"/status", "a", "")
		return gjson.Get(text, field).Int()
	}
	expect := func(when, params, tier string) {
		t.Helper()
		reply := post(decode, 8, params)
		if reply.Get("choices").Raw != want || reply.Get("usage.prompt_tokens_details."+tier+"_cached_tokens").Int() != 2*96 {
			t.Errorf("%s:\n got %s\nwant %s", when, reply.Raw, want)
		}
	}

	expect("at first", params, "host")
	eventually(t, "the disks", func() bool { return status("tiers.1.used_bytes") >= status("tiers.0.used_bytes") })
	if info, err := os.Stat(dir + "/1/kv-pages.data"); err != nil || 2*info.Size() != status("tiers.1.used_bytes") || status("transfers.taken") != 2 {
		t.Errorf("after %d transfers the second node's disk has %v, %v", status("transfers.taken"), info, err)
	}
	decode.signal(syscall.SIGTERM)
	decode.exit()
	follower.exit()
	decode, follower = twoNodes(port, dir)
	expect("after a restart", "null", "disk")

	reset := func() {
		if code, reply := ask(t, decode.url+"/reset_prefix_cache", "a", "{}"); code != http.StatusOK {
			t.Fatalf("%d %s", code, reply)
		}
	}
	bothDisks := status("tiers.1.size_bytes")
	follower.signal(syscall.SIGKILL)
	decode.await("recovered")
	reset()
	expect("without the second node", params, "host")
	reset()
	spawnPeer(t, model, flags(port, dir, "1")...)
	decode.await("recovered")
	eventually(t, "both nodes' disks", func() bool { return status("tiers.1.size_bytes") == bothDisks })
	if left := status("tiers.1.used_bytes"); left > 0 {
		t.Errorf("a node has brought back %d bytes that were reset", left)
	}
	expect("with it again", params, "host")
}
