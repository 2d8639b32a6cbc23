package e2e

import (
	"bufio"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/shunt/shunt/internal/e2e/scripted"
	"github.com/shunt/shunt/models"
)

// llmD returns a command for one of the programs of scripts/llm-d.
func llmD(t *testing.T, program string, args ...string) *exec.Cmd {
	dir := os.Getenv("SHUNT_LLM_D")
	if dir == "" {
		t.Skip("SHUNT_LLM_D does not name the folder of llm-d's programs; `.ci/run llm-d` builds them")
	}
	cmd := exec.CommandContext(t.Context(), filepath.Join(dir, program), args...)
	cmd.Stderr = t.Output()
	return cmd
}

// eachFormat returns a greedy call in each wire format.
func eachFormat(topic string, tokens int) (calls []call) {
	for route, fields := range map[string]string{
		"completions":      `"prompt":%q,"max_tokens":%d`,
		"chat/completions": `"messages":[{"role":"user","content":%q}],"max_tokens":%d`,
		"messages":         `"messages":[{"role":"user","content":%q}],"max_tokens":%d`,
		"responses":        `"input":%q,"max_output_tokens":%d`,
	} {
		calls = append(calls, call{"/v1/" + route, fmt.Sprintf(`{"model":"m","temperature":0,`+fields+"}", prose(topic+route), tokens)})
	}
	return calls
}

// filling returns a call whose prompt is so many pages of one token, and one token more.
func filling(token, pages int, salt string) call {
	return call{"/v1/completions", fmt.Sprintf(`{"model":"m","prompt":[%s1],"max_tokens":1,"cache_salt":%q}`, strings.Repeat(fmt.Sprint(token, ","), 16*pages), salt)}
}

// belief is what llm-d's router takes a replica to have.
type belief struct {
	t       *testing.T
	calls   io.Writer
	matches *bufio.Scanner
}

func startBelief(t *testing.T, cmd *exec.Cmd) *belief {
	calls, _ := cmd.StdinPipe() // only a command that has started refuses
	matches, _ := cmd.StdoutPipe()
	launch(t, cmd)
	return &belief{t, calls, bufio.NewScanner(matches)}
}

// expect waits until a call's pages are matched in any medium, on the GPU, in host memory and on disk.
func (b *belief) expect(when string, c call, all, gpu, host, disk int64) {
	b.t.Helper()
	for began, want := time.Now(), fmt.Sprint(all, gpu, host, disk); ; time.Sleep(20 * time.Millisecond) {
		fmt.Fprintln(b.calls, c.route, c.body)
		if !b.matches.Scan() || time.Since(began) > 20*time.Second {
			b.t.Fatalf("%s: the router matches %q, want %q", when, b.matches.Text(), want)
		} else if b.matches.Text() == want {
			return
		}
	}
}

