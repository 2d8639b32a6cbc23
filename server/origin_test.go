package server

import (
	"bufio"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/valyala/fasthttp"

	"github.com/shunt/shunt/generate"
	"github.com/shunt/shunt/internal/e2e/scripted"
)

func TestOrigins(t *testing.T) {
	const page = "https://page.example"
	for _, c := range []struct {
		allowed         []string
		granted         string
		preflight, post int
	}{
		{nil, "", 403, 403},
		{[]string{"https://other.example", "http://page.example", "https://page.example:8443"}, "", 403, 403},
		{[]string{page}, page, 204, 200},
		{[]string{"HTTPS://Page.example:443/"}, page, 204, 200},
		{[]string{"*"}, "*", 204, 200},
	} {
		f := listen(t, Config{AllowedOrigins: c.allowed}).with(scripted.Saying("x"))
		for _, a := range []answer{
			f.do("OPTIONS /v1/completions", "", "Origin", page).expect(t, c.preflight),
			f.do(complete, `{"prompt":"x"}`, "Origin", page, "Content-Type", "text/plain").expect(t, c.post),
		} {
			if got := a.header.Get("Access-Control-Allow-Origin"); got != c.granted {
				t.Errorf("with %v, the allowed origin is %q", c.allowed, got)
			}
		}
	}

	f := listen(t, Config{AllowedOrigins: []string{page}, APIKeys: []string{"k"}})
	f.do("OPTIONS /v1/completions", "", "Origin", page).expect(t, 204)
	if a := f.do(complete, "{}", "Origin", page).expect(t, 401); a.header.Get("Access-Control-Allow-Origin") != page {
		t.Error("an allowed page cannot read that it lacks the key")
	}
}

func TestOnlyTheServersOwnPageIsNotForeign(t *testing.T) {
	f := listen(t, Config{}).with(scripted.Saying("x"))
	const body = `{"prompt":"x"}`
	f.do(complete, body, "Origin", f.url).expect(t, 200)
	f.do(complete, body, "Origin", "https://proxy.example", "Sec-Fetch-Site", "same-origin").expect(t, 200)
	f.do(complete, body, "Origin", f.url, "Sec-Fetch-Site", "cross-site").expect(t, 403)
	for _, origin := range []string{"null", "http://127.0.0.1:1", "http://127.0.0.1", f.url + ".example"} {
		for path, r := range f.routes {
			f.do(r.method+" "+path, body, "Origin", origin).expect(t, 403, codeAt(path, "origin_not_allowed", "permission_error"))
		}
	}
}

func TestHosts(t *testing.T) {
	local := []string{"localhost", "LocalHost.:8000", "app.localhost", "127.0.0.1:9", "[::1]:8000", "10.1.2.3:8000"}
	foreign := []string{"rebound.example", "localhost.example:8000", "127.0.0.1.example", "notlocalhost"}
	for _, c := range []struct {
		config        Config
		foreign, ours int
	}{
		{Config{}, 403, 403},
		{Config{AllowedHosts: []string{"LLM.example:80"}}, 403, 200},
		{Config{Host: "llm.example"}, 403, 200},
		{Config{AllowedHosts: []string{"*"}}, 200, 200},
		{Config{APIKeys: []string{"k"}}, 200, 200},
		{Config{APIKeys: []string{"k"}, AllowedHosts: []string{"llm.example"}}, 403, 200},
	} {
		f := listen(t, c.config).with(scripted.Saying("x"))
		call := func(host string) answer {
			conn := f.dial()
			fmt.Fprintf(conn, "GET /metrics HTTP/1.1\r\nHost: %s\r\n\r\n", host)
			return readAnswer(bufio.NewReader(conn))
		}
		for _, host := range local {
			call(host).expect(t, 200)
		}
		for _, host := range foreign {
			call(host).expect(t, c.foreign)
		}
		call("llm.example:8000").expect(t, c.ours)
	}

	// A container's server is called by its service's name.
	if s, err := newSites(Config{}, &net.TCPAddr{IP: net.IPv4zero}); err != nil || !s.allowsHost("shunt.default.svc") {
		t.Errorf("on every address, names are refused (%v)", err)
	}
}

// A page whose owner has pointed its name at the server sends that name as Host, and as Origin unless it only reads.
func TestReboundPagesAreForeignOnEveryAddress(t *testing.T) {
	for _, c := range []struct {
		config  Config
		name    string
		allowed bool
	}{
		{Config{}, "rebound.example", false},
		{Config{}, "Rebound.example.", false},
		{Config{}, "local.example", false},
		{Config{Host: "gpu7.example"}, "rebound.example", false},
		{Config{}, "10.1.2.3", true},
		{Config{}, "[fd00::1]", true},
		{Config{}, "gpu7", true},
		{Config{}, "gpu7.local", true},
		{Config{}, "host.docker.internal", true},
		{Config{Host: "GPU7.example"}, "gpu7.example", true},
		{Config{AllowedOrigins: []string{"http://gpu7.example:8000"}}, "gpu7.example", true},
		{Config{AllowedHosts: []string{"gpu7.example"}}, "gpu7.example", true},
		{Config{AllowedHosts: []string{"*"}}, "gpu7.example", true},
		{Config{APIKeys: []string{"k"}}, "gpu7.example", true},
	} {
		s, err := newSites(c.config, &net.TCPAddr{IP: net.IPv4zero})
		if err != nil {
			t.Fatal(err)
		}
		check := func(method, headers string) error {
			var h fasthttp.RequestHeader
			if err := h.Read(bufio.NewReader(strings.NewReader(method + " / HTTP/1.1\r\nHost: " + c.name + ":8000\r\n" + headers + "\r\n\r\n"))); err != nil {
				t.Fatal(err)
			}
			return s.check(&h)
		}
		for _, program := range [][2]string{
			{"GET", "User-Agent: Prometheus/2.34.0"}, {"GET", "Accept-Language: *\r\nSec-Fetch-Mode: cors"}, {"POST", "Accept-Language: *"},
		} {
			if err := check(program[0], program[1]); err != nil {
				t.Errorf("with %+v, a program may not call %s with %q: %v", c.config, c.name, program, err)
			}
		}
		for _, page := range [][2]string{
			{"POST", "Origin: http://" + c.name + ":8000"}, {"GET", "Accept-Language: en-US,en;q=0.9"}, {"GET", "Accept-Language:"},
		} {
			if err := check(page[0], page[1]); (err == nil) != c.allowed {
				t.Errorf("with %+v, a page of %s that sends %q gets the error %v", c.config, c.name, page, err)
			}
		}
	}
}

// With "proxy_set_header Host $host", nginx passes on the page's name without its port.
func TestPageBehindAProxyThatDropsThePort(t *testing.T) {
	var h fasthttp.RequestHeader
	h.SetHost("gpu7.example")
	h.Set("Accept-Language", "en")
	for origin, allowed := range map[string]bool{"http://gpu7.example:8080": true, "*": true, "http://gpu8.example:8080": false, "null": false} {
		s, err := newSites(Config{AllowedOrigins: []string{origin}}, &net.TCPAddr{IP: net.IPv4zero})
		if err != nil {
			t.Fatal(err)
		}
		if err := s.check(&h); (err == nil) != allowed || !allowed && !strings.Contains(err.Error(), `IP address, add "http://gpu7.example"`) {
			t.Errorf("where %s is allowed, a read gets the error %v", origin, err)
		}
	}
}

func TestEntriesThatCannotMatchAreRefused(t *testing.T) {
	for _, origin := range []string{
		"", "example.com", "localhost:3000", `["*"]`, "https://*.example.com", "https://example.com/app", "https://me@example.com",
		"https://bücher.example", "https://a.example https://b.example",
	} {
		if got, err := ParseOrigin(origin); err == nil {
			t.Errorf("the origin %q is taken as %q", origin, got)
		}
	}
	for _, host := range []string{"", "http://example.com", "*.example.com", ".example.com", "a b", "[*]", "example.com/v1"} {
		if got, err := ParseHost(host); err == nil {
			t.Errorf("the host %q is taken as %q", host, got)
		}
	}
}

func TestKeysShareNoPrefixes(t *testing.T) {
	e := scripted.Saying("x")
	f := listen(t, Config{APIKeys: []string{"first", "second"}}).with(e)
	salt := func(key, own string) string {
		f.do(complete, fmt.Sprintf(`{"prompt":"x","cache_salt":%q}`, own), "Authorization", "Bearer "+key).expect(t, 200)
		return fmt.Sprintf("%x/%s", e.Last().Tenant, e.Last().CacheSalt)
	}
	first := salt("first", "")
	if again := salt("first", ""); again != first {
		t.Errorf("one key has the salts %q and %q", first, again)
	}
	for _, other := range []string{salt("second", ""), salt("second", first), salt("first", "own")} {
		if other == first {
			t.Errorf("the salt %q is shared", first)
		}
	}
}

func TestOpenRoutesShowNoPath(t *testing.T) {
	t.Chdir(t.TempDir())
	if err := os.MkdirAll("secret/tiny", 0o700); err != nil {
		t.Fatal(err)
	}
	absolute, _ := filepath.Abs("secret/tiny")
	for name, want := range map[string]string{absolute: "tiny", "secret/tiny/": "tiny", "Qwen/Qwen3-30B-A3B": "Qwen/Qwen3-30B-A3B"} {
		model, err := generate.LoadModel(scripted.TextDir)
		if err != nil {
			t.Fatal(err)
		}
		model.Name = name
		f := listen(t, Config{APIKeys: []string{"k"}})
		f.Ready(generate.New(model, scripted.Saying("x")), f.madeUpStatus)
		f.do("GET /metrics", "").expect(t, 200, `model_name="`+want+`"`)
		for path, r := range f.routes {
			if a := f.do(r.method+" "+path, ""); strings.Contains(a.body, "secret") {
				t.Errorf("%s shows %s", path, name)
			}
		}
	}
}