func TestLLMDReadsCacheEvents(t *testing.T) {
	model := scripted.Folder(t, nil)
	m, err := models.Open(model, models.Precision{})
	if err != nil {
		t.Fatal(err)
	}
	gib := func(pages int64) string { return fmt.Sprint(float64(pages*(16*m.CacheBytes()+256)) / (1 << 30)) }
	for name, c := range map[string]struct {
		router  string
		listens bool
	}{
		"the replica listens": {`{"podDiscoveryConfig":{"socketPort":%s}}`, true},
		"the router listens":  {`{"discoverPods":false,"zmqEndpoint":"tcp://127.0.0.1:%s"}`, false},
	} {
		t.Run(name, func(t *testing.T) {
			port, events, dir := freePort(t), freePort(t), t.TempDir()
			cmd := llmD(t, "llm-d", "-replica", "127.0.0.1:"+port, "-model", "m", "-key", "a", "-events", fmt.Sprintf(c.router, events))
			var router *belief
			start := func() peer {
				p := startPeer(t, model, "--port", port, "--max-model-len", "256", "--max-num-seqs", "1",
					"--cache-host-gib", gib(256), "--cache-dir", dir, "--cache-disk-gib", gib(512), "--kv-events-config",
					fmt.Sprintf(`{"enable_kv_cache_events":true,"endpoint":"tcp://127.0.0.1:%s","bind":%t,"topic":"kv@127.0.0.1:%s@m"}`, events, c.listens, port))
				if router == nil {
					router = startBelief(t, cmd)
				}
				p.await("cache events have a subscriber")
				return p
			}
			replica := start()
			reset := func(key string) { call{"/reset_prefix_cache", "{}"}.post(t, replica.url, key) }

			for _, c := range eachFormat("", 1) {
				usage := c.post(t, replica.url, "a").Get("usage")
				pages := (usage.Get("prompt_tokens").Int() + usage.Get("input_tokens").Int() + usage.Get("cache_read_input_tokens").Int()) / 16
				router.expect(c.route, c, pages, pages, 0, 0)
			}

			plain, salted := filling(7, 4, ""), filling(7, 4, "salt")
			salted.post(t, replica.url, "a")
			router.expect("with a salt", salted, 4, 4, 0, 0)
			router.expect("without it", plain, 0, 0, 0, 0)

			plain.post(t, replica.url, "a")
			plain.post(t, replica.url, "b")
			reset("a")
			router.expect("after a reset", salted, 0, 0, 0, 0)
			router.expect("while another key has it", plain, 4, 4, 0, 0)

			token := 10
			crowd := func(pages int) {
				for range pages / 8 {
					token++
					filling(token, 8, "").post(t, replica.url, "a")
				}
			}
			crowd(24)
			router.expect("after 24 other pages", plain, 4, 0, 4, 0)
			crowd(272)
			router.expect("after 296", plain, 4, 0, 0, 4)
			if got := plain.post(t, replica.url, "b").Get("usage.prompt_tokens_details.disk_cached_tokens").Int(); got != 4*16 {
				t.Errorf("%d tokens came from the disk", got)
			}
			router.expect("after its use", plain, 4, 4, 0, 0)
			crowd(560)
			router.expect("after 560 other pages", plain, 0, 0, 0, 0)

			last := filling(token, 8, "")
			router.expect("before a restart", last, 8, 8, 0, 0)
			replica.signal(syscall.SIGTERM)
			replica.exit()
			replica = start()
			router.expect("after a restart", last, 0, 0, 0, 0)
			last.post(t, replica.url, "a")
			router.expect("after a restart and its use", last, 8, 8, 0, 0)
		})
	}
}

// The sidecar listens on every address, so `.ci/run llm-d` gives this test a network that has only loopback.
func TestLLMDsSidecar(t *testing.T) {
	port, decodePort := freePort(t), freePort(t)
	sidecar := llmD(t, "pd-sidecar", "--port", port, "--model-server-port", decodePort, "--kv-connector", "nixlv2", "--secure-serving=false")
	model := scripted.Folder(t, nil)
	alone, prefill, decode := startPeer(t, model), startPeer(t, model, "--kv-transfer"), startPeer(t, model, "--kv-transfer", "--port", decodePort)
	launch(t, sidecar)
	url := "http://127.0.0.1:" + port
	eventually(t, "the sidecar", func() bool {
		status, _ := ask(t, url+"/health", "a", "")
		return status == http.StatusOK
	})
	const output = "[choices.0.text,choices.0.message,content,output.#.content]"
	for i, c := range eachFormat("", 32) {
		got := c.post(t, url, "a", "X-Prefiller-Host-Port", strings.TrimPrefix(prefill.url, "http://")).Get(output)
		want := c.post(t, alone.url, "a").Get(output)
		if !reflect.DeepEqual(got.Value(), want.Value()) || len(want.Array()) == 0 || decode.transfers("taken") != i+1 {
			t.Errorf("%s, after %d transfers:\n got %s\nwant %s", c.route, decode.transfers("taken"), got, want)
		}
	}
}
